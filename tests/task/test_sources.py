import functools
import http.server
import shutil
import threading
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from mechicl import MechiclError
from mechicl.config import PRESETS, Config
from mechicl.seeds import stream
from mechicl.task.images.download import OMNIGLOT_HASHES, fetch_omniglot
from mechicl.task.images.files import read_characters
from mechicl.task.images.glyphs import draw_glyphs
from mechicl.task.images.listing import OMNIGLOT_ZIPS
from mechicl.task.images.pixel_bank import PixelBank, images_per_class
from mechicl.task.images.sources import load_characters
from mechicl.task.layout import Layout
from mechicl.training.pretrain import draw_pairs


@pytest.fixture
def unpacked(tmp_path):
    """Six random characters in Omniglot's layout."""
    random = np.random.default_rng(0)
    for split in OMNIGLOT_ZIPS:
        for character in range(3):
            folder = tmp_path / "unpacked" / split[:-4] / f"Alphabet_{split[7]}" / f"character{character:02}"
            folder.mkdir(parents=True)
            for drawer in range(8):
                Image.fromarray(random.random((30, 30)) > 0.3).save(folder / f"{drawer:02}.png")
    return tmp_path / "unpacked"


@pytest.fixture
def zipped(unpacked, tmp_path):
    (tmp_path / "zipped").mkdir()
    for name in OMNIGLOT_ZIPS:
        with zipfile.ZipFile(tmp_path / "zipped" / name, "w") as archive:
            for file in sorted((unpacked / name[:-4]).rglob("*.png"), reverse=True):
                archive.write(file, file.relative_to(unpacked))
            archive.writestr("__MACOSX/a/._00.png", "not an image")
    return tmp_path / "zipped"


@pytest.fixture
def server(zipped, tmp_path, monkeypatch):
    """Serves the zips on loopback, and yields the list of paths asked for."""
    asked = []
    for name in OMNIGLOT_ZIPS:
        monkeypatch.setitem(OMNIGLOT_HASHES, name, read_characters(zipped / name, 8, 1, "dark").fingerprint)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=zipped)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MECHICL_OMNIGLOT_URL", f"http://127.0.0.1:{httpd.server_port}")
        monkeypatch.setenv("MECHICL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        httpd.shutdown()


def read(path):
    return load_characters(Config(data=str(path)))


def test_zips_folders_and_both_together_give_the_same_characters(unpacked, zipped, tmp_path):
    expected = read(unpacked)
    assert expected.counts.tolist() == [8] * 6
    shutil.copytree(unpacked, tmp_path / "nested" / "deeper")
    both = shutil.copytree(zipped, shutil.copytree(unpacked, tmp_path / "both"), dirs_exist_ok=True)
    for path in (zipped, both, tmp_path / "nested"):
        assert read(path).pixels.equal(expected.pixels)
        assert read(path).fingerprint == expected.fingerprint


def test_omniglot_downloads_once(server, unpacked, capsys):
    assert read("omniglot").fingerprint == read("omniglot").fingerprint == read(unpacked).fingerprint
    assert server == [f"/{name}" for name in OMNIGLOT_ZIPS]
    assert "Downloading images_background.zip" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["truncated", "missing", "other images"])
def test_a_failed_download_is_not_cached(server, zipped, tmp_path, fault):
    second = zipped / OMNIGLOT_ZIPS[1]
    whole = second.read_bytes()
    served = {"truncated": whole[:500], "other images": (zipped / OMNIGLOT_ZIPS[0]).read_bytes()}
    second.unlink() if fault == "missing" else second.write_bytes(served[fault])
    with pytest.raises(MechiclError, match=r"Could not download.*--data PATH"):
        fetch_omniglot()
    assert [file.name for file in (tmp_path / "cache" / "omniglot").glob("images*")] == [OMNIGLOT_ZIPS[0]]
    second.write_bytes(whole)
    assert (fetch_omniglot() / second.name).read_bytes() == whole


def test_bad_data_is_named(unpacked, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.zip").write_bytes(b"PK")
    for path, message in [
        ("nowhere", "does not exist"),
        ("empty", "no PNG, JPEG, BMP, WebP or TIFF images"),
        ("cut.zip", "not a whole zip"),
    ]:
        with pytest.raises(MechiclError, match=message):
            read(tmp_path / path)
    first, second, *_ = sorted(unpacked.rglob("*.png"))
    first.write_bytes(b"junk")
    with pytest.raises(MechiclError, match=f"{first} is not a readable image"):
        read(unpacked)
    first.unlink(), second.unlink()
    with pytest.raises(MechiclError, match=f"{first.parent} has too few images: it has 6, and needs 7"):
        read(unpacked)
    with pytest.raises(MechiclError, match=r"found 964 characters.*at most 7,528"):
        Layout.plan(Config(), 964)


def test_glyphs_are_a_fixed_sequence_of_tellable_characters():
    few = draw_glyphs(28, 3)
    more = draw_glyphs(28, 30)
    assert few.pixels.equal(more.pixels[:60])
    drawings = more.pixels.view(30, 20, -1).float()
    assert not drawings[:, 0].equal(drawings[:, 1])
    assert torch.cdist(drawings[:, 0], drawings[:, 1:].mean(dim=1)).argmin(dim=1).eq(torch.arange(30)).sum() >= 27


@pytest.mark.parametrize(("classes", "outputs"), [(12_800, 12_984), (1600, 1623), (100, 123), (1601, 1785)])
def test_held_out_characters_are_in_no_training_class(classes, outputs):
    layout = Layout.plan(Config(classes=classes), 1623)
    ids = torch.arange(layout.classes)
    assert layout.labels == outputs
    assert layout.character_of(ids[classes:]).unique().tolist() == list(range(23))
    assert layout.character_of(ids[:classes]).min() == 23
    assert len((layout.character_of(ids) * 8 + layout.transform_of(ids)).unique()) == outputs


def test_the_paper_s_splits():
    assert Layout.plan(PRESETS["paper"], 1623).labels == 12_880
    assert Layout.plan(PRESETS["paper"].override({"classes": 1613}), 1623).labels == 1623


def test_pre_training_draws_two_images_of_no_held_out_character():
    rng = stream(0)
    characters, exemplars, _ = zip(*(draw_pairs(torch.full((40,), 7), 23, rng) for _ in range(50)), strict=True)
    assert torch.cat(characters).unique().tolist() == list(range(23, 40))
    assert torch.ne(*torch.cat(exemplars, dim=1)).all()


def test_the_eight_commonest_classes_are_one_character_rotated_and_flipped():
    config = Config(classes=16, heldout_characters=2)
    characters = draw_glyphs(28, 4)
    layout = Layout.plan(config, 4)
    bank = PixelBank(characters, layout, images_per_class(characters, layout, config), 20)
    drawing = characters.pixels[2 * 20 + 5].numpy()
    expected = {np.rot90(side, turns).tobytes() for side in (drawing, drawing[::-1]) for turns in range(4)}
    shown = (255 * bank(torch.arange(8, 16) * 20 + 5)).round().byte().numpy()
    assert {image.tobytes() for image in shown} == expected and len(expected) == 8
