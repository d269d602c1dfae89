"""One answer, one head and one layer of ``induction.build``'s circuit, where each must name what was planted."""

import json
import math
from statistics import median

import induction
import pytest
import torch
from induction import INDUCTION, PREVIOUS
from matplotlib.text import Text
from PIL import Image

import mechicl
import probes
from mechicl import MechiclError
from mechicl.studies.attention.study import survey_heads
from mechicl.studies.episode.result import Source
from mechicl.studies.shared.heads import head_scores, of_head, ranked_heads
from mechicl.studies.shared.reference import Reference

IDLE = "L1H1"
OUTSIDER = 4


@pytest.fixture
def planted():
    return induction.build()


@pytest.fixture
def episodes(planted):
    return mechicl.sample_episodes(planted, "icl", 16)


@pytest.fixture
@torch.no_grad()
def with_idler(planted):
    """Another head attends just as the induction head does, and writes next to nothing."""
    attention = planted.blocks[1].attn
    for weight in (attention.W_Q, attention.W_K, attention.b_Q):
        weight[1] = weight[5]
    return planted


@pytest.fixture(scope="module")
def two_labels_a_class(tiny):
    return tiny(labels_per_class=2).cfg.model_name


@pytest.fixture
def run_planted(planted, call, monkeypatch):
    monkeypatch.setattr("mechicl.runs.loading.load", lambda *_, **__: planted)
    monkeypatch.setattr("mechicl.task.images.sources.is_at_hand", lambda data: False)
    return call


@torch.no_grad()
def favour(model, label, by=100):
    model.b_U[label] += by


def text_of(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text))


def test_a_right_answer_is_the_induction_head_s(planted, episodes):
    why = mechicl.explain_episode(planted, episodes[6])
    logits = planted.query_logits(episodes[6:7].tokens)[0]
    assert why.answer == why.right == episodes.answers[6, 0] and why.rival == logits.topk(2).indices[1]
    assert sum(why.sources.values()) == pytest.approx(why.lead, abs=1e-3)
    assert why.heads[INDUCTION] == pytest.approx(why.lead, rel=0.1)
    assert why.sources[Source.ANSWER] == pytest.approx(why.lead, rel=0.1)
    assert why.attention[Source.ANSWER][INDUCTION] > 0.99
    outcome, source, layer, head, _ = why.summary()
    assert "which is right" in outcome and "runner-up" in outcome and "Within the context" not in outcome
    assert f"from heads reading label {why.answer} (+" in source
    assert "from the heads of layer 1 (+" in layer and f"from {INDUCTION} (+" in head
    assert why.to_dict() == mechicl.explain_episode(planted, episodes[6:7]).to_dict()


def test_a_planted_bias_is_blamed_for_an_answer_from_outside(planted, episodes):
    favour(planted, OUTSIDER)
    why = mechicl.explain_episode(planted, episodes[6])
    assert (why.answer, why.rival) == (OUTSIDER, episodes.answers[6, 0])
    assert why.sources[Source.BIASES] == pytest.approx(100, abs=0.5) and Source.ANSWER not in why.sources
    assert min(why.heads, key=why.heads.get) == INDUCTION
    outcome, source, *_ = why.summary()
    assert "not in the context" in outcome and "which is wrong" in outcome and "does prefer the right" in outcome
    assert f"the most for label {OUTSIDER} comes from biases" in source


def test_a_choice_that_is_wrong_within_the_context_is_called_so(planted, episodes):
    wrong = int(episodes.answers[6, 1])
    favour(planted, wrong)
    outcome = mechicl.explain_episode(planted, episodes[6]).summary()[0]
    assert "which is wrong" in outcome and "context" not in outcome
    favour(planted, OUTSIDER, by=200)
    assert f"errs too: label {wrong} leads" in mechicl.explain_episode(planted, episodes[6]).summary()[0]


def test_any_label_of_a_class_is_right_from_memory_alone(two_labels_a_class):
    model = mechicl.load(two_labels_a_class)
    for kind, right in (("iwl", True), ("bursty", False)):
        episode = mechicl.sample_episodes(model, kind, 1)[0]
        synonym = int(episode.labels[-1]) ^ 1
        favour(model, synonym, by=100 if right else 1000)
        why = mechicl.explain_episode(model, episode)
        assert why.answer == synonym and (why.right == synonym) == right


