import json

import pytest
import torch

import mechicl
import probes
from mechicl.studies.conflict import rivals
from mechicl.studies.conflict.presence import measure_presence
from mechicl.studies.shared.heads import of_head
from mechicl.studies.shared.reference import Reference


@pytest.fixture(scope="module")
def paper():
    return mechicl.load("omniglot-paper-28")


@pytest.fixture(scope="module")
def study(paper):
    return mechicl.study_conflict(paper, episodes=16, seed=5)


@pytest.mark.slow
def test_the_findings_hold_on_fresh_episodes(paper):
    study = mechicl.study_conflict(paper, episodes=128, seed=5)
    commonest = study.presence[0]
    middle = study.presence[-1]
    assert commonest.outcomes.memory.value > 0.95 and middle.outcomes.memory.value < 0.2
    assert commonest.both.value > 0.85 > 0.65 > commonest.both_control.value
    assert (commonest.leads_from, middle.leads_from) == ("embedding", "L1 attention")
    assert study.rivals[0].memory.value > 0.4 > 0.25 > study.rivals[0].memory_control.value
    for found in (study.match.held_out, study.match.own):
        assert found.restored("embedding_norm") > 0.5
        assert found.controls["embedding_norm"].value < found.common.value + 0.08


def test_the_pulls_add_up_to_the_logit_lens_and_the_match_is_the_induction_score(paper, study):
    pairs = mechicl.sample_pairs(paper, "conflict", 16, seed=6)
    found = study.presence[0]
    for side, sign in ((pairs.clean, 1), (pairs.corrupt, -1)):
        ours = [
            memory.value + sign * context.value for memory, context in zip(found.memory, found.context, strict=True)
        ]
        assert ours[::2] == pytest.approx(
            probes.logit_lens(paper, side.tokens, pairs.answers).values.tolist(), abs=1e-3
        )
    scores = mechicl.head_scores(paper, pairs.corrupt, "induction").select(measure="score")
    mean = torch.stack([of_head(scores, head).values for head in study.match.heads]).mean()
    assert study.match.own.common.value == pytest.approx(mean.item(), abs=1e-4)


@torch.no_grad()
def test_a_model_that_cannot_see_its_context_has_no_pull_from_it(paper):
    with paper.hooks([(f"blocks.{layer}.attn.hook_z", lambda z, hook: 0 * z) for layer in (0, 1)]):
        found = measure_presence(paper, (1, 10), 32, 0)
    assert {each.value for each in found.context} == {0} and found.both.value == 0 and found.memory[-1].low > 0


@pytest.mark.parametrize("cause", ["memory", "neighbour"])
@torch.no_grad()
def test_a_planted_rival_is_put_down_to_its_own_cause(paper, monkeypatch, cause):
    reference = Reference(paper, 0)

    def planted(tokens):
        neighbours = rivals._neighbours(paper, tokens[:, 1])[:, 0]
        winners = tokens[:, -1] % 500 if cause == "memory" else neighbours
        return torch.nn.functional.one_hot(winners, paper.cfg.d_vocab).float()

    monkeypatch.setattr(paper, "query_logits", planted)
    found = rivals.measure_rivals(reference, reference.band, 128)
    if cause == "memory":
        assert (found.first_guess.value, found.memory.value, found.other_labels.value) == (1, 1, 1)
        assert max(found.neighbour.value, found.memory_control.value, found.other_images.value) < 0.1
    else:
        # The first label of the context is the right one in half of the episodes.
        assert found.neighbour.value > 0.35 and found.other_images.value > 0.35
        assert max(found.memory.value, found.neighbour_control.value, found.other_labels.value) < 0.1


@pytest.mark.parametrize("settings", [{"mlp_width": 0, "labels_per_class": 2}, {"classes": 3, "layers": 1}])
def test_the_command_takes_any_checkpoint_and_leaves_its_gradients_alone(tiny, call, settings):
    model = tiny(**settings)
    assert "Whose answer" in mechicl.study_conflict(model, episodes=4).tables()["outcomes"].caption
    assert all(weight.grad is None for weight in model.parameters()) and not model.list_hooks()
    flags = "--checkpoint", model.cfg.model_name, "--episodes", 20
    found = json.loads(call("conflict", *flags, "--json")[1])
    assert sum(each["value"] for each in found["presence"][0]["outcomes"].values()) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["patch", "circuit"])
def test_the_commands_of_pairs_take_a_conflict(call, command):
    flags = "--checkpoint", "omniglot-zipf-2l", "--counterfactual", "conflict", "--label-ranks", 800, 1200
    code, out, _ = call(command, *flags, "--episodes", 8, *(["--max-edges", 10] if command == "circuit" else []))
    out = " ".join(out.split())
    assert code == 0 and "training classes" in out and ("memory's in" in out) == (command == "patch")
