"""The pages' links lead somewhere, their command lines parse, their tables are current, and their examples run."""

import argparse
import re
import runpy
import shlex
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

import mechicl.studies
import probes
from mechicl.cli.commands import COMMANDS
from study.scripts.tables import filled

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_MAP = ROOT / "docs" / "code-map.md"
STUDY = sorted(ROOT.glob("study/*.md"))
OTHERS = [ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/reference/*.md")), *sorted(ROOT.glob("checkpoints/*/*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(path), re.M | re.S)


def anchors(path):
    titles = re.findall(r"^#+ (.*)", read(path), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def broken_links(path):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", read(path)):
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    return broken


@pytest.mark.parametrize("path", [*MANUAL, *STUDY, *OTHERS, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=name_of)
def test_links_lead_somewhere(path):
    assert broken_links(path) == []


def test_a_broken_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A title\n[good](#a-title) [bad](page.md#other) [bad](gone.md)")
    assert broken_links(page) == ["page.md#other", "gone.md#"]


def test_the_readme_links_to_every_page():
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in read(MANUAL[0])] == []


def test_the_code_map_names_every_folder():
    text = read(CODE_MAP)
    folders = [file.parent for name in ("mechicl", "probes") for file in (ROOT / name).rglob("__init__.py")]
    assert [name_of(folder) for folder in folders if f"{folder.name}/`" not in text] == []


def test_the_tables_are_current():
    stale = [name_of(path) for path in [*MANUAL, *STUDY] if filled(read(path)) != read(path)]
    assert stale == [], "run python -m study.scripts.tables"


def command_lines():
    text = "\n".join(map(read, [*MANUAL, *STUDY])).replace("\\\n", "")
    return sorted(
        {line.strip() for line in re.findall(r"python -m (?!pytest|mechicl\.…|mechicl lesion)([^`\n#]+)", text)}
    )


class Parsed(BaseException):
    """Stops a command once its flags have been read."""


@pytest.fixture
def parses(readers_folder, monkeypatch):
    """Runs a command up to the end of its parsing, and says whether it got there."""

    def stopping(parse):
        def stop(*arguments):
            parse(*arguments)
            raise Parsed

        return stop

    for method in ("parse_args", "parse_intermixed_args"):
        monkeypatch.setattr(argparse.ArgumentParser, method, stopping(getattr(argparse.ArgumentParser, method)))

    def parses(line):
        module, *flags = shlex.split(line)
        if not flags:
            return find_spec(module) is not None
        monkeypatch.setattr(sys, "argv", [module, *flags])
        monkeypatch.delitem(sys.modules, module, raising=False)
        with pytest.raises((Parsed, SystemExit)) as stop:
            runpy.run_module(module, run_name="__main__")
        return stop.type is Parsed

    return parses


def test_every_command_line_parses(parses):
    assert len(command_lines()) > 20
    assert [line for line in command_lines() if not parses(line)] == []


def test_a_bad_command_line_is_caught(parses):
    assert not parses("mechicl.patch --no-such-flag")
    assert not parses("mechicl.no_such_command")


def test_every_toml_example_parses():
    examples = [block for path in MANUAL for block in blocks(path, "toml")]
    assert examples
    assert all(map(tomllib.loads, examples))


@pytest.fixture
def brief_training(monkeypatch):
    """The examples' runs take minutes, so they get the smallest preset and two steps."""
    train_model = mechicl.train_model

    def train(out, **settings):
        return train_model(out, "smoke", **settings | {"steps": 2})

    monkeypatch.setattr(mechicl, "train_model", train)


@pytest.mark.slow
@pytest.mark.parametrize("path", [path for path in MANUAL if blocks(path, "python") and path != CODE_MAP], ids=name_of)
def test_the_examples_run(path, readers_folder, brief_training, unchecked, call, fetch, monkeypatch):
    examples = blocks(path, "python")
    if path.name == "text.md":
        from text_models import PAIRS, language_model

        lm = language_model()
        monkeypatch.setattr(probes, "load_model", lambda name: lm)
        (readers_folder / "capitals.csv").write_text("\n".join(map(",".join, [("input", "output"), *PAIRS])))
        examples = [each.replace("n=64", "n=4").replace("updates=600", "updates=2") for each in examples]
        # Random weights answer a prompt and its counterfactual alike, which leaves nothing to normalise by.
        examples = [each.replace(", normalize=True", "") for each in examples]
    else:
        for model in re.findall(r'load_model\("(.*?)"', "".join(examples)):
            fetch(model)
    if path.name == "export.md":
        assert call("export", "--checkpoint", "omniglot-zipf-2l", "--out", "plain", "--episodes", 8)[0] == 0
        monkeypatch.syspath_prepend(readers_folder)
    names = {"__name__": __name__}
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"{path.name}, example {number}", "exec"), names)


def test_the_code_map_s_probe_and_study_pass_their_tests(readers_folder, call, monkeypatch):
    """Each example is a file, which its first line names."""
    for example in blocks(CODE_MAP, "python"):
        file = readers_folder / example.splitlines()[0].removeprefix("# ")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(example, encoding="utf-8")
    for package in (probes, mechicl.studies):
        folder = readers_folder.joinpath(*package.__name__.split("."))
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    name, module = re.search(r'`"(\w+)": "([\w.]+)"` to `COMMANDS`', read(CODE_MAP)).groups()
    monkeypatch.setitem(COMMANDS, name, module)

    runpy.run_path("tests/probing/test_entropy.py")["test_the_induction_head_spreads_over_four_labels"]()
    runpy.run_path("tests/studies/test_lesion.py")["test_the_small_model_needs_both_layers"](call)
    assert (readers_folder / "lesion.png").exists()
