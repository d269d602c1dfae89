import inspect
import re

import pytest

import mechicl
import probes
from scripts.tables import PAGES, ROOT, filled


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_page_s_tables_are_current_and_its_links_lead_somewhere(path):
    text = path.read_text(encoding="utf-8")
    assert filled(text) == text, "run python -m scripts.tables"
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_code_map_names_every_folder():
    text = (ROOT / "docs" / "code-map.md").read_text(encoding="utf-8")
    folders = [file.parent for name in ("mechicl", "probes") for file in (ROOT / name).rglob("__init__.py")]
    assert [folder for folder in folders if f"`{folder.relative_to(ROOT).as_posix()}/`" not in text] == []


@pytest.mark.parametrize("package", [mechicl, probes])
def test_every_public_name_has_a_docstring_of_its_own(package):
    docstrings = {name: inspect.getdoc(getattr(package, name)) for name in package.__all__}
    assert [name for name, text in docstrings.items() if not text or text.startswith(f"{name}(")] == []
