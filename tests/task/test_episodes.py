import pytest
import torch
from torch.testing import assert_close

import mechicl
from mechicl import MechiclError
from mechicl.config import Config
from mechicl.seeds import stream
from mechicl.task.kinds import COUNTERFACTUALS, KINDS, OF_TRAINING_CLASSES
from mechicl.task.layout import Layout
from mechicl.task.sampler import Sampler

N = 20_000


def make(images=20, **settings):
    config = Config(**settings)
    layout = Layout.plan(config, 1623)
    return Sampler(layout, torch.full((layout.classes,), images), config)


def rng():
    return stream(0)


def supports(batch):
    return (batch.classes[:, :-1] == batch.classes[:, -1:]).sum(dim=1)


def distinct(rows):
    return (rows.sort(dim=1).values.diff(dim=1) != 0).sum(dim=1) + 1


def share(mask):
    return mask.float().mean().item()


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_the_images_of_the_classes_and_their_labels(kind):
    sampler = make()
    batch = sampler.sample(kind, 500, rng())
    assert batch.tokens[:, 1::2].equal(batch.labels[:, :8])
    assert ((batch.tokens[:, ::2] - 12_984) // 20).equal(batch.classes)
    assert ((batch.classes >= 12_800) == (kind == "icl")).all()


def test_bursty_episodes_have_the_shape_3_3_1_1_in_any_order():
    batch = make(alpha=0.0).sample("bursty", N, rng())
    counts = (batch.classes[:, :8, None] == batch.classes[:, None, :8]).sum(dim=2).sort(dim=1).values
    assert share((counts == torch.tensor([1, 1, 3, 3, 3, 3, 3, 3])).all(dim=1)) > 0.998
    assert supports(batch).min() == 3
    by_slot = (batch.classes[:, :8] == batch.classes[:, -1:]).float().mean(dim=0)
    assert_close(by_slot, torch.full((8,), 3 / 8), atol=0.015, rtol=0)


def test_the_two_bursty_classes_can_coincide_and_their_seven_images_still_differ():
    batch = make(classes=2, alpha=0.0).sample("bursty", N, rng())
    assert share(supports(batch) >= 6) == pytest.approx(0.5, abs=0.015)
    assert distinct(batch.tokens[:, ::2]).min() == 7


@pytest.mark.parametrize("p_bursty", [0.0, 0.5, 0.9, 1.0])
def test_the_share_of_bursty_episodes(p_bursty):
    assert share(supports(make(alpha=0.0).mixture(N, rng(), p_bursty)) >= 3) == pytest.approx(p_bursty, abs=0.012)


@pytest.mark.parametrize("alpha", [0.0, 0.5, 1.0, 3.0])
def test_classes_follow_the_zipf_law_with_class_0_the_rarest(alpha):
    ranks = 12_800 - make(alpha=alpha).sample("non_bursty", N, rng()).classes
    law = torch.arange(1.0, 12_801) ** -alpha
    for top in (1, 2, 10, 1000, 6400):
        assert share(ranks <= top) == pytest.approx((law[:top].sum() / law.sum()).item(), abs=0.005)


def test_one_of_a_class_s_labels_holds_throughout_an_episode():
    sampler = make(classes=3, alpha=0.0, labels_per_class=5)
    bursty, plain = (sampler.sample(kind, N, rng()) for kind in ("bursty", "non_bursty"))
    assert (bursty.labels // 5).equal(bursty.classes)
    assert distinct(plain.labels).equal(distinct(plain.classes))
    assert (bursty.labels[:, :8] == bursty.labels[:, -1:]).sum(dim=1).min() == 3
    assert (distinct(bursty.labels) > distinct(bursty.classes)).any(), "the two further draws pick their own"
    assert_close((bursty.labels[:, -1] % 5).bincount() / N, torch.full((5,), 0.2), atol=0.012, rtol=0)


def test_exact_repeats():
    images = make(alpha=0.0).mixture(N, rng(), 1.0, p_repeat=0.25).tokens[:, ::2]
    assert share((images[:, :8] == images[:, 8:]).sum(dim=1) == 3) == pytest.approx(0.25, abs=0.012)


def test_relabelled_episodes_can_be_answered_from_the_context_alone():
    batch = make().mixture(N, rng(), 1.0, p_relabel=0.25)
    changed = batch.labels[:, -1] != batch.classes[:, -1]
    assert share(changed) == pytest.approx(0.25, abs=0.012)
    supporting = (batch.labels[:, :8] == batch.labels[:, -1:]) & (batch.classes[:, :8] == batch.classes[:, -1:])
    assert supporting.sum(dim=1).min() == 3
    ranks = 12_800 - batch.labels[changed, -1]
    assert share(ranks <= 10) == pytest.approx(0.14, abs=0.02) and share(ranks > 6400) == pytest.approx(0.29, abs=0.02)


def test_icl_episodes():
    batch = make().sample("icl", N, rng())
    assert (supports(batch) == 4).all() and (distinct(batch.classes) == 2).all()
    assert (distinct(batch.tokens[:, ::2]) == 9).all()
    assert (batch.labels == batch.labels[:, -1:]).equal(batch.classes == batch.classes[:, -1:])
    assert batch.answers.sum(dim=1).eq(1).all()
    assert share(batch.labels[:, -1]) == pytest.approx(0.5, abs=0.012)
    assert len(batch.classes.unique()) == 184


def test_rank_bands_include_both_ends():
    sampler = make()
    assert sampler.sample("icl", 200, rng(), label_ranks=(1, 3)).labels.unique().tolist() == [12_797, 12_798, 12_799]
    assert sampler.sample("iwl", 200, rng(), class_ranks=(12_798, 12_800)).classes.unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("ranks", [(1, 1), (1, 2), (1, 10), (11, 12_800), None])
def test_iwl_episodes_never_show_the_query_s_class(ranks):
    batch = make().sample("iwl", 2000, rng(), class_ranks=ranks)
    assert supports(batch).max() == 0
    assert batch.labels.equal(batch.classes)


def test_classes_with_different_numbers_of_images():
    config = Config(classes=3, heldout_characters=2)
    counts = torch.tensor([7, 20, 9, 8, 12])
    batch = Sampler(Layout.plan(config, 5), counts, config).sample("icl_trained", 3000, rng())
    assert torch.arange(5).repeat_interleave(counts)[batch.tokens[:, ::2] - 5].equal(batch.classes)
    assert len(batch.tokens[:, ::2].unique()) == 36 and (distinct(batch.tokens[:, ::2]) == 9).all()


def test_the_seed_alone_decides(model):
    first = mechicl.sample_episodes(model, "icl", 9, seed=1).tokens
    torch.manual_seed(5)
    assert mechicl.sample_episodes(model, "icl", 9, seed=1).tokens.equal(first)
    assert not mechicl.sample_episodes(model, "icl", 9, seed=2).tokens.equal(first)


@pytest.mark.parametrize(
    ("kind", "n", "options", "message"),
    [
        ("ICL", 4, {}, "use one of bursty"),
        ("icl", 0, {}, "1 or more"),
        ("icl", 4, {"label_ranks": (0, 5)}, "from 1 to 64"),
        ("icl", 4, {"label_ranks": (9, 5)}, "in order"),
        ("icl", 4, {"label_ranks": (5, 5)}, "two different labels"),
        ("icl", 4, {"class_ranks": (1, 5)}, "leave class_ranks out"),
        ("iwl", 4, {"label_ranks": (1, 5)}, "label_ranks is for"),
    ],
)
def test_bad_requests_are_refused(model, unchecked, kind, n, options, message):
    with pytest.raises(MechiclError, match=message):
        mechicl.sample_episodes(model, kind, n, **options)


@pytest.mark.parametrize(("ranks", "rarest"), [(None, 54), ((1, 2), 62), ((1, 30), 34)])
def test_swap_class_changes_a_query_that_the_context_cannot_answer(model, ranks, rarest):
    pairs = mechicl.sample_pairs(model, "swap-class", 300, label_ranks=ranks)
    assert ((pairs.clean.tokens != pairs.corrupt.tokens) == (torch.arange(17) == 16)).all()
    assert (pairs.answers.min(), pairs.answers.max()) == (rarest, 63) and (distinct(pairs.answers) == 2).all()
    for side, answer in zip((pairs.clean, pairs.corrupt), pairs.answers.T, strict=True):
        assert supports(side).max() == 0 and ((side.tokens[:, -1] - 70) // 20).equal(answer)


@pytest.mark.parametrize("name", [name for name in COUNTERFACTUALS if name not in OF_TRAINING_CLASSES])
def test_a_counterfactual_changes_its_own_step_and_nothing_else(model, name):
    to_ranks = (1, 20) if name == "change-rank" else None
    pairs = mechicl.sample_pairs(model, name, 300, label_ranks=(30, 60), to_ranks=to_ranks)
    clean = pairs.clean
    corrupt = pairs.corrupt
    assert clean.tokens.equal(mechicl.sample_episodes(model, "icl", 300, label_ranks=(30, 60)).tokens)
    label = torch.arange(17) % 2 == 1
    query = torch.arange(17) == 16
    matching = (clean.classes == clean.classes[:, -1:]).repeat_interleave(2, dim=1)[:, :17]
    changed = {"swap-images": ~label & ~query, "swap-query": query, "remove-support": matching & ~label & ~query}
    assert ((clean.tokens != corrupt.tokens) == changed.get(name, label)).all()
    assert ((corrupt.tokens[:, ::2] - 70) // 20).equal(corrupt.classes)
    assert (distinct(corrupt.tokens[:, ::2]) == 9).all()
    if name == "remove-support":
        assert supports(corrupt).max() == 0 and (distinct(corrupt.classes) == 3).all()
    else:
        assert (corrupt.labels == corrupt.labels[:, -1:]).equal(corrupt.classes == corrupt.classes[:, -1:])
        assert corrupt.labels.min() >= 44 if name == "change-rank" else corrupt.answers.equal(pairs.answers.flip(1))