def test_an_episode_of_one_s_own_has_its_names_and_its_pictures(planted):
    pictures = torch.rand(2, 28, 28, generator=torch.Generator().manual_seed(0))
    context = [(pictures[0], "$x^"), (pictures[1], "dog")] * 4
    episode = mechicl.make_episode(planted, context, pictures[0])
    why = mechicl.explain_episode(planted, episode)
    assert why.answer == episode.top and why.right is None and "No label was given as right" in why.summary()[0]
    assert why.pictures.real and why.pictures.pixels.equal(episode.images[0])
    shown = text_of(why.plot())
    assert "“$x^”" in shown and "stand-ins" not in shown
    favour(planted, episode.ids["dog"])
    why = mechicl.explain_episode(planted, mechicl.make_episode(planted, context, pictures[0], "$x^"))
    assert "answers “dog”" in why.summary()[0] and "the right one, “$x^”" in why.summary()[0]


def test_stand_ins_never_pass_for_pictures(planted, episodes):
    why = mechicl.explain_episode(planted, episodes[0])
    label = mechicl.describe_label(planted, 0)
    assert why.to_dict()["stand_ins"] and label.pictures is None
    assert "stand-ins" in text_of(why.plot()) and "stand-ins" in text_of(label.plot())


def test_a_label_leads_to_its_rank_and_its_class_s_pictures(two_labels_a_class):
    model = mechicl.load(two_labels_a_class, data="glyphs")
    episode = mechicl.sample_episodes(model, "iwl", 1, class_ranks=(2, 2))[0]
    label = mechicl.describe_label(model, episode.labels[-1])
    assert label.owner == episode.classes[-1] and label.rank in (3, 4)
    assert label.pictures[label.images.index(episode.tokens[-1])].equal(model.pixels(episode.tokens)[0, -1])
    assert mechicl.describe_label(model, model.cfg.d_vocab - 1).rank is None
    assert mechicl.explain_episode(model, episode).pictures.pixels.equal(model.pixels(episode.tokens)[0])


def test_one_pair_is_patched_as_a_batch_of_one(planted):
    pairs = mechicl.sample_pairs(planted, "swap-labels", 4)
    each = probes.patch_activations(planted, *pairs.arguments, "z", keep_episodes=True).per_episode
    torch.testing.assert_close(probes.patch_activations(planted, *pairs[2].arguments, "z").values, each[2])
    assert [pair.answers.tolist() for pair in pairs] == pairs.answers.tolist() and len(pairs[1:]) == 3
    assert mechicl.explain_episode(planted, pairs[2].corrupt).answer == pairs.answers[2, 1]


def test_the_induction_head_matches_the_previous_class_and_copies_the_label(planted):
    head = mechicl.explain_head(planted, INDUCTION, 32)
    by_class = head.qk["previous_class"].values
    assert by_class.argmax(dim=1).tolist() == [0, 1, 2, 3]
    assert head.qk["label"].values.abs().max() < 0.02 * by_class.max()
    assert head.ov.values.argmax(dim=1).tolist() == [0, 1] and head.ranks["streams"] == [1, 1]
    assert head.roles == ["induction"] and head.strength.value == pytest.approx(1, abs=0.05)
    assert f"{INDUCTION} is an induction head" in head.summary()[0]
    scores = head_scores(planted, mechicl.sample_episodes(planted, "icl", 32, label_ranks=(1, 2)), "induction")
    assert head.scores["induction"].value == pytest.approx(of_head(scores, INDUCTION).values[2].item(), abs=1e-5)


def test_the_previous_token_head_is_told_apart(planted):
    head = mechicl.explain_head(planted, PREVIOUS, 256)
    assert head.roles == ["previous-token"] and "is no induction head" in head.summary()[0]
    assert head.attention.values.diagonal(-1)[::2].min() > 0.9 and head.ov.values.abs().max() < 0.01


@torch.no_grad()
def test_the_streams_show_a_copy_that_the_embeddings_hide(planted):
    """A head of layer 0 moves each label to other dimensions, and the induction head reads it from there."""
    moved = induction.code(26)
    first, second = (block.attn for block in planted.blocks)
    first.W_Q[0, :, :2] = 10 * induction.code(0, 2).T
    first.W_K[0, :, :2] = induction.code(0, 2).T
    first.W_V[0, :, :6] = induction.code(induction.LABEL).T
    first.W_O[0, :6] = moved / 8
    second.W_V[5, :, :6] = moved.T
    ranks = mechicl.explain_head(planted, INDUCTION, 32, label_ranks="untrained").ranks
    assert ranks["streams"] == [1] * 4 and median(ranks["embeddings"]) == 2.5


