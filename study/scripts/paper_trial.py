"""A controlled trial within one model: some labels get extra training episodes, and their neighbours in rank do not.

A checkpoint trains on, with all of its Transformer free. Half of each batch is the usual training. If copying
were one general skill, the extra episodes would help all labels alike. The bands change arms from seed to seed.
"""

import argparse
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import torch

from mechicl import Accuracy, HookedModel, load, train_model
from mechicl.runs.version import FORMAT
from mechicl.seeds import stream
from mechicl.studies.accuracy.study import accuracy
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.evaluations import Evaluation
from mechicl.task.layout import Ranks
from mechicl.task.sampler import Sampler
from study.scripts.results import write_result

SEEDS = 3
STEPS = 1000
EPISODES = 1024
_RATE = 1e-4
_WARMUP = 100
_EPSILON = 1e-5
"""With Adam's usual epsilon, fresh moments would push every label that is not asked for down at the full rate."""
_BURSTY = 14
_NON_BURSTY = 2
_EXTRA = 4
_RARE = [(12_501, 12_600), (12_601, 12_700), (12_701, 12_800)]
_COMMON = [(1, 5), (6, 10)]
_LITTLE_KNOWN = 5001, 12_000

Draw = Callable[[Sampler, Ranks, torch.Generator], Episodes]


def _own_classes(sampler: Sampler, ranks: Ranks, rng: torch.Generator) -> Episodes:
    """Two of the band's classes under their own labels, as in training. Memory answers these if it can."""
    swapped = sampler.sample("flipped", _EXTRA, rng, class_ranks=ranks)
    return swapped.relabelled(swapped.answers.flip(1))


def _other_classes(sampler: Sampler, ranks: Ranks, rng: torch.Generator) -> Episodes:
    """The band's labels on classes that are not theirs, so that only copying answers."""
    return sampler.sample("icl_trained", _EXTRA, rng, class_ranks=_LITTLE_KNOWN, label_ranks=ranks)


def _not_shown(sampler: Sampler, ranks: Ranks, rng: torch.Generator) -> Episodes:
    """One of the band's classes as the query, after a usual context."""
    usual = sampler.sample("non_bursty", _EXTRA, rng)
    asked = _own_classes(sampler, ranks, rng)
    parts = zip(vars(usual).values(), vars(asked).values(), strict=True)
    return Episodes(*(torch.cat([context[:, :-1], query[:, -1:]], dim=1) for context, query in parts))


def _usual(sampler: Sampler, ranks: Ranks, rng: torch.Generator) -> Episodes:
    """In place of a band's extra episodes, so that a batch without them is as large."""
    return sampler.sample("bursty", _EXTRA, rng)


RARE_ARMS: dict[str, Draw | None] = {"copied": _own_classes, "asked for, not shown": _not_shown, "left alone": None}
COMMON_ARMS: dict[str, Draw | None] = {"memory cannot answer": _other_classes, "memory can answer": _own_classes}


@dataclass(frozen=True)
class Change:
    """ICL on held-out classes under one arm's labels.

    ``usual`` is after as many steps with usual bursty episodes in place of the extra ones. ``unrivalled`` is ``after``
    with the labels of the other treated arms barred from the answer.
    """

    before: Accuracy
    after: Accuracy
    usual: Accuracy
    unrivalled: Accuracy


@dataclass(frozen=True)
class Trial:
    """``arms`` has a change for each seed. ``middle ranks`` get nothing, and show whether the training did harm.

    ``iwl`` is on the ten commonest classes, and has no rivals barred.
    """

    format: int
    steps: int
    episodes: int
    arms: dict[str, list[Change]]


def train(model: HookedModel, extras: list[tuple[Draw, Ranks]], steps: int, seed: int, data: str) -> None:
    """In place, on the images that the checkpoint ships with."""
    sampler = model.sampler
    rng = stream(seed, "trial")

    def episodes(step: int, sample: object) -> Episodes:
        bursty = sampler.sample("bursty", _BURSTY, rng)
        non_bursty = sampler.sample("non_bursty", _NON_BURSTY, rng)
        batch = Episodes.join([bursty, non_bursty, *(draw(sampler, ranks, rng) for draw, ranks in extras)])
        # The checkpoint ships with the first few images of most classes, and a run numbers them all.
        exemplars = batch.tokens[:, ::2] - sampler.starts[batch.classes]
        images = sampler.layout.labels + batch.classes * model.config.exemplars + exemplars
        return Episodes(interleave(images, batch.labels), batch.classes, batch.labels)

    with TemporaryDirectory() as folder:
        trained = train_model(
            folder,
            init_from=model.cfg.model_name,
            data=data,
            episodes=episodes,
            joint=False,
            steps=steps,
            learning_rate=_RATE,
            warmup_steps=_WARMUP,
            schedule="constant",
            adam_epsilon=_EPSILON,
            snapshots=0,
            device="cpu",
        )
    model.load_state_dict(trained.state_dict())


def run_seed(checkpoint: str, seed: int, data: str) -> dict[str, Change]:
    model = load(checkpoint)
    draws = RARE_ARMS | COMMON_ARMS
    bands = {
        arm: ranks[(place + seed) % len(ranks)]
        for arms, ranks in ((RARE_ARMS, _RARE), (COMMON_ARMS, _COMMON))
        for place, arm in enumerate(arms)
    } | {"middle ranks": model.sampler.layout.middle_ranks()}

    extras = [(draw, bands[arm]) for arm, draw in draws.items() if draw]
    untouched = deepcopy(model)
    usual = deepcopy(model)
    train(model, extras, STEPS, seed, data)
    train(usual, [(_usual, ranks) for _, ranks in extras], STEPS, seed, data)

    def change(test: Evaluation) -> Change:
        barred = deepcopy(model)
        for ranks in (ranks for _, ranks in extras if test.kind == "icl" and ranks != test.ranks):
            barred.b_U.data[list(model.sampler.layout.labels_at(ranks))] = -1e4
        return Change(*(accuracy(each, test, EPISODES, seed=1) for each in (untouched, model, usual, barred)))

    tests = {arm: Evaluation("icl", ranks) for arm, ranks in bands.items()} | {"iwl": Evaluation("iwl", (1, 10))}
    return {arm: change(test) for arm, test in tests.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="omniglot", help="a copy of Omniglot (default: the download)")
    parser.add_argument("--checkpoint", default="omniglot-paper-12l")
    parser.add_argument("--name", default="trial-paper-12l", help="of the result's file")
    args = parser.parse_args()
    seeds = [run_seed(args.checkpoint, seed, args.data) for seed in range(SEEDS)]
    trial = Trial(FORMAT, STEPS, EPISODES, {arm: [each[arm] for each in seeds] for arm in seeds[0]})
    write_result(args.name, trial)


if __name__ == "__main__":
    main()
