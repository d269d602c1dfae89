"""Train the encoder and the Transformer, and write a run folder."""

import argparse
import itertools
import shlex
from dataclasses import fields
from pathlib import Path

from mechicl.cli.command import Parser, print_json, run
from mechicl.config import PRESETS, Config, flag_of
from mechicl.errors import MechiclError
from mechicl.training.options import Options


def _parser() -> Parser:
    parser = Parser("train", __doc__)
    parser.add_argument("--preset", choices=PRESETS, help="the settings that flags override (default: quick)")
    parser.add_argument("--out", type=Path, help="a new run folder (default: the first free runs/PRESET-N)")
    parser.add_argument("--resume", type=Path, metavar="RUN", help="continue this run from its last saved state")
    parser.add_number("--save-every", Options.save_every, 1, 10**9, "steps between saves of the state")
    parser.add_argument("--compile", action="store_true", help="compile the step; on a GPU, replay it as a CUDA graph")
    parser.add_argument("--tensorboard", action="store_true", help="also log the metrics to RUN/tensorboard")
    group = parser.add_argument_group("settings", "The quick preset's values are in brackets.")
    for setting in fields(Config):
        flag, help = flag_of(setting.name), f"{setting.metadata['help']} [{setting.default}]".removesuffix(" []")
        if isinstance(setting.default, bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help)
        else:
            kind = type(setting.default)
            metavar = "|".join(setting.metadata["choices"]) or {int: "N", float: "X"}.get(kind, "NAME|PATH")
            group.add_argument(flag, type=kind, metavar=metavar, help=help)
    return parser


def _free_folder(preset: str) -> Path:
    return next(path for index in itertools.count(1) if not (path := Path("runs", f"{preset}-{index}")).exists())


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    given = {name: value for name, value in vars(args).items() if value is not None}
    settings = {setting.name: given[setting.name] for setting in fields(Config) if setting.name in given}
    if args.resume and (clashing := [*settings, *(given.keys() & {"preset", "out"})]):
        raise MechiclError(f"--resume continues with the run's own settings: leave out {flag_of(clashing[0])}.")
    preset = args.preset or "quick"
    config = PRESETS[preset].override(settings)
    options = Options(args.device, args.save_every, args.compile, args.tensorboard)

    from mechicl.training.logs import describe
    from mechicl.training.run import resume, start

    if args.resume:
        folder = resume(args.resume.expanduser(), options)
    else:
        folder = start(config, (args.out or _free_folder(preset)).expanduser(), options)
    last = folder.read_metrics()[-1]
    following = f"python -m mechicl.patch --checkpoint {shlex.quote(str(folder.path))}"
    if args.json:
        print_json({"run": str(folder.path), "metrics": last, "next": following})
    else:
        print(f"Finished {folder.path}: {describe(last, last['step'])}\nNext, patch its heads:\n{following}")


if __name__ == "__main__":
    run(main)