def test_attention_without_an_effect_makes_no_induction_head(with_idler, episodes):
    assert set(ranked_heads(head_scores(with_idler, episodes, "induction"))[:2]) == {INDUCTION, IDLE}
    assert mechicl.head_roles(with_idler, episodes)["induction"] == [INDUCTION]
    assert Reference(with_idler, 0).induction_strengths == {INDUCTION: pytest.approx(1, abs=0.05)}
    assert "attends as an induction head would, but is none" in mechicl.explain_head(with_idler, IDLE, 16).summary()[0]
    rows = survey_heads(with_idler, 16, 0, (1, 2), ablate=False).tables()["induction"].frame
    assert set(rows["head"]) == {INDUCTION}
    assert rows.set_index("measure")["value"]["strength"] == pytest.approx(1, abs=0.05)


def test_a_model_that_ignores_its_labels_has_no_induction_head(planted, episodes):
    with torch.no_grad():
        planted.W_U.zero_()
    assert math.isnan(of_head(mechicl.head_strengths(planted, episodes), INDUCTION).values)
    assert mechicl.head_roles(planted, episodes)["induction"] == []


def test_under_the_copy_clamp_its_head_is_the_one_with_an_effect(with_idler, episodes):
    with_idler.config = with_idler.config.override({"clamp": f"copy:{IDLE}"})
    assert mechicl.head_roles(with_idler, episodes)["induction"] == [IDLE]
    with pytest.raises(MechiclError, match="copy clamp"):
        mechicl.explain_episode(with_idler, episodes[0])


def test_mistakes_are_named(planted, episodes, unchecked):
    cut = mechicl.Episodes(episodes.tokens[0, 1:], episodes.classes[0], episodes.labels[0])
    for mistake, message in [
        (lambda: mechicl.explain_episode(planted, episodes), r"pick one, as in episodes\[0\]"),
        (lambda: mechicl.explain_episode(planted, episodes.tokens[0]), "given a Tensor"),
        (lambda: mechicl.explain_episode(planted, cut), "image-label pairs"),
        (lambda: mechicl.explain_head(planted, "L2H0"), "from L0H0 to L1H7"),
        (lambda: mechicl.explain_head(planted, INDUCTION, episodes), "how many to draw"),
        (lambda: mechicl.describe_label(planted, 6), "from 0 to 5"),
    ]:
        with pytest.raises(MechiclError, match=message):
            mistake()


def test_the_commands_explain_an_answer_and_a_head(planted, run_planted, tmp_path):
    status, _, err = run_planted("explain", "--episode", "wrong", "--episodes", 8)
    assert status == 2 and "gets all 8 episodes right" in err
    assert "from 0 to 7" in run_planted("explain", "--episode", 8, "--episodes", 8)[2]
    found = json.loads(run_planted("attention", "--head", INDUCTION, "--episodes", 16, "--json")[1])
    assert found["roles"] == ["induction"] and (tmp_path / found["figure"]).exists()

    favour(planted, 0)
    answers = mechicl.sample_episodes(planted, "icl", 8, label_ranks=(1, 2)).answers[:, 0].tolist()
    out = " ".join(run_planted("explain", "--episode", "wrong", "--episodes", 8)[1].split())
    assert f"episode {answers.index(1)} of 8" in out and "stand-ins" in out and "comes from biases" in out

    Image.radial_gradient("L").save(tmp_path / "a.png")
    Image.linear_gradient("L").save(tmp_path / "b.png")
    pairs = json.dumps([["a.png", "cat"], ["b.png", "dog"]] * 4)
    (tmp_path / "own.toml").write_text(f'query = "a.png"\ncontext = {pairs}')
    found = json.loads(run_planted("explain", "--episode", "own.toml", "--json")[1])
    assert (found["answer"], found["right"], found["stand_ins"]) == (0, None, False)


def test_a_chosen_layer_is_shown_among_the_others(run_planted):
    found = json.loads(run_planted("patch", "--layer", 0, "--episodes", 40, "--json")[1])
    assert found["result"]["axes"]["layer"] == [0] and found["result"]["episodes"] == 40
    chosen, other = found["tables"]["layers"]
    assert chosen["layer"] == "0 (chosen)"
    assert chosen["value"] == pytest.approx(sum(found["result"]["values"][0]), abs=1e-6)
    assert f"L{other['layer']}{other['largest_at']}" == INDUCTION and other["largest"] == pytest.approx(1, abs=0.05)
    assert "work is done in layer 1," in found["summary"][-1] and "use --layer 1" in found["summary"][-1]


@pytest.mark.parametrize("flags", ["resid_pre", "z --by-position --raw", "mlp_out --no-by-position"])
def test_and_so_at_any_site_without_claiming_work(run_planted, flags):
    status, out, _ = run_planted("patch", "--layer", 1, "--episodes", 4, "--site", *flags.split())
    assert status == 0 and "1 (chosen)" in out and "Saved the figure" in out and "Most of the work" not in out
