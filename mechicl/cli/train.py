"""Train the encoder and the Transformer, and write a run folder."""

from dataclasses import replace
from pathlib import Path

from mechicl.cli.command import Parser, print_json
from mechicl.cli.config_file import parse_with_config
from mechicl.cli.settings import add_settings, given_options, given_settings
from mechicl.config import PRESETS, flag_of
from mechicl.errors import MechiclError
from mechicl.system import command_line
from mechicl.text import printable_lines
from mechicl.training.settings import configured


def _parser() -> Parser:
    parser = Parser("train", __doc__)
    parser.add_argument("--preset", choices=PRESETS, help="the settings that flags override (default: quick)")
    parser.add_argument("--out", type=Path, help="a new run folder (default: the first free runs/PRESET-N)")
    parser.add_argument("--resume", type=Path, metavar="RUN", help="continue this run from its last saved state")
    help = "save and exit after M minutes, and print the command that resumes"
    parser.add_argument("--max-minutes", type=float, metavar="M", help=help)
    add_settings(parser, "The quick preset's values are in brackets.")
    return parser


def main(argv: list[str]) -> None:
    args = parse_with_config(_parser(), argv)
    settings = given_settings(args)
    clashing = [*(name for name in ("config", "preset", "out") if getattr(args, name)), *settings]
    if args.resume and clashing:
        raise MechiclError(f"--resume continues with the run's own settings: leave out {flag_of(clashing[0])}.")
    preset = args.preset or "quick"
    config = configured(args.preset, settings)
    options = replace(given_options(args), max_minutes=args.max_minutes)

    from mechicl.training.logs import describe
    from mechicl.training.run import Paused, resume, start

    try:
        if args.resume:
            folder = resume(args.resume.expanduser(), options)
        else:
            folder = start(config, args.out and args.out.expanduser(), options, settings, preset)
    except Paused as paused:
        folder = paused.folder
        step = paused.step
        following = options.resume_command(paused.folder.path)
        text = f"{paused}, as --max-minutes {options.max_minutes:g} have passed.\nTo continue:"
    else:
        last = folder.read_metrics()[-1]
        attends = folder.read_config().architecture == "transformer"
        name, action = ("patch", "patch its heads") if attends else ("evaluate", "evaluate it")
        step = last["step"]
        following = command_line("python", "-m", f"mechicl.{name}", "--checkpoint", folder.path)
        text = f"Finished {folder.path}: {describe(last, step)}\nNext, {action}:"
    if args.json:
        state = {"finished": step == folder.read_config().steps, "step": step}
        print_json({"run": str(folder.path), **state, "metrics": [None, *folder.read_metrics()][-1], "next": following})
    else:
        print(printable_lines(f"{text}\n{following}"))
