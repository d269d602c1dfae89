import pytest
import torch
from torch.testing import assert_close
from transformer_lens import FactoredMatrix
from transformer_lens.utilities import composition_scores

import mechicl
import probes

CLOSE = {"atol": 1e-4, "rtol": 0}


def difference(logits, answers):
    return -logits[:, -1].gather(1, answers).diff()[:, 0]


@pytest.mark.parametrize("by", ["head", "neuron", "position"])
def test_the_parts_add_up_to_the_real_logit(model, unrelated, by):
    tokens, _, answers = unrelated
    logits = model(tokens)
    assert_close(
        probes.attribute_logits(model, tokens, answers, by).values.sum(), difference(logits, answers).mean(), **CLOSE
    )
    alone = probes.attribute_logits(model, tokens[:1], answers[:1, 0], by)
    assert_close(alone.values.sum(), logits[0, -1, answers[0, 0]] - logits[0, -1].mean(), **CLOSE)


def test_each_part_is_transformer_lens_s(model, unrelated):
    tokens, _, answers = unrelated
    cache = model.run_with_cache(tokens)[1]
    stack, names = cache.get_full_resid_decomposition(pos_slice=-1, return_labels=True)
    expected = dict(zip(names, cache.logit_attrs(stack, *answers.T, pos_slice=-1).mean(dim=1), strict=True))
    by_neuron, by_position = (probes.attribute_logits(model, tokens, answers, by) for by in ("neuron", "position"))
    for name in ("L0H0", "L2H7", "L1N200"):
        assert_close(by_neuron.select(component=name).values, expected[name], atol=1e-5, rtol=0)
    assert_close(by_position.select(component="L2H7").values.sum(), expected["L2H7"], atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:This result has the final")
def test_the_lens_is_transformer_lens_s(model, unrelated):
    tokens, _, answers = unrelated
    early = model.unembed(model.run_with_cache(tokens)[1].accumulated_resid(apply_ln=True))
    expected = torch.stack([difference(logits, answers).mean() for logits in early])
    assert_close(probes.logit_lens(model, tokens, answers).values, expected, **CLOSE)


def test_composition_is_transformer_lens_s_on_folded_weights(model):
    centre = torch.eye(64) - 1 / 64
    read = [centre * block.ln1.w for block in model.blocks]
    writer = FactoredMatrix(read[0] @ model.W_V[0, 3], model.W_O[0, 3] @ centre)
    qk = FactoredMatrix(read[2] @ model.W_Q[2, 6], (read[2] @ model.W_K[2, 6]).T)
    ov = FactoredMatrix(read[2] @ model.W_V[2, 6], model.W_O[2, 6] @ centre)
    for into, reader in {"q": qk, "k": qk.T, "v": ov}.items():
        result = probes.composition_scores(model, into)
        assert_close(result.select(writer="L0H3", reader="L2H6").values, composition_scores(writer, reader), **CLOSE)
        assert result.select(writer="L1H0", reader="L1H1").values.isnan()


def test_ablation_by_hand(model, unrelated):
    tokens, reference, answers = unrelated
    donor = model.run_with_cache(reference)[1]["post", 1][:, 16, 7]
    for mode, value in {"zero": 0, "mean": donor.mean(), "resample": donor}.items():

        def hook(neurons, hook, value=value):
            neurons[:, 16, 7] = value

        expected = difference(
            model.run_with_hooks(tokens, fwd_hooks=[("blocks.1.mlp.hook_post", hook)]), answers
        ).mean()
        options = {"mode": mode, "reference_tokens": reference, "positions": [16], "batch_size": 2}
        assert_close(probes.ablate(model, tokens, answers, "L1N7", **options).values, expected, atol=1e-5, rtol=0)
    for name, message in [("L3H0", "layers 0 to 2"), ("L0H8", "heads 0 to 7"), ("head 3", "L3H5")]:
        with pytest.raises(probes.ProbeError, match=message):
            probes.ablate(model, tokens, answers, name)


@pytest.mark.slow
def test_pixel_gradients_fall_on_ink_and_sum_to_the_change(smoke_run):
    model = mechicl.load(smoke_run, data="glyphs")
    batch = mechicl.sample_episodes(model, "icl", 2)
    images = model.pixels(batch.tokens)
    result = mechicl.attribute_pixels(model, images, batch.labels, batch.answers, steps=48)
    ends = [difference(model.forward_images(x, batch.labels), batch.answers) for x in (images, torch.ones_like(images))]
    errors = (result.values.sum(dim=(1, 2, 3)) - ends[0] + ends[1]).abs()
    assert_close(result.baselines["largest convergence error"], errors.max(), **CLOSE)
    assert errors.max() < 0.01 * result.values.abs().sum() and result.values[images == 1].eq(0).all()
