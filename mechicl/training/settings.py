"""From a preset or a checkpoint, and a user's settings, to a config. Only a checkpoint needs torch."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mechicl.config import PRESETS, Config, flag_of, plain_value
from mechicl.errors import MechiclError

SHAPE = ("architecture", "match_parameters", "layers", "d_model", "heads", "mlp_width", "pairs")
SCHEDULE = (
    "steps",
    "batch_size",
    "learning_rate",
    "label_rate_scale",
    "adam_epsilon",
    "warmup_steps",
    "schedule",
    "precision",
    "eval_every",
    "eval_episodes",
    "snapshots",
)


def schedule_of(preset: str | None) -> dict[str, Any]:
    """What a named preset gives a run that starts from a checkpoint."""
    if preset is not None and preset not in list(PRESETS):
        raise MechiclError(f"There is no preset {preset!r}: use one of {', '.join(PRESETS)}.")
    return {key: getattr(PRESETS[preset], key) for key in SCHEDULE} if preset else {}


def configured(preset: str | None, settings: Mapping[str, Any]) -> Config:
    """With ``init_from``, the checkpoint's settings stand in for the preset's, but for a named preset's schedule."""
    schedule = schedule_of(preset)
    if not (name := settings.get("init_from")):
        return PRESETS[preset or "quick"].override(settings)
    if not isinstance(name, str | os.PathLike):
        raise MechiclError("init_from takes a checkpoint's name or folder: store a model with mechicl.save first.")
    if str(name).endswith(".npz"):
        raise MechiclError(
            f"--init-from {name} has no record of its classes: give a run folder or a checkpoint's name."
        )

    from mechicl.runs.folder import RunFolder

    source = RunFolder.find(name).read_config()
    for key in SHAPE:
        if key in settings and (value := plain_value(key, settings[key])) != getattr(source, key):
            raise MechiclError(
                f"--init-from {name} has {flag_of(key)} {getattr(source, key)}, and a run of another shape ({value}) "
                f"cannot start from it: leave {flag_of(key)} out."
            )
    return replace(source, encoder="", init_step=Config.init_step).override(schedule | dict(settings))
