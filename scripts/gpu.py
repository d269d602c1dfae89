"""All that a borrowed GPU should do: the CUDA tests, both benchmarks, and then the paper preset.

Each call does as much as fits in --minutes, and the same command goes on from there, on this machine or another.
All that it needs for that is in --out: at most 8 files, of at most 16 MiB each.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path

from mechicl.cli.checkpoint import DEFAULT_CHECKPOINT
from mechicl.cli.command import run
from mechicl.config import check_range
from mechicl.devices import resolve_device
from mechicl.errors import MechiclError
from mechicl.runs.folder import RunFolder
from mechicl.runs.storage import read_json, write_bytes, write_json
from mechicl.shipped import shipped_names
from mechicl.system import command_line

ROOT = Path(__file__).parent.parent
PIECES = ("tests", "step-paper", "step-paper-28", "step-frozen", "time-to-icl", "probes", "train")
PART_BYTES = 16 * 2**20
_SECONDS_TO_STOP = 40
"""For training to start up, and then to save and pack its state."""
_LEAST_SHARE = 1 / 4
"""Of a call's time, that must be left for another piece to begin."""
_TINY_RUN = "--classes 8 --heldout-characters 2 --layers 1 --batch-size 2 --steps 4 --eval-every 2 --eval-episodes 2"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder of the results")
    add("--data", help="the folder of Omniglot's two zips; needed until training has begun")
    add("--device", default="cuda")
    add("--minutes", type=float, default=9, help="the most that this call may take (default: 9)")
    add("--only", choices=PIECES, action="append", help="do this piece, even if it was done before; may be repeated")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="try it for training (default: on)")
    add("--smoke", action="store_true", help="a rehearsal with tiny models, whose times mean nothing")
    return parser


class Call:
    """One call of the script. A piece's outcome is passed, failed, too slow, skipped or, for training, paused."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.out = args.out
        self.deadline = time.monotonic() + 60 * args.minutes

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def do(self, piece: str) -> str:
        if piece == "tests":
            # Without the project's usual workers, which would share the one GPU.
            return self._python("pytest", "tests/cuda", "-v", "-ra", "--tb=short", "--override-ini=addopts=")
        if piece == "probes":
            return self._probes()
        if piece == "train":
            return self._train()
        flags = ["--only", "icl" if piece == "time-to-icl" else piece.removeprefix("step-")]
        if self.args.smoke:
            flags += ["--smoke", "--rounds", "1"]
        return self._python("benchmarks.training", "--device", self.args.device, *flags)

    def _probes(self) -> str:
        if not find_spec("transformer_lens"):
            return "skipped, as the probes need transformer-lens"
        flags = ["--device", self.args.device]
        if self.args.smoke or DEFAULT_CHECKPOINT not in shipped_names():
            # The times depend on the model's shape alone, so an untrained one stands in.
            shape = ["--preset", "smoke", "--layers", "1"] if self.args.smoke else ["--layers", "12"]
            untrained = ["--encoder-steps", "0", "--steps", "1", "--out", str(self.scratch / "untrained")]
            if (outcome := self._python("mechicl.train", *flags, *shape, *untrained)) != "passed":
                return outcome
            flags += ["--checkpoint", untrained[-1], "--rounds", "1" if self.args.smoke else "3"]
        return self._python("benchmarks.probing", *flags)

    def _train(self) -> str:
        folder = RunFolder(self.scratch / "paper")
        if parts := _parts(self.out):
            unpack(parts, folder.path)
        compile = self.args.compile and self.args.device.startswith("cuda")
        outcome = self._train_in(folder, compile)
        # A failed capture can spoil the process's CUDA context, which only a new process mends.
        if outcome == "failed" and compile:
            print("train: failed with --compile, so it goes on in the plain step. --no-compile skips the attempt.")
            outcome = self._train_in(folder, compile=False)
        if folder.metrics_file.exists():
            pack(folder.path, self.out)
        if folder.plot_file.exists():
            write_bytes(self.out / folder.plot_file.name, folder.plot_file.read_bytes())
        if outcome != "passed":
            return outcome
        return "passed" if any(row["step"] == folder.read_config().steps for row in folder.read_metrics()) else "paused"

    def _train_in(self, folder: RunFolder, compile: bool) -> str:
        if folder.config_file.exists():
            flags = ["--resume", str(folder.path)]
        else:
            flags = ["--preset", "paper", "--data", self.args.data, "--snapshots", "0", "--out", str(folder.path)]
            flags += _TINY_RUN.split() if self.args.smoke else []
        minutes = max(self.seconds_left - _SECONDS_TO_STOP, 1) / 60
        flags += ["--device", self.args.device, "--max-minutes", f"{minutes:.2f}"]
        return self._python("mechicl.train", *flags, *["--compile"] * compile)

    def _python(self, module: str, *arguments: str) -> str:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "MECHICL_TEST_DEVICE": self.args.device}
        with (self.out / "log.txt").open("a", encoding="utf-8") as log:
            print(f"\n$ python -m {command_line(module, *arguments)}", file=log, flush=True)
            argv = [sys.executable, "-m", module, *arguments]
            try:
                done = subprocess.run(
                    argv, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=self.seconds_left
                )
            except subprocess.TimeoutExpired:
                return "too slow"
        return "failed" if done.returncode else "passed"


def _parts(out: Path) -> list[Path]:
    return sorted(out.glob("paper.zip.[0-9]"))


def pack(run_folder: Path, out: Path) -> None:
    """As one zip, cut into parts. ``cat paper.zip.* > paper.zip`` joins them."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        for file in sorted(run_folder.glob("[!.]*")):
            archive.write(file, file.name)
    whole = packed.getvalue()
    stale = set(_parts(out))
    for number, start in enumerate(range(0, len(whole), PART_BYTES)):
        write_bytes(part := out / f"paper.zip.{number}", whole[start : start + PART_BYTES])
        stale.discard(part)
    for part in stale:
        part.unlink()


