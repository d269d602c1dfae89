"""What the commands that study a checkpoint share."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechicl.cli.command import Parser
from mechicl.episodes.kinds import COUNTERFACTUALS
from mechicl.errors import MechiclError

if TYPE_CHECKING:
    from mechicl.data.layout import Ranks
    from mechicl.model.hooked import HookedModel
    from probes import Result


def add_label_ranks(parser: Parser) -> None:
    help = "frequency ranks of the episodes' labels; 1 is the commonest (default: 800 1200, where the model has them)"
    parser.add_argument("--label-ranks", type=int, nargs=2, metavar=("FIRST", "LAST"), help=help)


def add_counterfactual(parser: Parser, choices: Iterable[str] = COUNTERFACTUALS) -> None:
    help = "what differs from the clean episode (default: %(default)s)"
    parser.add_argument("--counterfactual", choices=list(choices), default="swap-labels", help=help)


def add_figure(parser: Parser, name: str) -> None:
    help = "the figure's file, ending in .png, .svg or .pdf (default: %(default)s)"
    parser.add_argument("--out", type=_figure_path, default=f"{name}.png", metavar="FILE", help=help)


def _figure_path(text: str) -> Path:
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a figure's file: give a name that ends in .png, .svg or .pdf")
    return path


def open_model(args: argparse.Namespace, probing: bool = True) -> "HookedModel":
    from mechicl.devices import configure
    from mechicl.model.baseline import RecurrentModel
    from mechicl.runs.loading import load

    model = load(args.checkpoint, step=args.step, device=args.device, data=getattr(args, "data", None))
    if probing and isinstance(model, RecurrentModel):
        model.refuse_probing()
    args.device = model.cfg.device
    configure(model.embed.W_E.device)
    return model


def label_ranks(args: argparse.Namespace, model: "HookedModel") -> "Ranks":
    return (args.label_ranks[0], args.label_ranks[1]) if args.label_ranks else model.sampler.layout.middle_ranks()


def check_layer(args: argparse.Namespace, model: "HookedModel") -> None:
    if args.layer is not None and not 0 <= args.layer < model.cfg.n_layers:
        raise MechiclError(
            f"--layer {args.layer} is out of range: {args.checkpoint} has layers 0 to {model.cfg.n_layers - 1}."
        )


def provenance(args: argparse.Namespace, *flags: str) -> dict[str, Any]:
    """The flags that a JSON result records."""
    return {flag: getattr(args, flag) for flag in ("checkpoint", "step", "episodes", "seed", "device", *flags)}


def interval(result: "Result", spec: str = "z.2f") -> str:
    """A result without axes, as ``value [low, high]``."""
    value, low, high = (format(float(part), spec) for part in (result.values, result.low, result.high))
    return value if result.low.isnan() else f"{value} [{low}, {high}]"


def describe(axis: str, label: Any) -> str:
    """A label of a result's axis, as a table shows it."""
    if axis != "position":
        return str(label)
    return f"{label} {'query' if label == 16 else 'label' if label % 2 else 'image'}"


def print_text(text: str) -> None:
    import textwrap

    print(textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False))


def print_table(columns: Iterable[str], rows: Iterable[Iterable[str]], left: int = 1) -> None:
    """The first ``left`` columns align left, as do untitled ones. No terminal is so narrow that a number gets cut."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="left" if index < left or not column else "right")
    for row in rows:
        table.add_row(*row)
    Console(width=240, markup=False, highlight=False).print(table)
