"""The paper's experiments, the controls that it leaves open and two later experiments, as lists of settings."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mechicl.config import PRESETS, Config
from mechicl.sweeps.conditions import CURE_ARMS, CURE_PAPER_ARMS, CURE_SCALE_ARMS, THE_CURE, Settings, copy_episodes

_SEARCH_RATES = (1e-5, 0.1)
_SEARCH_WARMUPS = (1, 10_000)
_PAPER_28 = {name: value for name, value in asdict(PRESETS["paper-28"]).items() if value != getattr(Config, name)}
_PAPER_28 |= {"heldout_characters": 23, "snapshots": 0}
# The recipe of omniglot-paper-28.
_SMALL_MODEL = _PAPER_28 | {"layers": 2, "steps": 10_000, "learning_rate": 2e-3, "eval_every": 1000}


@dataclass(frozen=True)
class Study:
    """A run for each condition and seed. Users' settings override ``common`` and ``conditions``, but not ``fixed``.

    A study of ``later`` work than the paper brings a model of its own, and is no part of ``all``.
    """

    question: str
    conditions: list[Settings]
    common: Settings = field(default_factory=dict)
    fixed: Settings = field(default_factory=dict)
    seeds: int = 3
    later: bool = False


def grid(**axes: Sequence[Any]) -> list[Settings]:
    """Every combination of the axes' values."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def recipe(preset: str) -> Settings:
    """What every sweep changes in a preset. A briefly trained encoder confuses Omniglot's classes, which caps IWL."""
    return {"layers": 2, "encoder_steps": 3000, "eval_episodes": 256, "snapshots": 0} if preset == "quick" else {}


