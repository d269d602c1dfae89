"""Write a checkpoint as a plain TransformerLens model, which loads without mechicl."""

from pathlib import Path

from mechicl.cli.checkpoint import CheckpointParser, opened, provenance
from mechicl.cli.command import print_json
from mechicl.system import command_line
from mechicl.text import printable


def main(argv: list[str]) -> None:
    parser = CheckpointParser("export", __doc__, episodes=256)
    parser.add_argument("--out", type=Path, help="a new folder (default: CHECKPOINT-export)")
    args = parser.parse_args(argv)
    out = (args.out or Path(f"{Path(args.checkpoint).resolve().stem}-export")).expanduser()

    from mechicl.runs.exporting import write_export

    with opened(args) as model:
        write_export(model, out, args.episodes, args.seed)
    if args.json:
        print_json(provenance(args) | {"export": str(out)})
    else:
        print(printable(f"Exported {args.checkpoint} to {out}. To load it and check its logits:"))
        print(printable(command_line("python", out / "load.py")))
