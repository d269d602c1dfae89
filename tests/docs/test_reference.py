"""The API reference is whole and current, and its examples give what they show."""

import doctest
import inspect
import pkgutil
import re

import pytest

import mechicl
import probes
from scripts import api


def lacking(value, shared=()):
    """What a docstring leaves out."""
    docstring = value.__doc__ or ""
    sections = {section.kind.value: section.value for section in api.sections(docstring)}
    described = [
        entry for kind in ("parameters", "attributes") for entry in sections.get(kind, []) if entry.description
    ]
    is_built_in = inspect.isclass(value) and issubclass(value, Exception | list)
    signature = inspect.Signature() if is_built_in else inspect.signature(value)
    missing = set(signature.parameters) ^ {entry.name.lstrip("*") for entry in described}
    missing -= set(shared) & set(signature.parameters)
    if not inspect.isclass(value) and signature.return_annotation is not None and "returns" not in sections:
        missing.add("what it returns")
    if not re.search(r"^ *>>> ", docstring, re.M):
        missing.add("an example")
    return missing


def test_a_thin_docstring_is_caught():
    def probe(model, tokens) -> int:
        """Measures.

        Args:
            model: A model.
        """

    assert lacking(probe) == {"tokens", "what it returns", "an example"}
    assert lacking(probe, shared=["tokens"]) == {"what it returns", "an example"}


def test_every_public_name_is_listed_with_its_arguments_its_result_and_an_example():
    public = [f"{package.__name__}.{name}" for package in (mechicl, probes) for name in package.__all__]
    assert sorted(api.names()) == sorted(public)
    shared = {"mechicl": {}, "probes": api.shared_arguments()}
    missing = {name: lacking(pkgutil.resolve_name(name), shared[name.split(".")[0]]) for name in public}
    assert {name: parts for name, parts in missing.items() if parts} == {}


def test_the_pages_are_current():
    stored = {path.name: path.read_text(encoding="utf-8") for path in api.FOLDER.iterdir()}
    assert api.pages() == stored, "run python -m scripts.api"


@pytest.mark.slow
def test_the_examples_give_what_they_show(readers_folder, unchecked):
    names = {}
    exec(api.SETUP, names)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for name in api.names():
        runner.run(doctest.DocTestParser().get_doctest(pkgutil.resolve_name(name).__doc__, dict(names), name, None, 0))
    assert runner.failures == 0
    assert runner.tries >= len(api.names())
