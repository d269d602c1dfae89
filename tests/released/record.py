"""Records what a release's docs show and what it stores. It runs on that release's code, in an empty folder:

PYTHONPATH=RELEASE python CLONE/tests/released/record.py RELEASE CLONE/tests/released/fixtures/COMMIT
"""

import ast
import json
import re
import shutil
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import pins
from safetensors.torch import save_file

import mechicl
import probes
from mechicl.cli.commands import COMMANDS
from mechicl.training.trainer import Trainer

RUN = f"{pins.RUNS['joint']} --layers 2 --d-model 8 --heads 2 --mlp-width 8 --norm-episodes 2 --init paper"
RUN += " --encoder-steps 0 --no-copy-output --schedule inverse-sqrt"
# A heading of the reference, and the signature below it if it has one.
_ENTRY = re.compile(r"^#{3,4} `([\w.]+)`\n\n(?:```python\n\w+(\(.*\))\n```)?", re.MULTILINE)


def documented(release):
    """The reference's names with their arguments, and each command's flags that some page shows."""
    pages = [release / "README.md", *release.glob("docs/*.md"), *release.glob("notebooks/*.ipynb")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in sorted(pages))
    names = {}
    for name, signature in _ENTRY.findall(text):
        owner = name.partition(".")[0]
        if owner not in ("mechicl", "probes"):
            name = f"{'probes' if hasattr(probes, owner) else 'mechicl'}.{name}"
        arguments = ast.parse(f"def f{signature or '()'}: ...").body[0].args
        positional = " ".join(each.arg for each in arguments.args)
        keywords = " ".join(each.arg for each in arguments.kwonlyargs)
        names[name] = f"{positional} * {keywords}".strip()
    shown = set(re.findall(r"--[a-z][a-z-]+", text))
    flags = {command: " ".join(flag for flag in pins.flags_of(command) if flag in shown) for command in COMMANDS}
    return {"names": names, "flags": flags}


def command(name, flags):
    import_module(f"mechicl.{name}").main(flags.split())


def stop_at_step_3(trainer, advance=Trainer.advance):
    advance(trainer)
    if trainer.step == 3:
        signal.raise_signal(signal.SIGTERM)


def main(release, out):
    out.mkdir()
    (out / "documented.json").write_text(json.dumps(documented(release), indent=1) + "\n")

    command("train", f"{RUN} --out whole")
    with mock.patch.object(Trainer, "advance", stop_at_step_3), suppress(mechicl.MechiclError):
        command("train", f"{RUN} --out stopped")
    shutil.copytree("stopped", out / "stopped", ignore=shutil.ignore_patterns("*.png", ".lock"))
    (out / "whole").mkdir()
    shutil.copy("whole/metrics.jsonl", out / "whole")
    outputs = {f"stopped/{key}": value for key, value in pins.outputs("stopped").items()}
    save_file(outputs, out / "outputs.safetensors")

    shutil.copytree(Path(__file__).parent / "fixtures" / "sweep", "sweep")
    command("sweep", pins.SWEEP)
    shutil.copytree("sweep/results", out / "results", ignore=shutil.ignore_patterns("*.png", ".lock"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
