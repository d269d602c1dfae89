"""Each name, argument and flag that the last release's docs show still works, or the changelog says what to do."""

import inspect
import json
import pkgutil
import re
from importlib.metadata import version
from pathlib import Path

import pins

import mechicl

DOCUMENTED = json.loads((Path(__file__).parent / "fixtures" / "637f9b7" / "documented.json").read_text())
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def has_upgrade_step(*words):
    """Whether one entry of the changelog names them all."""
    text = CHANGELOG.read_text(encoding="utf-8") if CHANGELOG.exists() else ""
    entries = re.split(r"\n(?=[-|#\n])", text)
    return any(set(words) <= set(re.findall(r"[\w-]+", entry)) for entry in entries)


def lost_arguments(function, documented):
    """Those that it no longer takes, or takes at another position."""
    positional, keywords = (part.split() for part in documented.split("*"))
    parameters = inspect.signature(function).parameters
    in_order = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD and name != "self"]
    moved = [name for place, name in enumerate(positional) if in_order[place : place + 1] != [name]]
    return moved + [name for name in keywords if name not in parameters]


def find(name):
    owner, _, member = name.rpartition(".")
    parent = pkgutil.resolve_name(owner.replace(".", ":", 1))
    return getattr(parent, member)


def test_every_name_and_argument():
    broken = []
    for name, arguments in DOCUMENTED["names"].items():
        _, *path = name.split(".")
        try:
            found = find(name)
        except AttributeError:
            if not (has_upgrade_step(path[-1]) or has_upgrade_step(path[0])):
                broken.append(name)
            continue
        lost = lost_arguments(found, arguments) if arguments != "*" else []
        broken += [f"{name}({argument})" for argument in lost if not has_upgrade_step(path[-1], argument)]
    assert broken == []


def test_every_flag():
    broken = []
    for command, flags in DOCUMENTED["flags"].items():
        lost = set(flags.split()) - set(pins.flags_of(command))
        broken += [f"{command} {flag}" for flag in sorted(lost) if not has_upgrade_step(flag)]
    assert broken == []


def test_an_argument_that_moved_or_went_is_noticed():
    def today(model, answers, tokens, *, seed=0): ...

    assert lost_arguments(today, "model tokens * seed steps") == ["tokens", "steps"]


def test_the_version_is_the_installed_one():
    assert mechicl.__version__ == version("mechicl")
