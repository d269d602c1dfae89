"""A flag for every setting, shared by the commands that train."""

import argparse
from dataclasses import fields
from typing import Any

from mechicl.cli.command import Parser
from mechicl.config import LISTS, Config, flag_of
from mechicl.training.options import Options

EXECUTORS = ("local", "slurm")


class _Gathered(argparse.Action):
    """Giving the flag again adds to its list."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, value if earlier is self.default else f"{earlier},{value}")


def rejoined(argv: list[str]) -> list[str]:
    """Mends the lists that a shell split at a space after a comma, as in ``--freeze W_U, L0``."""
    words: list[str] = []
    for word in argv:
        listing = any(each.partition("=")[0] in (*map(flag_of, LISTS), "--grid") for each in words[-2:])
        if listing and words[-1].endswith(",") and not word.startswith("-"):
            words[-1] += word
        else:
            words.append(word)
    return words


def add_settings(parser: Parser, description: str) -> None:
    parser.add_number("--save-every", Options.save_every, 1, 10**9, "steps between saves of the state")
    parser.add_argument("--compile", action="store_true", help="compile the step; on a GPU, replay it as a CUDA graph")
    parser.add_argument("--tensorboard", action="store_true", help="also log the metrics to RUN/tensorboard")
    group = parser.add_argument_group("settings", description)
    for setting in fields(Config):
        flag = flag_of(setting.name)
        help = f"{setting.metadata['help']} [{setting.default}]".removesuffix(" []")
        if isinstance(setting.default, bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help)
        elif setting.name in LISTS:
            group.add_argument(flag, action=_Gathered, metavar="NAME,...", help=help)
        else:
            kind = type(setting.default)
            metavar = "|".join(setting.metadata["choices"]) or {int: "N", float: "X"}.get(kind, "NAME|PATH")
            group.add_argument(flag, type=kind, metavar=metavar, help=help)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {field.name: value for field in fields(Config) if (value := getattr(args, field.name)) is not None}


def axis(text: str) -> tuple[str, list[str]]:
    """Of ``--grid p-bursty=0,1``, the setting and its values."""
    name, _, values = text.partition("=")
    return name.strip().replace("-", "_"), [value.strip() for value in values.split(",")] if values else []


def given_options(args: argparse.Namespace) -> Options:
    return Options(args.device, args.save_every, args.compile, args.tensorboard)
