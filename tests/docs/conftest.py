import json

import pytest
from PIL import Image, ImageDraw


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A working folder with the drawings and the episode file that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name, shape in (("ring", "ellipse"), ("bar", "line")):
        for index, suffix in enumerate(("", "-1", "-2", "-3", "-4", "-5")):
            image = Image.new("L", (64, 64), 255)
            getattr(ImageDraw.Draw(image), shape)((12 + index, 12, 52, 52), width=3)
            image.save(f"{name}{suffix}.png")
    context = json.dumps([["ring.png", "ring"], ["bar.png", "bar"]] * 4)
    (tmp_path / "episode.toml").write_text(f'query = "bar.png"\ncontext = {context}\n')
    return tmp_path
