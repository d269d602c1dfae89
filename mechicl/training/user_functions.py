"""The Python functions that a user gives a run. A folder holds no code, so it records just which there were."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mechicl.errors import MechiclError
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.training.callbacks import Callbacks
from mechicl.training.logs import Row
from mechicl.training.network import Runner
from mechicl.training.trainer import Trainer


@dataclass(frozen=True)
class UserFunctions:
    """``clamps`` are the hook points that ``runner`` holds, and ``evaluations`` the names that ``evaluate`` gives."""

    clamps: tuple[str, ...] = ()
    runner: Runner | None = None
    evaluations: tuple[str, ...] = ()
    evaluate: Callable[[Trainer, StoredImages], Row] | None = None
    callbacks: Callbacks = field(default_factory=Callbacks)

    @property
    def record(self) -> dict[str, Any]:
        found = {
            "clamps": list(self.clamps),
            "evaluations": list(self.evaluations),
            "callbacks": self.callbacks.names,
            "clamped_logits": self.runner.trial_logits if self.runner else [],
        }
        return {kind: value for kind, value in found.items() if value}

    def check_resumes(self, folder: RunFolder) -> list[str]:
        """Refuses to go on under other clamps, or without a callback. Returns notices."""
        began = folder.functions()
        self._check_clamps(folder, began)
        if set(began["callbacks"]) != set(self.callbacks.names):
            raise MechiclError(
                f"{folder.path} trains with {_listed(began['callbacks'])}, and this call has "
                f"{_listed(self.callbacks.names)}: continue it with mechicl.train_model(..., resume=True) and the "
                "callbacks that it began with, or train into a new folder with init_from. mechicl.load opens it "
                "without them."
            )
        lacking = [name for name in began["evaluations"] if name not in self.evaluations]
        return [f"New rows will lack {', '.join(lacking)}, which only train_model can add."] if lacking else []

    def _check_clamps(self, folder: RunFolder, began: dict[str, Any]) -> None:
        points = ", ".join(began["clamps"])
        if began["clamps"] != list(self.clamps):
            had = f"functions as clamps on {points}" if points else "no function as a clamp"
            raise MechiclError(
                f"{folder.path} trains with {had}: continue it with mechicl.train_model(..., resume=True) and the "
                "clamp that it began with."
            )
        pairs = zip(began["clamped_logits"], self.runner.trial_logits if self.runner else [], strict=False)
        if not all(math.isclose(then, now, abs_tol=1e-4) for then, now in pairs):
            raise MechiclError(
                f"The clamp on {points} gives other values than the one that {folder.path} began with: put that one "
                "back, or train into a new folder with init_from."
            )


def _listed(callbacks: list[str]) -> str:
    return " and ".join(f"{name}=" for name in callbacks) or "no callback"


NONE = UserFunctions()
