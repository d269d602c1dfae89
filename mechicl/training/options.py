"""How a run is carried out, as opposed to what it trains. These may change when it resumes."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from mechicl.config import check_range, flag_of


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    save_every: int = 1000
    compile: bool = False
    tensorboard: bool = False

    def __post_init__(self) -> None:
        check_range("--save-every", self.save_every, 1)

    def resume_command(self, run: Path) -> str:
        flags = ["--resume", str(run)]
        for name, value in asdict(self).items():
            if value != getattr(Options, name):
                flags += [flag_of(name)] if value is True else [flag_of(name), str(value)]
        return f"python -m mechicl.train {shlex.join(flags)}"
