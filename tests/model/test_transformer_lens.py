"""TransformerLens's own tools, unchanged, against values worked out another way."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformer_lens import ActivationCache, FactoredMatrix, HookedRootModule, SVDInterpreter, patching
from transformer_lens.utilities import composition_scores

import mechicl

CLOSE = {"atol": 5e-5, "rtol": 1e-4}


@pytest.fixture
def run(model, unrelated):
    with torch.no_grad():
        return model.run_with_cache(unrelated[0])


def test_it_is_a_hooked_root_module(model, run):
    assert isinstance(model, HookedRootModule) and isinstance(run[1], ActivationCache)
    assert run[1]["pattern", 2].shape == (5, 8, 17, 17) and model.W_Q.shape == (3, 8, 64, 8)
    assert model.to(torch.float64).cfg.dtype == torch.float64


def test_patching(model, unrelated, run):
    clean, _, answers = unrelated
    corrupt = clean.clone()
    corrupt[:, 5] = 69

    def metric(logits):
        return logits[:, -1].gather(1, answers[:, :1]).mean()

    with torch.no_grad():
        stream, attention, _ = patching.get_act_patch_block_every(model, corrupt, run[1], metric)
        fixed = metric(run[0])
        broken = metric(model(corrupt))
    assert abs(fixed - broken) > 1e-3
    assert_close(stream[0], torch.where(torch.arange(17) == 5, fixed, broken))
    assert_close(attention[:, :5], broken.expand(3, 5))


def test_decompositions_sum_to_the_stream(run):
    cache = run[1]
    assert_close(cache.decompose_resid().sum(dim=0), cache["resid_post", -1], **CLOSE)
    assert_close(cache.get_full_resid_decomposition(expand_neurons=True).sum(dim=0), cache["resid_post", -1], **CLOSE)
    assert_close(cache.get_full_resid_decomposition(1, mlp_input=True).sum(dim=0), cache["resid_mid", 1], **CLOSE)
    assert_close(cache.accumulated_resid(incl_mid=True)[3], cache["resid_mid", 1])


def test_logit_attrs_and_the_biases_sum_to_the_logit_difference(model, unrelated, run):
    logits, cache = run
    right, wrong = unrelated[2].T
    parts = cache.logit_attrs(cache.decompose_resid(pos_slice=-1), right, wrong, pos_slice=-1)
    bias = model.unembed(model.ln_final.b)
    assert_close(
        parts.sum(dim=0) + bias[right] - bias[wrong], -logits[:, -1].gather(1, unrelated[2]).diff()[:, 0], **CLOSE
    )


def test_head_results_and_the_optional_hooks(model, unrelated, run):
    logits, cache = run
    heads = cache.stack_head_results().unflatten(0, (3, 8))
    assert_close(heads[1].sum(dim=0) + model.b_O[1], cache["attn_out", 1], **CLOSE)
    model.set_use_attn_result(True), model.set_use_split_qkv_input(True), model.set_use_hook_mlp_in(True)
    split_logits, split = model.run_with_cache(unrelated[0])
    assert_close(split_logits, logits, **CLOSE)
    assert_close(split["result", 1], heads[1].permute(1, 2, 0, 3), **CLOSE)
    assert_close(split["k_input", 1][:, :, 4], cache["resid_pre", 1], **CLOSE)


def test_the_logit_lens_ends_at_the_logits(model, run):
    assert_close(model.unembed(run[1].accumulated_resid(apply_ln=True))[-1], run[0], **CLOSE)


@pytest.mark.parametrize(
    "product", [torch.mul, torch.linalg.vecdot, lambda x, y: x @ y.T, partial(torch.einsum, "nd,nd")]
)
def test_a_product_that_would_count_the_final_gain_twice_is_refused(model, unrelated, run, product):
    right, wrong = map(model.tokens_to_residual_directions, unrelated[2].T)
    stream, _ = run[1].accumulated_resid(apply_ln=True, pos_slice=-1, return_labels=True)
    with pytest.raises(mechicl.MechiclError, match="count it twice"):
        product(stream[-1], right - wrong)


def test_factored_matrices(model):
    assert isinstance(model.OV, FactoredMatrix)
    assert_close(model.QK[2, 3].AB, model.W_Q[2, 3] @ model.W_K[2, 3].T)
    assert_close(model.OV[1, 4].S, torch.linalg.svdvals(model.W_V[1, 4] @ model.W_O[1, 4])[:8], **CLOSE)
    assert_close(model.blocks[1].attn.OV.AB, model.OV.AB[1])


@pytest.mark.parametrize("kind", ["OV", "w_in", "w_out"])
def test_the_svd_interpreter(model, kind):
    matrix = {
        "OV": model.W_V[1, 2] @ model.W_O[1, 2],
        "w_in": model.W_in[1].T * model.blocks[1].ln2.w,
        "w_out": model.W_out[1],
    }[kind]
    found = SVDInterpreter(model).get_singular_vectors(kind, 1, num_vectors=3, head_index=2 if kind == "OV" else None)
    assert_close(found[:, 0].abs(), (torch.linalg.svd(matrix).Vh[:3] @ model.W_U).T.abs(), atol=1e-3, rtol=1e-3)


def test_token_names_round_trip(model, unrelated):
    names = model.to_str_tokens(unrelated[0][0])
    assert names[1] == f"label {unrelated[0][0, 1]}" and names[0].startswith("image")
    assert model.to_tokens(names).equal(unrelated[0][:1])


@pytest.mark.parametrize(
    "steps", [["fold_ln"], ["fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"]]
)
@torch.no_grad()
def test_with_processed_weights_the_tutorials_recipes_add_up(steps):
    plain = mechicl.load("omniglot-zipf-2l")
    model = mechicl.load("omniglot-zipf-2l", **dict.fromkeys(steps, True))
    batch = mechicl.sample_episodes(model, "icl", 4, label_ranks=(800, 1200))
    logits, cache = model.run_with_cache(batch.tokens)
    right, wrong = batch.answers.T
    assert_close(logits.log_softmax(dim=-1), plain(batch.tokens).log_softmax(dim=-1), atol=1e-3, rtol=0)
    direction = model.tokens_to_residual_directions(right) - model.tokens_to_residual_directions(wrong)
    expected = -logits[:, -1].gather(1, batch.answers).diff()[:, 0] - model.b_U[right] + model.b_U[wrong]
    lens = cache.accumulated_resid(apply_ln=True, pos_slice=-1)[-1]
    parts = cache.decompose_resid(apply_ln=True, pos_slice=-1).sum(dim=0)
    assert_close([(x * direction).sum(dim=-1) for x in (lens, parts)], [expected] * 2, atol=1e-3, rtol=0)
    assert (cache["resid_pre", 0].mean(dim=-1).abs().max() < 1e-5) == ("center_writing_weights" in steps)


def test_a_cache_of_one_episode_and_of_gradients(model, unrelated):
    tokens, _, answers = unrelated
    assert model.run_with_cache(tokens[0], remove_batch_dim=True)[1]["pattern", 0].shape == (8, 17, 17)
    for given, position, right in [(answers, slice(16, 17), answers[:, :1]), (None, slice(0, 16, 2), tokens[:, 1::2])]:
        stream = model(tokens, stop_at_layer=1).detach().requires_grad_()
        loss = F.cross_entropy(model(stream, start_at_layer=1)[:, position].flatten(0, 1), right.flatten())
        logits, cache = model.run_with_cache(tokens, incl_bwd=True, answers=given)
        assert_close(cache["blocks.1.hook_resid_pre_grad"], torch.autograd.grad(loss, stream)[0])
        assert_close((logits, model(tokens, "loss", answers=given)), (model(tokens), loss))
    with pytest.raises(mechicl.MechiclError, match=r"give \[5\] or \[5, 2\]"):
        model(tokens, "loss", answers=answers.T)


def test_hooked_transformer_s_other_members(model, unrelated, run):
    tokens = unrelated[0]
    assert model.to_tokens(model.to_string(tokens), prepend_bos=False).equal(tokens)
    assert model.to_single_str_token(7) == "label 7" and model.cfg.n_params == 3 * 12 * 64**2
    places = (tokens[0] == tokens[0, 1]).nonzero().flatten().tolist()
    assert [model.get_token_position(tokens[0, 1], tokens[0], mode) for mode in ("first", "last")] == places[::3]
    assert_close(model(model.input_to_embed(tokens)[0], start_at_layer=0), run[0])
    scores = model.all_composition_scores("K")
    assert_close(scores[0, 3, 2, 6], composition_scores(model.OV[0, 3], model.QK[2, 6].T))
    assert not scores[1, :, :2].any()
    model.set_use_attn_in(True)
    silent = model.run_with_hooks(tokens, fwd_hooks=[("blocks.1.hook_attn_in", lambda x, hook: x * 0)])
    assert_close(model(tokens), run[0], **CLOSE)
    assert not silent.allclose(run[0], atol=0.01)
    with pytest.raises(mechicl.MechiclError, match="no beginning-of-sequence"):
        model(tokens, prepend_bos=True)