def studies(preset: str) -> dict[str, Study]:
    """By name, at the preset's scale."""
    quick = preset == "quick"
    smoke = preset == "smoke"
    few, some, many = (16, 64, 128) if smoke else (100, 1600, 12_800)
    even = {"classes": some, "alpha": 0.0}
    skewed = {"classes": many}
    short = {"steps": 3000} if quick else {}
    # For the studies in which conditions need encoders of their own.
    brief_encoder = {"encoder_steps": 500} if quick else {}
    small = {"layers": 2, "pairs": 2, "alpha": 0.0, "exemplars": 1, **brief_encoder}
    searches = {"quick": {2: 15, 12: 3}, "smoke": {2: 2}}.get(preset, {2: 15, 12: 15})
    borrowing = {} if smoke else {"data": "omniglot", "encoder": "omniglot-zipf", "layers": 2}
    more_steps: Settings = {"joint": False, "steps": 2000, "eval_every": 500, "snapshots": 0, "learning_rate": 0.00125}
    more_steps = {**more_steps, "warmup_steps": 100, "schedule": "linear-tail", "eval_episodes": 256}
    return {
        "burstiness": Study("figure 2: the share of bursty episodes", grid(p_bursty=(0.0, 0.5, 0.9, 1.0)), even),
        "classes": Study("figure 3: the number of classes", grid(classes=(few, some, many)), even),
        "labels": Study("figure 4: the labels of each class", grid(labels_per_class=(1, 2, 5, 10)), even),
        "variation": Study(
            "figure 5: variation within a class",
            grid(exemplars=(1,), noise=(0.0, 0.1, 0.5), p_bursty=(0.5, 0.9, 1.0))
            + grid(exemplars=(20,), noise=(0.0,), p_bursty=(0.5, 0.9, 1.0)),
            even | brief_encoder | ({"noise_draws": 64} if quick or smoke else {}),
        ),
        "zipf": Study("figure 6: the skew of the classes", grid(alpha=(0.0, 0.5, 1.0, 1.5, 2.0, 3.0)), skewed),
        "architecture": Study(
            "figures 7 and 8: the Transformer against an LSTM and a vanilla RNN",
            [
                {"architecture": architecture, "layers": layers, **setting}
                for layers, count in searches.items()
                for setting in search(count)
                for architecture in ("transformer", "lstm", "rnn")
            ],
            even | short,
            seeds=1,
        ),
        "repetition": Study(
            "control 1: repetition within an episode, apart from the tail and from each class's exposure",
            grid(supports=(1, 3), alpha=(0.0,), cycle_ranks=(False,))
            + grid(supports=(1, 3), alpha=(0.9,), cycle_ranks=(False, True)),
            {"classes": 400 if smoke else some, "p_bursty": 1.0} | short,
        ),
        "ranks": Study("control 2: the ranks of the test labels", grid(alpha=(0.0, 0.5, 1.0)), skewed),
        "matched": Study(
            "control 3: recurrent models with the Transformer's parameters and compute",
            grid(architecture=("transformer",), match_parameters=(False,))
            + grid(architecture=("lstm", "rnn"), match_parameters=(True,)),
            even,
        ),
        "fading": Study(
            "control 3: whether ICL gives way to IWL in a long run",
            [{}],
            even | {"steps": {"quick": 30_000, "smoke": 80}.get(preset, 2_000_000)},
            seeds=1,
        ),
        "glyphs": Study(
            "control 4: distinct characters against rotated and flipped ones",
            grid(glyphs=(many // 8 + 23, many + 23)),
            {"classes": many, "alpha": 0.0, "heldout_characters": 23} | short | brief_encoder,
            fixed={"data": "glyphs"},
        ),
        "clamps": Study(
            "Singh et al. (2024): how soon ICL appears when one step of the circuit is clamped",
            # The last is a control: the same pattern, in a layer where no later head can use it.
            grid(clamp=("", "previous-token", "match", "copy", "previous-token,copy", "previous-token:L1H0")),
            small
            | {"classes": 50, "p_bursty": 1.0, "p_relabel": 1.0, "mlp_width": 0, "copy_output": False}
            | ({"steps": 2000, "learning_rate": 5e-4, "warmup_steps": 1, "eval_every": 20} if quick else {}),
            later=True,
        ),
        "transience": Study(
            "Singh et al. (2023): whether ICL fades, and whether weight decay on the MLPs keeps it",
            grid(weight_decay=(0.0,), decay_on=("all",))
            + grid(weight_decay=(1.0, 10.0), decay_on=("MLP",))
            + grid(weight_decay=(1.0,), decay_on=("ATTN", "all")),
            small | {"classes": some} | ({"steps": 8000, "warmup_steps": 200, "eval_every": 250} if quick else {}),
            later=True,
        ),
        "lessons": Study(
            "the selection failure: whether each label must learn its own copy, and from which episodes",
            copy_episodes(layers=2),
            {} if smoke else {"init_from": "omniglot-paper-28"} | more_steps,
            later=True,
        ),
        "lessons-12l": Study(
            "the same question of the paper's 12 layers",
            copy_episodes(layers=12),
            {"layers": 12} if smoke else {"init_from": "omniglot-paper-12l"} | more_steps,
            later=True,
        ),
        "cure": Study(
            "the selection failure: which change to the labels' weights prevents it in training",
            list(CURE_ARMS.values()),
            borrowing | ({"steps": 8000, "eval_every": 500} if quick else {}),
            later=True,
        ),
        "cure-long": Study(
            "whether the cure lasts through five times the steps",
            [THE_CURE],
            borrowing | ({"steps": 40_000, "eval_every": 2000} if quick else {}),
            seeds=1,
            later=True,
        ),
        "cure-paper": Study(
            "whether the cure holds in omniglot-paper-28's recipe, whose encoder trains too",
            list(CURE_PAPER_ARMS.values()),
            {} if smoke else _SMALL_MODEL,
            seeds=1,
            later=True,
        ),
        "cure-scale": Study(
            "why the cure fails with the paper's initial weights: labels too faint to read, or logits too small",
            list(CURE_SCALE_ARMS.values()),
            {} if smoke else _SMALL_MODEL,
            seeds=1,
            later=True,
        ),
        "cure-12l": Study(
            "whether the cure holds in the paper's 12 layers, once its label vectors are large enough",
            [{**CURE_SCALE_ARMS["larger label vectors"], "learning_rate": 2e-3}],
            {} if smoke else _PAPER_28 | {"steps": 40_000, "eval_every": 2000},
            seeds=1,
            later=True,
        ),
    }


def search(count: int) -> list[Settings]:
    """Peak rates and warm-ups over the paper's log-uniform ranges. A Halton sequence spreads even the first few."""
    return [
        {
            "learning_rate": float(f"{_between(_SEARCH_RATES, _halton(index, 2)):.2g}"),
            "warmup_steps": round(_between(_SEARCH_WARMUPS, _halton(index, 3))),
        }
        for index in range(1, count + 1)
    ]


def _halton(index: int, base: int) -> float:
    return (index % base + _halton(index // base, base)) / base if index else 0.0


def _between(ends: tuple[float, float], share: float) -> float:
    return ends[0] * (ends[1] / ends[0]) ** share
