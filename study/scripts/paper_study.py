"""What the findings say of a 12-layer model that no command measures: its pairs of labels, and how it uses memory."""

import argparse
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl import Accuracy, Estimate, HookedModel, load, sample_episodes
from mechicl.runs.version import FORMAT
from mechicl.studies.accuracy.study import accuracy
from mechicl.studies.shared.bands import Band
from mechicl.studies.shared.intervals import Bootstrap
from mechicl.studies.shared.scoring import in_batches
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import Evaluation
from mechicl.task.layout import Ranks, band_name
from study.scripts.results import write_result

EPISODES = 1024
SEED = 1
_PAIRS = 5
_EPISODES_A_PAIR = 512


@dataclass(frozen=True)
class Choice:
    """Between the context's two labels, under held-out images.

    The logit difference has a part that turns over when the labels change places, the ``context``'s pull, and a part
    that stays with the labels, a ``preference`` whose mean size is given. ``without_preference`` is two-choice accuracy
    by the first part alone. The rest is how often the preference has the sign of the same two labels' logit difference
    with another episode's images in the context, with another episode's query, and in a context that shows neither.
    """

    two_choice: Estimate
    without_preference: Estimate
    context: Estimate
    preference: Estimate
    other_context: Estimate
    other_query: Estimate
    not_shown: Estimate


@dataclass(frozen=True)
class Study:
    """``recall`` is full-output accuracy on training classes, by their ranks and the kind of episode."""

    format: int
    episodes: int
    seed: int
    pairs: dict[str, Accuracy]
    choices: dict[str, Choice]
    recall: dict[str, dict[str, Estimate]]


def _difference(model: HookedModel, episodes: Episodes, answers: Int[Tensor, "n 2"]) -> Float[Tensor, " n"]:
    logits = in_batches(model.query_logits, episodes.tokens).gather(1, answers)
    return logits[:, 0] - logits[:, 1]


def _borrowing(episodes: Episodes, positions: slice) -> Episodes:
    """With the tokens of the episode before at these positions."""
    tokens = episodes.tokens.clone()
    tokens[:, positions] = episodes.tokens[:, positions].roll(1, dims=0)
    return replace(episodes, tokens=tokens)


def choice(model: HookedModel, ranks: Ranks, n: int, seed: int) -> Choice:
    layout = model.sampler.layout
    batch = Band.at(layout, ranks).episodes(model, n, seed)
    answers = batch.answers
    others = Band.at(layout, (6001, 9000))
    shown, swapped = (_difference(model, each, answers) for each in (batch, batch.relabelled(answers.flip(1))))
    context = (shown - swapped) / 2
    preference = (shown + swapped) / 2
    changed = _borrowing(batch, slice(0, -1, 2)), _borrowing(batch, slice(-1, None)), others.episodes(model, n, seed)
    alike = (preference * _difference(model, each, answers) > 0 for each in changed)
    values = shown > 0, context > 0, context, preference.abs(), *alike
    return Choice(*map(Bootstrap(batch, layout, "icl", seed).mean, values))


def recall(model: HookedModel, kind: str, ranks: Ranks, n: int, seed: int) -> Estimate:
    batch = sample_episodes(model, kind, n, seed=seed, class_ranks=ranks)
    layout = model.sampler.layout
    right = Evaluation(kind).score(lambda part: model.query_logits(part.tokens), batch, layout).full
    return Bootstrap(batch, layout, "iwl", seed).mean(right)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="omniglot-paper-12l")
    parser.add_argument("--name", default="study-paper-12l", help="of the result's file")
    args = parser.parse_args()
    model = load(args.checkpoint)
    layout = model.sampler.layout
    bands = {band_name(ranks): ranks for ranks in layout.label_bands()}
    last = layout.trained_labels
    firsts = [*range(1, 2 * _PAIRS, 2), *range(last - 2 * _PAIRS + 1, last, 2)]
    pairs = {band_name((first, first + 1)): Evaluation("icl", (first, first + 1)) for first in firsts}
    study = Study(
        format=FORMAT,
        episodes=EPISODES,
        seed=SEED,
        pairs={name: accuracy(model, pair, _EPISODES_A_PAIR, SEED) for name, pair in pairs.items()},
        choices={name: choice(model, ranks, EPISODES, SEED) for name, ranks in bands.items()},
        recall={
            name: {kind: recall(model, kind, ranks, EPISODES, SEED) for kind in ("iwl", "label_only", "flipped")}
            for name, ranks in bands.items()
        },
    )
    write_result(args.name, study)


if __name__ == "__main__":
    main()
