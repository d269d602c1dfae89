"""Write one self-contained HTML page: a checkpoint's accuracies, circuit and selection failure."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json
from mechicl.errors import MechiclError
from mechicl.system import check_writable
from mechicl.text import print_text

if TYPE_CHECKING:
    from mechicl.model.hooked import HookedModel


def main(argv: list[str]) -> None:
    parser = CheckpointParser("report", __doc__, episodes=512)
    help = "the checkpoint's data, for its pictures; omniglot downloads it (default: that data, if this machine has it)"
    parser.add_argument("--data", help=help)
    parser.add_argument("--out", type=Path, default="report.html", metavar="FILE", help="default: report.html")
    args = parser.parse_args(argv)
    out = args.out.expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise MechiclError(f"--out {args.out} is not a page's file: give a name that ends in .html.")
    check_writable(out)

    from mechicl.report.overview import study_model
    from mechicl.report.page import render
    from mechicl.runs.storage import write_bytes

    with opened(args) as model:
        out.parent.mkdir(parents=True, exist_ok=True)
        model = model if model.has_pixels else _with_pictures(model, args)
        write_bytes(out, render(study_model(model, args.episodes, args.seed)).encode(errors="replace"))
    if args.json:
        print_json(provenance(args) | {"report": str(out), "bytes": out.stat().st_size, "pictures": model.has_pixels})
    else:
        print_text(f"Saved the report as {out}. Open it in a browser; it needs no network.")


def _with_pictures(model: "HookedModel", args: argparse.Namespace) -> "HookedModel":
    """The model with the data that it was trained on, if that is on this machine. Nothing is downloaded."""
    from mechicl.progress import say
    from mechicl.report.pictures import command_for_pictures
    from mechicl.runs.loading import load
    from mechicl.task.images.sources import is_at_hand

    data = model.config.data
    why = "They are not on this machine."
    try:
        if is_at_hand(data):
            return load(args.checkpoint, step=args.step, device=args.device, data=data, clamps=not args.no_clamps)
    except MechiclError as error:
        why = str(error)
    say(f"The page will show stand-ins for the pictures. {why} For the real ones: {command_for_pictures(model)}")
    return model
