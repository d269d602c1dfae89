import pytest
import torch

import mechicl
from mechicl.config import Config
from mechicl.seeds import stream
from mechicl.studies.shared.intervals import Bootstrap
from mechicl.task.episodes import Episodes
from mechicl.task.evaluations import score
from mechicl.task.layout import Layout
from mechicl.task.sampler import Sampler

LAYOUT = Layout.plan(Config(), 1623)


def test_the_paper_s_example_of_the_two_scorings():
    labels = torch.tensor([[0, 1] * 4 + [1]])
    episodes = Episodes(torch.zeros(1, 17, dtype=torch.long), labels, labels)
    logits = torch.tensor([[1.0, 2, 0, 0, 0, 0, 0, 5]])
    assert [bool(hit) for hit in vars(score(logits, episodes)).values()] == [True, False, True]
    assert score(logits, episodes, labels_per_class=8).full


@pytest.mark.parametrize(
    ("cause", "least", "most"), [("episode", 0.005, 0.04), ("character", 0.07, 0.3), ("labels", 0.1, 0.2)]
)
def test_an_interval_is_wide_when_few_characters_or_label_pairs_decide(cause, least, most):
    batch = Sampler(LAYOUT, torch.full((LAYOUT.classes,), 8), Config()).sample("icl", 10_000, stream(0), (1, 10))
    deciders = {
        "episode": torch.arange(10_000),
        "character": LAYOUT.character_of(batch.classes[:, -1]),
        "labels": batch.answers.sum(dim=1),
    }
    estimate = Bootstrap(batch, LAYOUT, "icl", seed=0).mean(deciders[cause] % 2)
    assert estimate.low < estimate.value < estimate.high
    assert least < (estimate.high - estimate.low) / 2 < most


def test_the_area_under_the_roc_curve_counts_pairs_and_halves_ties(model):
    batch = mechicl.sample_episodes(model, "icl", 5)
    resampled = Bootstrap(batch, model.sampler.layout, "icl", 0)
    area = resampled.auc(torch.tensor([1.0, 2, 2, 3, 0]), torch.tensor([False, False, True, True, True]))
    assert area.value == pytest.approx(3.5 / 6)
