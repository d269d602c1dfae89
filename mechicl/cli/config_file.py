"""``--config FILE``: a command's flags, written down as TOML or taken from a run's stored config."""

import argparse
import json
from pathlib import Path
from typing import Any

from mechicl.cli.command import Parser
from mechicl.cli.settings import axis_name, given_settings
from mechicl.config import NAMED_SOURCES
from mechicl.errors import MechiclError, nearest
from mechicl.runs.version import check_format
from mechicl.shipped import SHIPPED, shipped_names
from mechicl.text_files import read_text, read_toml

_PATHS = ("data", "encoder", "out", "results")
_SWEEP_KEYS = ("studies", "grid", "seeds", "results", "executor", "workers", "slurm")
_NOT_KEYS = ("help", "config", "resume")


def parse_with_config(parser: Parser, argv: list[str]) -> argparse.Namespace:
    """Adds ``--config``, and parses. Flags on the command line override the file."""
    parser.add_argument("--config", metavar="FILE", help="a TOML file of flags, or a run's config.json to repeat it")
    args = parser.parse_intermixed_args(argv)
    if args.config is None:
        return args
    path = SHIPPED / args.config if args.config in shipped_names() else Path(args.config).expanduser()
    path = path / "config.json" if path.is_dir() else path
    content = _read(path)
    try:
        stored = parser.parse_intermixed_args(_as_flags(content, parser, path.parent))
    except MechiclError as error:
        raise MechiclError(f"In {path}: {error}") from error
    if path.suffix.lower() == ".json" and (args.preset or getattr(args, "studies", None)):
        raise MechiclError(f"{path} gives every setting, so would undo a preset or a study: leave one of them out.")
    if not hasattr(args, "grid"):
        return parser.parse_intermixed_args(argv, stored)
    # What the command line says of a setting replaces what the file says of it, as a value or as an axis.
    typed = {axis_name(text) for text in args.grid or []}
    stored.grid = [text for text in stored.grid or [] if axis_name(text) not in {*typed, *given_settings(args)}]
    for name in typed & given_settings(stored).keys():
        setattr(stored, name, None)
    studies = vars(stored).pop("studies")
    args = parser.parse_intermixed_args(argv, stored)
    args.studies = args.studies or studies
    return args


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() != ".json":
        return read_toml(path)
    try:
        content = json.loads(read_text(path))
        check_format(content["format"], path)
        return dict(content["config"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise MechiclError(f"{path} is not a run's config.json: give one, or a TOML file.") from error


def _as_flags(content: dict[str, Any], parser: Parser, folder: Path) -> list[str]:
    actions = {action.dest: action for action in parser._actions if action.dest not in _NOT_KEYS}
    flags: list[str] = []
    for key, value in content.items():
        if (name := key.replace("-", "_")) not in actions:
            if name in _SWEEP_KEYS:
                raise MechiclError(f"The key {key!r} is for sweeps: remove it, or use python -m mechicl.sweep.")
            raise MechiclError(f"There is no key {key!r}: the nearest is {nearest(name.lower(), actions)!r}.")
        flags += _flags_of(actions[name], key, _plain(name, value, folder))
    return flags


def _plain(name: str, value: Any, folder: Path) -> Any:
    """With paths counted from the file's folder, and 1e4 as a whole number."""
    if isinstance(value, list):
        return [_plain(name, entry, folder) for entry in value]
    if isinstance(value, dict):
        return {key: _plain(key, entry, folder) for key, entry in value.items()}
    named = {"data": NAMED_SOURCES, "encoder": ("", *shipped_names())}.get(name, ())
    if name in _PATHS and isinstance(value, str) and value not in named:
        return str(folder / Path(value).expanduser())
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _flags_of(action: argparse.Action, key: str, value: Any) -> list[str]:
    if not action.option_strings:
        return [str(item) for item in (value if isinstance(value, list) else [value])]
    flag, *negation = action.option_strings
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise MechiclError(f"{key} = {value!r} is not a switch: write true or false.")
        return [flag] if value else negation
    if isinstance(action, argparse._AppendAction):
        if not isinstance(value, dict):
            raise MechiclError(f"{key} is a table: write [{key}] on a line, and its entries below.")
        listed = {name: entry if isinstance(entry, list) else [entry] for name, entry in value.items()}
        return [f"{flag}={name}={','.join(map(str, entries))}" for name, entries in listed.items()]
    if isinstance(value, bool | list | dict):
        raise MechiclError(f"{key} takes one number or text, not {value!r}: a sweep lists values under [grid].")
    return [f"{flag}={value}"]
