"""The splits of the copy, of its rival and of the gradient, each against a plainer derivation."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from mechicl.studies.failure.linearized_pass import LinearizedPass, head_shares
from mechicl.studies.failure.rival_attribution import attribute_rival
from torch.testing import assert_close

import mechicl
import probes
from mechicl.seeds import stream
from mechicl.studies.failure.factors import copy, factors, margin, shortfall
from mechicl.studies.failure.names import Factor
from mechicl.studies.history.gradients import gradients_by_role, roles
from mechicl.studies.history.roles import Role
from mechicl.studies.shared.reference import Reference
from mechicl.studies.shared.unembedding import folded_unembedding

COPY_FACTORS = tuple(Factor)[: tuple(Factor).index(Factor.QUERY_MLPS)]


@pytest.fixture
def run(model):
    with torch.no_grad():
        yield LinearizedPass(model.double(), mechicl.sample_episodes(model, "icl", 4, label_ranks=(1, 60)))


def held(run, edits):
    """Runs the model with the pass's attention, scales and MLP outputs held, so that it is linear."""
    fixed = [name for name in run.cache if name.endswith(("pattern", "scale", "mlp_out"))]
    return probes.last_logits(
        run.model, run.tokens, [*((name, lambda _, n=name: run.cache[n]) for name in fixed), *edits]
    )


def test_the_copy_is_what_the_heads_carry_from_the_right_label(run):
    found = factors(run, run.head_shares())
    expected = 0
    for layer, block in enumerate(run.model.blocks):
        stream = run.at(layer, "hook_resid_pre") - run.model.W_pos
        normed = (stream - stream.mean(dim=2, keepdim=True)) / run.at(layer, "ln1.hook_scale") * block.ln1.w
        weights = run.at(layer, "attn.hook_pattern")[:, :, -1] * run.places[:, None]
        written = torch.einsum("nhp,npm,hmo->no", weights, normed, block.attn.W_V @ block.attn.W_O)
        expected += (written * folded_unembedding(run.model)[0][run.right]).sum(dim=1) / run.scale
    assert_close(copy(found), expected)
    best = run.logits.scatter(1, run.episodes.answers, -torch.inf).amax(dim=1)
    assert_close(margin(found), run.logits.gather(1, run.right[:, None])[:, 0] - best)


def test_v_composition_is_what_the_embedding_adds_to_its_position_by_way_of_heads(run):
    own = run.cache["hook_embed"] * run.places[..., None]
    streams = []
    for edits in ([], [("hook_embed", lambda x: x - own)]):
        held(run, [*edits, ("blocks.2.hook_resid_pre", streams.append)])
    for layer in range(2):
        own = own + run.heads_output(layer, own)
    assert_close(own, streams[0] - streams[1])


def test_the_shortfall_is_the_shapley_value_by_its_definition():
    ours, theirs = (
        dict(
            zip(
                Factor,
                0.5 + torch.rand(len(Factor), 3, generator=torch.Generator().manual_seed(seed)).double(),
                strict=True,
            )
        )
        for seed in (0, 1)
    )
    found = shortfall(ours, theirs)
    assert_close(sum(found.values()), margin(theirs) - margin(ours))
    for name in ("alignment", "label's LN scale"):
        others = [each for each in COPY_FACTORS if each != name]
        expected = 0
        for size in range(len(COPY_FACTORS)):
            for chosen in itertools.combinations(others, size):
                mixed = ours | {each: theirs[each] for each in chosen}
                gain = margin(mixed | {name: theirs[name]}) - margin(mixed)
                expected += gain / math.comb(len(others), size) / len(COPY_FACTORS)
        assert_close(found[name], expected)


def test_the_rival_s_parts_add_up_and_agree_with_the_probes(run):
    attribution = attribute_rival(run)
    assert_close(sum(attribution.sources.values()), run.logit(run.rival))
    assert_close(sum(attribution.mlps.values()), attribution.sources["MLPs"])
    # The probes measure a logit from the mean of all labels, and the explanation from that of the trained ones.
    run.model.W_U[:, 64:] = run.model.W_U[:, :64].mean(dim=1, keepdim=True)
    names, parts, _ = probes.logit_parts(run.model, run.tokens, run.rival[:, None], "neuron")
    assert_close(attribution.neurons.sum(dim=1), parts[[name[2:3] == "N" for name in names]].T)
    # The stream's parts account for all of a neuron's input but its bias.
    mlp = run.model.blocks[0].mlp
    norm = run.model.blocks[0].ln2
    share = (norm.b @ mlp.W_in + mlp.b_in) / run.at(0, "mlp.hook_pre")[:, -1]
    assert_close(attribution.neurons[:, -1, :256], attribution.neurons.sum(dim=1)[:, :256] * share)


def test_the_roles_of_a_label():
    labels = torch.tensor([[0, 1, 0], [0, 1, 2]])
    found = roles(mechicl.Episodes(torch.zeros(2, 5, dtype=torch.long), labels, labels), 3).tolist()
    assert [[list(Role)[role] for role in row] for row in found] == [
        ["copied", "distractor", "absent"],
        ["distractor", "distractor", "recalled"],
    ]


def test_the_gradients_of_all_roles_add_up_to_a_small_step_of_descent(model):
    with torch.no_grad():
        reference = Reference(model.double(), seed=0)
        band = reference.bands[0]
        rng = stream(1, "pushes")
        [found] = gradients_by_role(reference, [band], 8, batches=2)
        rows = list(band.labels)
        episodes = band.episodes(reference.model, 8, 1)
        before = copy(factors(LinearizedPass(model, episodes), head_shares(reference))).mean()
    losses = [
        F.cross_entropy(model.query_logits(b.tokens), b.labels[:, -1])
        for b in model.sampler.mixture(64, rng, 0.9).split(32)
    ]
    inward, outward = map(
        torch.stack, zip(*(torch.autograd.grad(loss, (model.W_E, model.W_U)) for loss in losses), strict=True)
    )
    with torch.no_grad():
        for table, gradients in ((model.W_E, inward[:, rows]), (model.W_U.T, outward.mT[:, rows])):
            table[rows] -= 1e-7 * gradients.mean(dim=0) / gradients.square().mean().sqrt()
        after = copy(factors(LinearizedPass(model, episodes), head_shares(reference))).mean()
    assert sum(move.value for move in found.moves["copy"].values()) == pytest.approx(
        (after - before).item() / 1e-7, rel=1e-3
    )
