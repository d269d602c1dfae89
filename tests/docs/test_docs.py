import re

import pytest

from study.scripts.tables import PAGES, ROOT, filled


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_page_s_tables_are_current_and_its_links_lead_somewhere(path):
    text = path.read_text(encoding="utf-8")
    assert filled(text) == text, "run python -m study.scripts.tables"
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
