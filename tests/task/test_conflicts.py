import pytest
import torch

import mechicl
from mechicl.task.layout import Layout


def test_a_conflict_swaps_the_labels_of_two_training_classes(model):
    pairs = mechicl.sample_pairs(model, "conflict", 300, class_ranks=(1, 10))
    clean = pairs.clean
    corrupt = pairs.corrupt
    assert clean.labels.equal(clean.classes) and set(clean.classes.flatten().tolist()) == set(range(54, 64))
    assert ((clean.tokens != corrupt.tokens) == (torch.arange(17) % 2 == 1)).all()
    assert (clean.classes[:, :-1] == clean.classes[:, -1:]).sum(dim=1).unique().tolist() == [4]
    assert pairs.answers.equal(torch.stack([clean.classes[:, -1], corrupt.labels[:, -1]], dim=1))
    assert mechicl.sample_pairs(model, "conflict", 300).corrupt.tokens.equal(corrupt.tokens)


def test_the_three_outcomes_follow_the_model_s_answers(model):
    pairs = mechicl.sample_pairs(model, "conflict", 8)
    answers = torch.cat([pairs.answers[:4, 0], pairs.answers[4:7, 1], torch.tensor([0])])
    model.query_logits = lambda tokens: torch.nn.functional.one_hot(answers, model.cfg.d_vocab).float()
    found = mechicl.score_conflicts(model, pairs)
    assert (found.memory.value, found.context.value, found.neither.value) == (4 / 8, 3 / 8, 1 / 8)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("conflict", {"class_ranks": (1, 1)}, "two different classes"),
        ("conflict", {"label_ranks": "untrained"}, "recall"),
        ("conflict", {"class_ranks": (1, 5), "label_ranks": (1, 5)}, "not both"),
        ("swap-labels", {"class_ranks": (1, 5)}, "no ranks"),
        ("swap-labels", {}, "not conflicts"),
        ("swap-class", {}, "not conflicts"),
    ],
)
def test_what_is_no_conflict_is_refused(model, name, options, message):
    with pytest.raises(mechicl.MechiclError, match=message):
        mechicl.score_conflicts(model, mechicl.sample_pairs(model, name, 4, **options))


@pytest.mark.parametrize(("trained", "transforms"), [(40, 1), (40, 8), (43, 8)])
def test_a_ranking_seed_shuffles_the_training_characters_and_no_others(trained, transforms):
    usual, *others = layouts = [Layout(trained, 3, transforms, 1, seed) for seed in (0, 1, 2)]
    classes = torch.arange(usual.classes)
    assert len({tuple(each.character_of(classes).tolist()) for each in layouts}) == 3
    for other in others:
        shown = other.character_of(classes)
        assert shown[trained:].equal(usual.character_of(classes)[trained:])
        assert shown[:trained].unique().equal(usual.character_of(classes)[:trained].unique())
        assert len(torch.stack([shown, other.transform_of(classes)], dim=1).unique(dim=0)) == usual.classes


def test_a_run_keeps_its_ranking_and_a_borrowed_encoder_follows_it(tiny):
    def trained(**settings):
        return mechicl.load(tiny(**settings).cfg.model_name, data="glyphs")

    usual = trained()
    shuffled = trained(ranking_seed=1)
    borrowed = trained(ranking_seed=1, encoder=usual.cfg.model_name)
    firsts = usual.sampler.starts
    assert not shuffled.pixels(firsts[:12]).equal(usual.pixels(firsts[:12]))
    assert shuffled.pixels(firsts[12:]).equal(usual.pixels(firsts[12:]))
    for model in (shuffled, borrowed):
        pixels = model.pixels(firsts)
        assert pixels.equal(shuffled.pixels(firsts))
        torch.testing.assert_close(model.token_vectors(firsts), model.embed.encode(pixels[:, 0]), atol=2e-2, rtol=0)
