"""From studies and a user's settings to the runs that they need."""

import hashlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mechicl.config import LISTS, Config
from mechicl.errors import MechiclError, nearest
from mechicl.sweeps.conditions import Settings
from mechicl.sweeps.studies import Study, grid, recipe, studies
from mechicl.training.settings import SCHEDULE, configured

OWN_GRID = "grid"
MAX_RUNS = 10_000


@dataclass(frozen=True)
class Run:
    """``varied`` names the settings that differ within its study, and ``given`` all that are not defaults."""

    study: str
    config: Config
    varied: tuple[str, ...]
    given: tuple[str, ...]

    @property
    def key(self) -> str:
        """The name of its folder. Studies that need the same run share it."""
        return key_of(self.config)

    @property
    def condition(self) -> str:
        return " ".join(f"{name}={as_value(name, getattr(self.config, name))}" for name in self.varied) or "all"

    def __str__(self) -> str:
        return f"{self.study} {self.condition} seed={self.config.seed}"


def as_value(name: str, value: Any) -> Any:
    """A setting as ``--grid`` takes it, where commas part the values."""
    return (value.replace(",", "+") or ("all" if name == "decay_on" else "none")) if name in LISTS else value


def key_of(config: Config, ignoring: Collection[str] = ()) -> str:
    """Settings at their defaults are left out, so that the key outlives the adding of new ones."""
    defaults = asdict(Config())
    changed = {
        name: type(defaults[name])(value)
        for name, value in asdict(config).items()
        if value != defaults[name] and name not in ignoring
    }
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:12]


def choose(names: Sequence[str], preset: str, later: bool = False) -> dict[str, Study]:
    """The named studies, or an empty one to hang a grid on for none. ``all`` has the ``later`` ones only if asked."""
    known = studies(preset)
    for name in names:
        if name not in (*known, "all"):
            raise MechiclError(
                f"There is no study {name!r}: the nearest is {nearest(name, known)!r}. "
                f"Use {', '.join(known)} or all, or give your own --grid."
            )
    if not names:
        return {OWN_GRID: Study("your own grid", [{}])}
    everything = {name: study for name, study in known.items() if "all" in names and (later or not study.later)}
    return everything | {name: known[name] for name in names if name != "all"}


def plan(
    name: str, study: Study, preset: str, settings: Settings, axes: Mapping[str, Sequence[Any]], seeds: int | None
) -> list[Run]:
    """Every condition, crossed with ``axes``, for each seed. Seeds count up from the ``seed`` setting."""
    if seeds and "seed" in axes:
        raise MechiclError("--seeds and --grid seed=... both choose the seeds: leave one of them out.")
    first = settings.get("seed", 0)
    axes = {"seed": range(first, first + (seeds or study.seeds)), **axes}
    if (count := len(study.conditions) * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise MechiclError(f"This makes {count:,} runs of {name}, and the limit is {MAX_RUNS:,}: use fewer values.")
    configs: dict[str, Config] = {}
    for point in grid(**axes):
        for condition in study.conditions:
            config = _configured(preset, {**study.common, **condition, **settings, **point}, study)
            configs.setdefault(key_of(config), config)
    values = [asdict(config) for config in configs.values()]
    named = dict.fromkeys([*(key for condition in study.conditions for key in condition), *axes])
    varied = tuple(key for key in named if key != "seed" and len({row[key] for row in values}) > 1)
    return [Run(name, config, varied, (*study.common, *named, *settings)) for config in configs.values()]


def _configured(preset: str, settings: Settings, study: Study) -> Config:
    usual = {key: value for key, value in recipe(preset).items() if key in SCHEDULE or not settings.get("init_from")}
    settings = {**usual, **settings, **study.fixed}
    # Without noise there is nothing to store, and a joint run cannot store it. Leaving it out lets studies share runs.
    if not settings.get("noise") or settings.get("joint"):
        settings.pop("noise_draws", None)
    if not settings.get("weight_decay") and not settings.get("init_from"):
        settings.pop("decay_on", None)
    return configured(preset, settings).anchored()
