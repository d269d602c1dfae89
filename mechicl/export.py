"""Write a checkpoint as a plain TransformerLens model, which loads without mechicl."""

from pathlib import Path

from mechicl.cli import analysis
from mechicl.cli.command import Parser, print_json, run
from mechicl.errors import MechiclError


def main(argv: list[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_analysis_flags(episodes=256)
    parser.add_argument("--out", type=Path, help="a new folder (default: CHECKPOINT-export)")
    args = parser.parse_args(argv)
    out = (args.out or Path(f"{Path(args.checkpoint).resolve().stem}-export")).expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise MechiclError(f"{out} already exists, and is never overwritten: choose another --out.")

    from mechicl.runs.exporting import write_export

    write_export(analysis.open_model(args), out, args.episodes, args.seed)
    if args.json:
        print_json(analysis.provenance(args) | {"export": str(out)})
    else:
        print(f"Exported {args.checkpoint} to {out}. To load it and check its logits:\npython {out / 'load.py'}")


if __name__ == "__main__":
    run(main)
