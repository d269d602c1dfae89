"""A fault in one step of the copy moves that step's factor, by the expected amount, and no other factor.

Everything else is held at its value in the healthy run, as the factors assume, so the expected values are exact.
"""

import pytest
import torch
from mechicl.studies.failure.linearized_pass import LinearizedPass
from torch.testing import assert_close

import mechicl
from mechicl.studies.failure.factors import factors
from mechicl.studies.failure.names import Factor

# These two read the logits, so most faults move them.
READ_OFF = Factor.REST, Factor.BEST_RIVAL


@pytest.fixture
def healthy(model):
    """Only the last layer's heads write at the query. Its labels are untrained, so no part of the mean logit."""
    with torch.no_grad():
        model.double().process_weights_()
        for layer in range(2):
            model.add_hook(f"blocks.{layer}.attn.hook_pattern", lambda x, hook: x * (torch.arange(17) < 16)[:, None])
        yield LinearizedPass(model, mechicl.sample_episodes(model, "icl", 1, label_ranks="untrained"))


def after(run, held=None, tune=lambda model: None):
    """The factors once ``tune`` has edited the weights, with the hooks in ``held`` changing what they hold."""
    kept = [name for name in run.cache if name.endswith(("pattern", "scale", "mlp_out", "attn_out", "resid_pre"))]
    hooks = [(name, lambda x, hook: (held or {}).get(hook.name, lambda x: x)(run.cache[hook.name])) for name in kept]
    shares = run.head_shares()
    before = factors(run, shares)
    tune(run.model)
    with run.model.hooks(hooks):
        return before, factors(LinearizedPass(run.model, run.episodes), shares)


def times(factor):
    return lambda x: factor * x


def scale_parameter(path, factor):
    return lambda model: model.get_parameter(path).mul_(factor)


def assert_moved(before, found, **ratios):
    for factor in set(Factor) - set(READ_OFF):
        assert before[factor].abs() > 1e-6
        assert_close(found[factor], ratios.get(factor.name, 1) * before[factor], msg=f"{factor.name} is off")


def test_attention(healthy):
    assert_moved(*after(healthy, {"blocks.2.attn.hook_pattern": times(0.5)}), ATTENTION=0.5)


def test_the_label_s_scale(healthy):
    assert_moved(*after(healthy, {"blocks.2.ln1.hook_scale": times(2)}), LABEL_SCALE=2)


def test_the_final_scale(healthy):
    """The query's MLPs are a term of the logit, which is divided by it too."""
    assert_moved(*after(healthy, {"ln_final.hook_scale": times(2)}), FINAL_SCALE=2, QUERY_MLPS=0.5)


def test_the_ov_gain(healthy):
    """What earlier layers wrote passes through the same OV circuit."""
    found = after(healthy, tune=scale_parameter("blocks.2.attn.W_O", 3))
    assert_moved(*found, OV_GAIN=3, EARLIER_HEADS=3, EARLIER_MLPS=3)


def test_the_output_norm(healthy):
    found = after(healthy, tune=lambda model: turn(model, healthy.right, 2))
    assert_moved(*found, OUTPUT_NORM=2, QUERY_MLPS=2)


def test_the_alignment(healthy):
    found = after(healthy, tune=lambda model: turn(model, healthy.right, -1))
    assert_moved(*found, ALIGNMENT=-1, EARLIER_HEADS=-1, EARLIER_MLPS=-1, QUERY_MLPS=-1)


def turn(model, label, factor):
    """About the mean of the trained labels, from which logits are measured."""
    mean = model.W_U[:, :64].mean(dim=1, keepdim=True)
    model.W_U[:, label] = mean + factor * (model.W_U[:, label] - mean)


def test_the_bias(healthy):
    def lift(model):
        model.b_U[healthy.right] += healthy.biases[healthy.right]

    assert_moved(*after(healthy, tune=lift), BIAS=2)


def test_the_query_s_mlps_and_the_earlier_ones(healthy):
    for factor, where in (("QUERY_MLPS", torch.arange(17) == 16), ("EARLIER_MLPS", healthy.places[0] > 0)):
        held = {f"blocks.{layer}.hook_mlp_out": times(1 + where[:, None]) for layer in range(3)}
        assert_moved(*after(healthy, held), **{factor: 2})


def own_part(run):
    """What each earlier layer's heads write for the right label's embedding, from the model's own attention."""
    stream = run.cache["hook_embed"] * run.places[..., None]
    written = {}
    for layer, block in enumerate(run.model.blocks[:2]):
        normed = (stream - stream.mean(dim=2, keepdim=True)) / run.at(layer, "ln1.hook_scale")
        pattern = run.at(layer, "attn.hook_pattern")
        circuit = block.attn.W_V @ block.attn.W_O
        written[f"blocks.{layer}.hook_attn_out"] = torch.einsum("nhqk,nkm,hmo->nqo", pattern, normed, circuit)
        stream = stream + written[f"blocks.{layer}.hook_attn_out"]
    return written


def test_the_embedding_s_norm(healthy):
    held = {name: lambda x, part=part: x + part for name, part in own_part(healthy).items()}
    found = after(healthy, held, lambda model: model.W_E[healthy.right.item()].mul_(2))
    assert_moved(*found, EMBEDDING_NORM=2)


def test_the_earlier_heads(healthy):
    held = {name: lambda x, part=part: 2 * x - part for name, part in own_part(healthy).items()}
    assert_moved(*after(healthy, held), EARLIER_HEADS=2)


def test_v_composition(healthy):
    """If the first layer's heads copy the label to its own position and no more, the copy vector grows and keeps its
    way."""
    model = healthy.model
    identity = torch.eye(64).double()
    model.blocks[0].attn.W_V.copy_(identity.view(64, 8, 8).transpose(0, 1))
    model.blocks[0].attn.W_O.copy_(identity.view(8, 8, 64))
    model.blocks[1].attn.W_O.zero_()
    model.add_hook(
        "blocks.0.attn.hook_pattern", lambda x, hook: (identity[:17, :17] * (torch.arange(17) < 16)).expand_as(x)
    )
    model.add_hook("blocks.0.ln1.hook_scale", lambda x, hook: torch.ones_like(x))
    run = LinearizedPass(model, healthy.episodes)
    held = {name: lambda x, part=part: x + 2 * part for name, part in own_part(run).items()}
    before, found = after(run, held, scale_parameter("blocks.0.attn.W_O", 3))
    assert before[Factor.V_COMPOSITION].item() == pytest.approx(2)
    assert_moved(before, found, V_COMPOSITION=2)


def test_the_best_rival_and_the_rest(healthy):
    """What reaches the query from elsewhere is in no other factor. The rival's weights reach the rival alone."""
    before = factors(healthy, healthy.head_shares())
    nudge = healthy.weights[healthy.right]
    other = next(label for label in range(64, 70) if label not in healthy.episodes.answers)
    lifted = after(healthy, tune=lambda model: model.b_U[other].add_(100))[1]
    assert_moved(before, lifted)
    assert_close(lifted[Factor.REST], before[Factor.REST])
    assert lifted[Factor.BEST_RIVAL] > 90
    found = after(healthy, {"blocks.2.hook_attn_out": lambda x: x + nudge})[1]
    assert_moved(before, found)
    assert_close(found[Factor.REST] - before[Factor.REST], nudge.square().sum(dim=1) / healthy.scale)
