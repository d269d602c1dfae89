"""The named clamps against their definitions, and the fast Transformer against the hooked one at other shapes."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mechicl
import probes
from mechicl import MechiclError
from mechicl.model.clamps import Clamping
from mechicl.model.cost import parameters
from mechicl.seeds import stream
from mechicl.training.fast.transformer import FastTransformer


def clamped(model, clamp):
    model.config = model.config.override({"clamp": clamp})
    return model


def mixed_episodes(model):
    """In half of them, the context lacks the query's class."""
    return mechicl.Episodes.join([mechicl.sample_episodes(model, kind, 3) for kind in ("bursty", "iwl")])


@torch.no_grad()
def test_previous_token_and_match_hold_one_head_each_at_its_ideal(model):
    batch = mixed_episodes(model)
    free = model.run_with_cache(batch.tokens)[1]
    first = clamped(model, "previous-token:L0H2").run_with_cache(batch.tokens)[1]["pattern", 0]
    assert first[:, 2, 1:, :-1].equal(torch.eye(16).expand(6, -1, -1)) and first[:, 3:].equal(free["pattern", 0][:, 3:])
    last = clamped(model, "match").run_with_cache(batch.tokens)[1]["pattern", 2]
    own = batch.classes[:3, :-1] == batch.classes[:3, -1:]
    assert_close(last[:3, 0, -1, 1::2], own / own.sum(dim=1, keepdim=True))
    assert last[3:, 0, -1].equal(free["pattern", 2][3:, 0, -1]) and last[:, 1:].equal(free["pattern", 2][:, 1:])


@torch.no_grad()
def test_under_copy_a_label_s_probability_is_its_share_of_the_attention(model):
    batch = mixed_episodes(clamped(model, "copy:L1H4"))
    logits, cache = model.run_with_cache(batch.tokens)
    attention = cache["pattern", 1][:, 4, -1, 1::2]
    expected = torch.zeros(6, 70)
    for episode in range(6):
        for label, weight in zip(batch.labels[episode], attention[episode], strict=False):
            expected[episode, label] += weight / attention[episode].sum()
    assert_close(logits[:, -1].softmax(dim=1), expected)
    assert logits.isfinite().all() and model.query_logits(batch.tokens).equal(logits[:, -1])


@pytest.mark.parametrize("clamp", ["previous-token", "match", "match:L1H1,copy", "previous-token,match,copy"])
def test_a_clamped_model_is_causal_and_resumes_from_a_stream(model, clamp):
    tokens = mixed_episodes(clamped(model, clamp)).tokens
    logits = model(tokens)
    assert_close(model(tokens[:, :9]), logits[:, :9], atol=1e-4, rtol=0)
    assert model(model(tokens, stop_at_layer=1), start_at_layer=1, tokens=tokens).equal(logits)


@pytest.mark.parametrize(
    "settings",
    [
        {"clamp": "previous-token:L0H1,match"},
        {"clamp": "previous-token,copy", "mlp_width": 0, "pairs": 2},
        {"clamp": "match:L0H0,copy:L1H2", "layers": 3},
        {"heads": 1, "d_model": 7, "mlp_width": 0, "pairs": 12},
    ],
    ids=str,
)
def test_the_fast_transformer_is_the_hooked_one_and_so_are_its_gradients(tiny, settings):
    model = tiny(**settings).double()
    batch = mixed_episodes(model)
    config = model.config
    assert sum(p.numel() for p in model.parameters()) == parameters(config, model.cfg.d_vocab)
    fast = FastTransformer(model.state_dict(), config.layers, config.positions).double()
    inputs = model.embed(batch.tokens[:, ::2]).detach(), batch.labels
    clamping = Clamping(config.clamps, batch.labels[:, :-1], batch.classes)
    logits, cache = model.run_with_cache(batch.tokens)
    assert_close(fast.trace(*inputs, clamping).patterns, cache.stack_activation("pattern").transpose(0, 1))
    assert_close(*(both := (logits[:, -1], fast(*inputs, clamping))))
    for each, module in zip(both, (model, fast), strict=True):
        F.cross_entropy(each, batch.labels[:, -1]).backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
    assert_close(fast.weights(), {name: model.get_parameter(name) for name in fast.weights()})


@pytest.mark.parametrize("clamp", ["previous-token", "match", "copy"])
def test_a_probe_sees_the_clamp_or_refuses(model, unrelated, clamp):
    free = probes.patch_activations(model, *unrelated, "z", normalize=False).values
    found = probes.patch_activations(clamped(model, clamp), *unrelated, "z", normalize=False).values
    assert_close(found, probes.patch_activations(model, *unrelated, "z", normalize=False, method="plain").values)
    assert not found.allclose(free, atol=1e-4)


def test_a_clamp_that_lacks_what_it_needs_says_so(model):
    images = torch.rand(2, 9, 28, 28, generator=stream(0))
    labels = torch.arange(18).view(2, 9)
    tokens = clamped(model, "copy").tokenize(images, labels)
    assert_close(model.forward_images(images, labels), model(tokens), atol=1e-3, rtol=0)
    with pytest.raises(MechiclError, match="give tokens="):
        model(model(tokens, stop_at_layer=0), start_at_layer=0)
    with pytest.raises(MechiclError, match="each image's class"):
        clamped(model, "match")(tokens)
