"""Checks an installed mechicl, as from a wheel or a git URL. Run it with the Python of that environment:

    python -I scripts/check_install.py

Every command must work in an empty folder on a shipped checkpoint, answer ``--help`` within a second, and leave the
installed files as they were.
"""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import mechicl
from mechicl.cli.commands import COMMANDS

PACKAGE = Path(mechicl.__file__).parent
SMALL = "--checkpoint omniglot-zipf-2l --episodes 16"
DEEP = "--checkpoint omniglot-paper-12l --episodes 16"
# Any other command gets SMALL.
ARGUMENTS = {
    "sweep": "--grid alpha=1 --preset smoke --seeds 1 --workers 2",
    "explain": DEEP,
    "conflict": f"{SMALL}",
    "train": "--preset smoke",
    "evaluate": "--checkpoint omniglot-uniform --episodes 16",
    "patch": f"{DEEP} --layer 3",
    "attention": "--checkpoint omniglot-paper-28 --episodes 16",
    "attribute": "--episodes 16",
    "predict": "episode.toml",
    "copying": "--model language-model --tokens 8 --prompts 2",
}
MAX_PACKAGE_BYTES = 100 * 10**6
MAX_PAPER_BYTES = 22 * 10**6


def installed_files() -> dict[Path, bytes]:
    """But for Python's own bytecode caches."""
    files = [file for name in ("mechicl", "probes") for file in (PACKAGE.parent / name).rglob("*")]
    return {
        file: hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file() and file.suffix != ".pyc"
    }


def write_episode(folder: Path) -> None:
    for name, shape in (("ring", "ellipse"), ("bar", "line")):
        image = Image.new("L", (64, 64), 255)
        getattr(ImageDraw.Draw(image), shape)((12, 12, 52, 52), width=3)
        image.save(folder / f"{name}.png")
    context = json.dumps([["ring.png", "ring"], ["bar.png", "bar"]] * 4)
    (folder / "episode.toml").write_text(f'query = "bar.png"\ncontext = {context}\n')


def write_language_model(folder: Path) -> None:
    """Of a few random weights, so that nothing is downloaded."""
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(20)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w0", eos_token="w0").save_pretrained(folder)
    sizes: dict[str, Any] = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 20}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)


def run(folder: Path, name: str, arguments: str) -> tuple[str, float]:
    """The command's output, and its seconds."""
    argv = [sys.executable, "-m", f"mechicl.{name}", *arguments.split()]
    began = time.perf_counter()
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} {arguments} failed:\n{done.stderr}")
    return done.stdout, time.perf_counter() - began


def main() -> None:
    if not PACKAGE.is_relative_to(sysconfig.get_path("purelib")):
        sys.exit(f"{PACKAGE} is a checkout: install the package without -e, and run this with python -I.")
    before = installed_files()
    paper = [file for file in before if "omniglot-paper-28" in file.parts]
    for name, files, most in (
        ("The package", before, MAX_PACKAGE_BYTES),
        ("omniglot-paper-28", paper, MAX_PAPER_BYTES),
    ):
        if sum(file.stat().st_size for file in files) > most:
            sys.exit(f"{name} exceeds {most:,} bytes.")
    with tempfile.TemporaryDirectory() as temporary:
        write_episode(folder := Path(temporary))
        write_language_model(folder / "language-model")
        # The best of three, so that a busy machine does not fail it.
        slowest = max(min(run(folder, name, "--help")[1] for _ in range(3)) for name in COMMANDS)
        print(f"--help     {slowest:.2f} s at most")
        if slowest > 1:
            sys.exit("--help must answer within a second: import heavy libraries inside main.")
        with ThreadPoolExecutor(2) as pool:
            outcomes = pool.map(lambda name: run(folder, name, f"{ARGUMENTS.get(name, SMALL)} --json"), COMMANDS)
            for name, (output, seconds) in zip(COMMANDS, outcomes, strict=True):
                print(f"{name:<10} {seconds:.0f} s, format {json.loads(output)['format']}", flush=True)
    if changed := {str(file) for file, _ in before.items() ^ installed_files().items()}:
        sys.exit(f"The commands changed the installed package: {', '.join(sorted(changed))}")
    print("The install works.")


if __name__ == "__main__":
    main()
