"""Episodes with other numbers of pairs, classes and examples than the paper's."""

import pytest
import torch

import mechicl
from mechicl import MechiclError
from mechicl.config import Config
from mechicl.seeds import stream
from mechicl.task.counterfactuals import counterfactual_of
from mechicl.task.layout import Layout
from mechicl.task.sampler import Sampler


def sampler_of(pairs):
    config = Config(classes=40, heldout_characters=10, pairs=pairs)
    return Sampler(Layout.plan(config, 50), torch.full((50,), 7), config)


def matches(batch):
    return batch.classes[:, :-1] == batch.classes[:, -1:]


@pytest.mark.parametrize(
    ("asked", "classes", "examples"),
    [({"classes": 4}, 4, 2), ({"examples": 2}, 4, 2), ({"classes": 3, "examples": 1}, 3, 1), ({"classes": 2}, 2, 4)],
)
def test_an_icl_episode_has_the_classes_and_examples_asked_for(model, asked, classes, examples):
    batch = mechicl.sample_episodes(model, "icl", 50, **asked)
    same_class, same_label = (ids[:, :, None] == ids[:, None] for ids in (batch.classes, batch.labels))
    assert (same_class[:, :, :-1].sum(dim=2) == examples).all() and same_class.equal(same_label)
    assert batch.labels.unique().tolist() == list(range(classes))
    assert model(batch.tokens).shape == (50, 2 * classes * examples + 1, 70)


@pytest.mark.parametrize(
    ("kind", "asked", "message"),
    [
        ("icl", {"classes": 3, "examples": 3}, "this model takes 8"),
        ("icl", {"classes": 7}, "ask for 6 at most"),
        ("icl", {"classes": 1}, "from 2"),
        ("icl", {"examples": 1.5}, "whole number"),
        ("icl", {"classes": 4, "label_ranks": (1, 3)}, "at least 4 ranks"),
        ("bursty", {"classes": 4}, "fixed form"),
    ],
)
def test_an_episode_that_cannot_be_made_is_refused(model, unchecked, kind, asked, message):
    with pytest.raises(MechiclError, match=message):
        mechicl.sample_episodes(model, kind, 5, **asked)


@pytest.mark.parametrize("kind", ["icl", "flipped", "label_only"])
def test_with_an_odd_number_of_pairs_the_majority_is_no_hint(kind):
    labels = sampler_of(5).sample(kind, 4000, stream(0)).labels
    assert ((labels[:, :-1] == labels[:, -1:]).sum(dim=1) == 3).float().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("pairs", [2, 3, 5, 12])
@pytest.mark.parametrize("name", ["swap-images", "swap-query"])
def test_a_swap_makes_the_other_label_right_and_repeats_no_image(pairs, name):
    clean = (sampler := sampler_of(pairs)).sample("icl", 200, stream(0))
    corrupt = counterfactual_of(sampler, clean, name, None, stream(1))
    images = corrupt.tokens[:, ::2]
    assert corrupt.tokens[:, 1::2].equal(clean.tokens[:, 1::2]) and corrupt.answers.equal(clean.answers.flip(1))
    assert matches(corrupt).equal(~matches(clean)) and sampler.classes_of(images).equal(corrupt.classes)
    assert (images.sort(dim=1).values.diff(dim=1) > 0).all()
