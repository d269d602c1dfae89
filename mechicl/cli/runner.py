"""What makes a command of a study: its figure is saved, and its tables or its JSON are printed."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechicl.cli.command import print_json
from mechicl.errors import MechiclError
from mechicl.text import print_text

if TYPE_CHECKING:
    from mechicl.studies.shape import Study

Figures = Mapping[Path, Callable[[], Any]]
"""For each file, the function that draws it."""


def present(study: "Study", args: argparse.Namespace, heading: str, figures: Figures | None = None) -> None:
    """``figures`` are by default the study's own, as ``--out`` if the command has that flag.

    Whatever stops a figure, the study is printed first, since it may have taken an hour.
    """
    from probes import save_figure

    if figures is None:
        figures = {args.out: study.figure} if "out" in args else {}
    saved: list[Path] = []
    try:
        for path, draw in figures.items():
            save_figure(draw(), path)
            saved.append(path)
    except Exception as error:
        raise MechiclError(f"The results are whole, but the figure {path} could not be saved: {error}") from error
    finally:
        if args.json:
            _print_as_json(study, args, saved)
        else:
            _print_as_text(study, heading, saved)


def _print_as_json(study: "Study", args: argparse.Namespace, saved: list[Path]) -> None:
    from mechicl.studies.shape import plain

    flags = {flag: value for flag, value in vars(args).items() if flag not in ("json", "out")}
    print_json(plain(flags | {"figure": saved[0] if saved else None}) | study.to_dict())


def _print_as_text(study: "Study", heading: str, saved: list[Path]) -> None:
    print_text(heading)
    print()
    study.show()
    if len(saved) > 2:
        print_text(f"Saved {len(saved)} figures in {saved[0].parent}")
    elif saved:
        print_text(f"Saved the figure as {' and '.join(map(str, saved))}")