def unpack(parts: list[Path], run_folder: Path) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(b"".join(part.read_bytes() for part in parts))) as archive:
            archive.extractall(run_folder)
    except (zipfile.BadZipFile, ValueError) as error:
        raise MechiclError(
            f"The parts of paper.zip in {parts[0].parent} do not make a whole: copy all of them again, from one call."
        ) from error


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    check_range("--minutes", args.minutes, 1)
    args.device = str(resolve_device(args.device))
    args.out = args.out.resolve()
    status = args.out / "status.json"
    outcomes: dict[str, str] = read_json(status)["pieces"] if status.exists() else {}
    pieces = args.only or [piece for piece in PIECES if piece == "train" or piece not in outcomes]
    if args.smoke:
        args.data = "glyphs"
    elif args.data and Path(args.data).exists():
        args.data = str(Path(args.data).resolve())
    elif "train" in pieces and not _parts(args.out):
        raise MechiclError("Training needs Omniglot: give --data, and a folder that holds its two zips.")
    args.out.mkdir(parents=True, exist_ok=True)
    broken = []
    with tempfile.TemporaryDirectory() as scratch:
        call = Call(args, Path(scratch))
        for piece in pieces:
            outcome = call.do(piece) if call.seconds_left > 60 * args.minutes * _LEAST_SHARE else "too slow"
            if outcome == "too slow" and piece != pieces[0]:
                print(f"{piece}: left for the next call")
                break
            print(f"{piece}: {outcome}", flush=True)
            outcomes[piece] = outcome
            write_json(status, {"pieces": outcomes})
            if outcome in ("failed", "too slow"):
                broken.append(piece)
    if broken:
        raise MechiclError(f"{args.out / 'log.txt'} says what went wrong. Once it is mended, add --only {broken[0]}.")
    print(f"The results are in {args.out / 'log.txt'}")


if __name__ == "__main__":
    run(main)
