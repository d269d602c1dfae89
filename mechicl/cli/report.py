"""Write one offline HTML page that explains a checkpoint's selection failure, and runs it in the browser."""

import argparse
import shlex
from pathlib import Path

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance, with_pictures
from mechicl.cli.command import print_json
from mechicl.errors import MechiclError
from mechicl.system import check_writable
from mechicl.text import print_text


def main(argv: list[str]) -> None:
    parser = CheckpointParser("report", __doc__, episodes=512)
    parser.add_data("for its pictures")
    parser.add_argument("--out", type=Path, default="report.html", metavar="FILE", help="default: report.html")
    args = parser.parse_args(argv)
    out = args.out.expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise MechiclError(f"--out {args.out} is not a page's file: give a name that ends in .html.")
    check_writable(out)

    from mechicl.progress import say
    from mechicl.report.overview import study_model
    from mechicl.report.page import data_flag, render
    from mechicl.runs.storage import write_bytes

    flags = _flags_of_model(args)
    with opened(args) as model:
        out.parent.mkdir(parents=True, exist_ok=True)
        model, lacking = with_pictures(model, args)
        if lacking:
            remedy = f"For the real ones: python -m mechicl.report {flags} {data_flag(model.config.data)}"
            say(f"The page will show stand-ins for the pictures. {lacking} {remedy}")
        write_bytes(out, render(study_model(model, args.episodes, args.seed), flags).encode(errors="replace"))
    if args.json:
        print_json(provenance(args) | {"report": str(out), "bytes": out.stat().st_size, "pictures": model.has_pixels})
    else:
        print_text(f"Saved the report as {out}. Open it in a browser; it needs no network.")


def _flags_of_model(args: argparse.Namespace) -> str:
    step = [] if args.step is None else ["--step", str(args.step)]
    lifted = ["--no-clamps"] if args.no_clamps else []
    return shlex.join(["--checkpoint", args.checkpoint, *step, *lifted])
