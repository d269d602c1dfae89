"""Train the encoder and the Transformer, and write a run folder."""

import itertools
import shlex
from pathlib import Path

from mechicl.cli.command import Parser, print_json, run
from mechicl.cli.config_file import parse_with_config
from mechicl.cli.settings import add_settings, given_options, given_settings
from mechicl.config import PRESETS, flag_of
from mechicl.errors import MechiclError


def _parser() -> Parser:
    parser = Parser("train", __doc__)
    parser.add_argument("--preset", choices=PRESETS, help="the settings that flags override (default: quick)")
    parser.add_argument("--out", type=Path, help="a new run folder (default: the first free runs/PRESET-N)")
    parser.add_argument("--resume", type=Path, metavar="RUN", help="continue this run from its last saved state")
    add_settings(parser, "The quick preset's values are in brackets.")
    return parser


def _free_folder(preset: str) -> Path:
    return next(path for index in itertools.count(1) if not (path := Path("runs", f"{preset}-{index}")).exists())


def main(argv: list[str]) -> None:
    args = parse_with_config(_parser(), argv)
    settings = given_settings(args)
    if args.resume and (
        clashing := [*(name for name in ("config", "preset", "out") if getattr(args, name)), *settings]
    ):
        raise MechiclError(f"--resume continues with the run's own settings: leave out {flag_of(clashing[0])}.")
    preset = args.preset or "quick"
    config = PRESETS[preset].override(settings)
    options = given_options(args)

    from mechicl.training.logs import describe
    from mechicl.training.run import resume, start

    if args.resume:
        folder = resume(args.resume.expanduser(), options)
    else:
        folder = start(config, (args.out or _free_folder(preset)).expanduser(), options, given=settings)
    last = folder.read_metrics()[-1]
    attends = folder.read_config().architecture == "transformer"
    name, action = ("patch", "patch its heads") if attends else ("evaluate", "evaluate it")
    following = f"python -m mechicl.{name} --checkpoint {shlex.quote(str(folder.path))}"
    if args.json:
        print_json({"run": str(folder.path), "metrics": last, "next": following})
    else:
        print(f"Finished {folder.path}: {describe(last, last['step'])}\nNext, {action}:\n{following}")


if __name__ == "__main__":
    run(main)
