"""Every probe must name the components that ``induction.build`` put there."""

import induction
import pytest
import torch
from induction import INDUCTION, PREVIOUS

import mechicl
import probes
from mechicl.studies.circuit.study import study_circuit
from mechicl.studies.shared.heads import head_roles, head_scores, of_head


@pytest.fixture(scope="module")
def model():
    return induction.build()


def pairs(model, counterfactual):
    return mechicl.sample_pairs(model, counterfactual, 32)


def above(result, threshold):
    frame = result.to_frame()
    return set(frame[frame["value"] > threshold][list(result.axes)].itertuples(index=False, name=None))


def test_attention(model):
    batch = pairs(model, "swap-labels").clean
    assert head_roles(model, batch) == {"previous-token": [PREVIOUS], "same-class": [], "induction": [INDUCTION]}
    assert of_head(head_scores(model, batch, "induction"), INDUCTION).values.tolist() == pytest.approx(
        [1, 0.5, 1], abs=0.01
    )


def test_a_head_that_spreads_over_all_labels_is_no_induction_head(model):
    evenly = (torch.arange(17) % 2 / 8).expand(32, 8, 17, 17)
    with model.hooks([("blocks.1.attn.hook_pattern", lambda pattern, hook: evenly)]):
        scores = head_scores(model, pairs(model, "swap-labels").clean, "induction")
    assert of_head(scores, INDUCTION).values.tolist() == pytest.approx([0.5, 0.5, 0], abs=1e-6)


def test_weights(model):
    assert of_head(probes.copying_scores(model), INDUCTION).values > 0.99
    assert above(probes.composition_scores(model, "k"), 0.3) == {(PREVIOUS, INDUCTION)}
    assert (
        above(probes.composition_scores(model, "q"), 0.3) == above(probes.composition_scores(model, "v"), 0.3) == set()
    )


@pytest.mark.parametrize(
    ("counterfactual", "site", "expected"),
    [
        ("swap-labels", "z", {(1, 5)}),
        ("swap-labels", "v", {(1, 5)}),
        ("swap-labels", "k", set()),
        ("swap-images", "z", {(0, 2), (1, 5)}),
        ("swap-images", "k", {(1, 5)}),
        ("swap-images", "pattern", {(1, 5)}),
        ("swap-query", "q", {(1, 5)}),
        ("swap-query", "resid_pre", {(0, 16), (1, 16)}),
        ("remove-support", "v", {(0, 2)}),
        ("swap-labels", "neuron", set()),
    ],
)
@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_patching(model, counterfactual, site, expected, direction):
    arguments = pairs(model, counterfactual).arguments
    result = probes.patch_activations(model, *arguments, site, direction=direction, normalize=True)
    assert above(result, 0.9) == above(result, 0.1) == expected


def test_paths(model):
    arguments = pairs(model, "swap-images").arguments
    found = {into: above(probes.patch_paths(model, *arguments, INDUCTION, into, normalize=True), 0.1) for into in "qkv"}
    assert found == {"q": set(), "k": {(0, "H2")}, "v": set()}
    assert above(probes.patch_paths(model, *arguments, normalize=True), 0.1) == {(1, "H5")}


@pytest.mark.parametrize("mode", ["zero", "mean", "resample"])
def test_ablation(model, mode):
    batch = mechicl.sample_episodes(model, "icl", 200)
    others = [name for name in [*model.all_head_labels(), "L0MLP", "L1MLP"] if name not in (PREVIOUS, INDUCTION)]

    def accuracy(components):
        return probes.ablate(model, batch.tokens, batch.answers, components, mode=mode, metric="two_choice").values

    assert accuracy(others) == 1 and accuracy(PREVIOUS) < 0.75 and accuracy(INDUCTION) < 0.65
    curve = probes.ablation_curve(model, batch.tokens, batch.answers, [INDUCTION], mode=mode, metric="two_choice")
    assert curve.select(group="ranked").values.tolist() == [1, accuracy(INDUCTION)]
    assert curve.select(group="random", size=1).values > 0.8


def test_logit_attribution_and_the_lens(model):
    tokens, _, answers = pairs(model, "swap-labels").arguments
    assert above(probes.attribute_logits(model, tokens, answers), 0.05) == {(INDUCTION,)}
    assert above(probes.attribute_logits(model, tokens, answers, "position"), 0.05) == {
        (INDUCTION, p) for p in range(1, 17, 2)
    }
    assert above(probes.logit_lens(model, tokens, answers), 0.05) == {(2,)}


def test_integrated_gradients(model):
    swapped = pairs(model, "swap-labels")
    clean, corrupt, answers = swapped.arguments
    result = probes.attribute_tokens(model, clean[:1], answers[:1], corrupt[:1])
    supports = (swapped.clean.classes[0, :8] == swapped.clean.classes[0, 8]).nonzero().flatten().tolist()
    assert set(result.values.topk(4).indices.tolist()) == {2 * slot + 1 for slot in supports}
    assert result.values[::2].eq(0).all()


@pytest.mark.parametrize(
    ("counterfactual", "expected"),
    [
        ("swap-labels", {("embed", "L1H5.v", "label")}),
        ("swap-query", {("embed", "L1H5.q", "query")}),
        ("swap-images", {("embed", "L0H2.v", "image"), (PREVIOUS, "L1H5.k", "label")}),
    ],
)
def test_circuit_discovery(model, counterfactual, expected):
    study = study_circuit(model, counterfactual, 8, 0, (1, 2))
    assert study.edges.keys() == expected | {(INDUCTION, "logits", "query")}
    assert study.faithfulness.values.tolist() == pytest.approx([1, 0, 0], abs=0.05)
    assert study.role(INDUCTION) == "induction"
