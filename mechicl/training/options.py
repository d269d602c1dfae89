"""How a run is carried out, as opposed to what it trains. These may change when it resumes."""

from dataclasses import dataclass

from mechicl.config import check_range


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    save_every: int = 1000
    compile: bool = False
    tensorboard: bool = False

    def __post_init__(self) -> None:
        check_range("--save-every", self.save_every, 1)
