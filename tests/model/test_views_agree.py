"""Tokens and pixels, and a weight and its stacked view, agree after any ordinary operation, or it is refused."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mechicl
from mechicl import MechiclError
from mechicl.config import PRESETS
from mechicl.training.options import Options
from mechicl.training.run import start

TINY = PRESETS["smoke"].override({"classes": 8, "heldout_characters": 2, "layers": 2, "steps": 1, "eval_episodes": 2})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    recipes = {
        "frozen": {},
        "other": {"seed": 1},
        "joint": {"joint": True},
        # More images than one batch of stored noise holds.
        "noisy": {"noise": 0.5, "noise_draws": 6},
    }
    folder = tmp_path_factory.mktemp("runs")
    return {name: start(TINY.override(each), folder / name, Options("cpu")).path for name, each in recipes.items()}


def edit_the_encoder(model, runs):
    model.encoder.stem.weight.data[:8] *= -1


def load_another_run(model, runs):
    model.load_state_dict(mechicl.load(runs["other"]).state_dict())


def take_another_encoder(model, runs):
    model.encoder = mechicl.load(runs["other"]).encoder.to(model.cfg.dtype)


def take_a_step(model, runs):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.05)
    model.forward_images(torch.rand(2, 9, 28, 28), torch.zeros(2, 9, dtype=torch.long)).square().mean().backward()
    optimizer.step()


def move_the_statistics(model, runs):
    model.encoder.train()(torch.rand(4, 28, 28, dtype=model.cfg.dtype))


def in_inference_mode(model, runs):
    with torch.inference_mode():
        model(model.tokenize(torch.rand(3, 9, 28, 28), torch.zeros(3, 9, dtype=torch.long)))
        model.double()


def hook_the_encoder(model, runs):
    model.encoder.register_forward_hook(halve)


def halve(module, inputs, output):
    return output / 2


def hook_it_for_a_while(model, runs):
    with model.encoder.blocks[3].register_forward_hook(halve):
        model(torch.arange(model.cfg.d_vocab, model.embed.size)[:, None], stop_at_layer=0)


OPERATIONS = [
    edit_the_encoder,
    load_another_run,
    take_another_encoder,
    take_a_step,
    move_the_statistics,
    in_inference_mode,
    hook_the_encoder,
    hook_it_for_a_while,
    lambda model, runs: model.double(),
    lambda model, runs: model.process_weights_(),
    lambda model, runs: copy.deepcopy(model),
    lambda model, runs: pickle.loads(pickle.dumps(model)),
]


@pytest.mark.slow
@settings(max_examples=25)
@given(st.sampled_from(["frozen", "joint", "noisy"]), st.lists(st.sampled_from(OPERATIONS), max_size=3))
def test_every_view_agrees_after_any_operations(runs, name, operations):
    model = mechicl.load(runs[name], data="glyphs")
    batch = mechicl.sample_episodes(model, "non_bursty", 3)
    images = model.pixels(batch.tokens)
    own = model.tokenize(images, batch.labels)
    model(own), model(batch.tokens)
    for operation in operations:
        model = operation(model, runs) or model
    expected = model.forward_images(images, batch.labels)
    # The stored vectors have half precision.
    assert_close((model(batch.tokens), model(own)), (expected, expected), atol=0.03, rtol=0)


def test_stored_noise_is_found_again_in_any_order(runs):
    model = mechicl.load(runs["noisy"], data="glyphs")
    for token in (model.embed.size - 1, model.cfg.d_vocab, model.cfg.d_vocab + 1030):
        assert_close(model.encoder(model.pixels([token])[0]), model.embed(torch.tensor([token])), atol=0.01, rtol=0)


@pytest.mark.parametrize("operation", OPERATIONS[:5])
def test_without_pixels_a_changed_encoder_is_refused_until_it_is_put_back(runs, operation):
    model = mechicl.load(runs["frozen"])
    tokens = mechicl.sample_episodes(model, "icl", 2).tokens
    weights = copy.deepcopy(model.state_dict())
    before = model(tokens)
    operation(model, runs)
    with pytest.raises(MechiclError, match="load it with data="):
        model(tokens)
    model.load_state_dict(weights)
    assert model(tokens).equal(before)


def test_training_mode_leaves_the_encoder_s_statistics_alone(model):
    images = torch.rand(2, 9, 28, 28)
    labels = torch.zeros(2, 9).long()
    before = copy.deepcopy(model.state_dict())
    assert model.train().forward_images(images, labels).equal(model.eval().forward_images(images, labels))
    assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "write",
    [
        "model.W_O[1, 3] = 0",
        "model.W_O[1][3] = 0",
        "model.W_O.data[1, 3] = 0",
        "model.W_O.data = model.W_O * 0",
        "model.W_in[0].T[5].zero_()",
        "model.b_O *= 2",
        "model.W_E_pos[-1] += 1",
        "torch.nn.init.normal_(model.W_Q)",
        "torch.mul(model.W_K, 2, out=model.W_K)",
    ],
)
@torch.no_grad()
def test_a_write_that_would_be_lost_is_refused(model, write):
    with pytest.raises(MechiclError, match="the model would not change: edit"):
        exec(write)


def test_stacked_weights_are_otherwise_ordinary_copies(model, tmp_path):
    before = model.W_O
    W_U = model.W_U.clone()
    for scratch in (model.W_O.detach(), model.W_O.clone(), model.W_O + 0, torch.nn.Parameter(model.W_O[1]).data):
        scratch *= 0
    torch.save(model.W_O[1], tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt").equal(model.blocks[1].attn.W_O) and "tensor([" in repr(before)
    with torch.no_grad():
        assert copy.deepcopy(model.W_O).equal(before)
        model.blocks[1].attn.W_O[3] = 0
        model.W_U *= 3
    assert before[1, 3].any() and not model.W_O[1, 3].any() and model.unembed.W_U.equal(3 * W_U)
    model.W_V[1].square().sum().backward()
    assert_close(model.blocks[1].attn.W_V.grad, 2 * model.blocks[1].attn.W_V)


def test_a_round_trip_through_half_precision_is_no_change_of_the_encoder(model, unrelated):
    weights = copy.deepcopy(model.state_dict())
    before = model(unrelated[0])
    assert_close(model.bfloat16().float()(unrelated[0]), before, atol=0.5, rtol=0)
    model.load_state_dict(weights)
    assert_close(model(unrelated[0]), before, atol=0.1, rtol=0)


def test_functional_gradients(model, unrelated):
    def total(bias):
        return torch.func.functional_call(model, {"unembed.b_U": bias}, unrelated[0]).sum()

    assert torch.func.grad(total)(model.b_U.detach()).eq(5 * 17).all()


def test_tokens_mean_the_same_pictures_to_another_model_or_are_refused(runs, model):
    first = mechicl.load(runs["frozen"])
    second = mechicl.load(runs["frozen"])
    pictures = torch.rand(2, 1, 9, 28, 28)
    labels = torch.zeros(1, 9).long()
    tokens = first.tokenize(pictures[0], labels)
    second.tokenize(pictures[1], labels)
    with pytest.raises(MechiclError, match="belong to the model that"):
        second(tokens)
    assert second.tokenize(pictures[0], labels).equal(tokens) and second(tokens).equal(first(tokens))
    sampled = mechicl.sample_pairs(first, "swap-labels", 4)
    assert second(sampled.clean.tokens).equal(first(sampled.clean.tokens))
    for foreign in (sampled.clean.tokens, sampled.corrupt[1:3].tokens):
        with pytest.raises(MechiclError, match="sampled from a model with other images"):
            model(foreign)
    with pytest.raises(MechiclError, match="sampled from a model with other images"):
        mechicl.load("omniglot-zipf-2l")(sampled.clean.tokens)


def test_tokenizing_leaves_the_data_set_s_table_where_it_is(model):
    table = model.embed.stored.vectors
    moves = set()
    for _ in range(40):
        model.tokenize(torch.rand(1, 9, 28, 28), torch.zeros(1, 9).long())
        moves.add(len(model.embed.added.vectors))
    assert model.embed.stored.vectors is table and len(moves) < 6
