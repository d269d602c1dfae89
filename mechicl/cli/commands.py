"""Run a command, or list them all."""

import argparse
from importlib import import_module

from mechicl.cli.command import print_json
from mechicl.errors import MechiclError, nearest

COMMANDS = {
    "train": "mechicl.cli.train",
    "sweep": "mechicl.cli.sweep",
    "evaluate": "mechicl.studies.accuracy.command",
    "patch": "mechicl.studies.patching.command",
    "attention": "mechicl.studies.attention.command",
    "attribute": "mechicl.studies.attribution.command",
    "circuit": "mechicl.studies.circuit.command",
    "explain": "mechicl.studies.failure.command",
    "conflict": "mechicl.studies.conflict.command",
    "repair": "mechicl.studies.repair.command",
    "report": "mechicl.cli.report",
    "predict": "mechicl.studies.prediction.command",
    "export": "mechicl.cli.export",
    "copying": "mechicl.studies.copying.command",
}
"""The module that has each command's ``main``, and whose docstring says what it does."""


def main(argv: list[str]) -> None:
    if argv and argv[0] in COMMANDS:
        import_module(COMMANDS[argv[0]]).main(argv[1:])
        return
    summaries = {name: import_module(module).__doc__ for name, module in COMMANDS.items()}
    listing = "".join(f"python -m mechicl {name:<10} {summary}\n" for name, summary in summaries.items())
    listing += "\nEach takes --help and --json."
    parser = argparse.ArgumentParser(
        prog="python -m mechicl",
        usage="%(prog)s COMMAND [flags]",
        description=listing,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", action="store_true", help="list the commands as JSON")
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        meant = nearest(unknown[0], COMMANDS)
        raise MechiclError(f"Name a command first, as in python -m mechicl {meant}: one of {', '.join(COMMANDS)}.")
    if args.json:
        print_json({"commands": summaries})
    else:
        print(listing)
