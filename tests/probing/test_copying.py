"""The probes of copying, on a constructed language model with planted faults."""

import pytest
import torch
from tiny_models import ARCHITECTURES, build, build_anew
from tokenizers import Tokenizer, models
from torch.testing import assert_close
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import probes
from benchmarks.planted import copier
from probes.copying.factors import Factoring
from probes.copying.mean_field import MeanField
from probes.copying.prompts import CopyingTest
from probes.copying.rivals import Rivals

CUES = range(1, 8)
SOUND = list(range(8, 16))
FAULTY = list(range(16, 24))
BANDS = {"sound": SOUND, "faulty": FAULTY}


def planted(fault=None):
    plan = copier()
    outputs = plan.module.lm_head.weight
    embeddings = plan.module.transformer.wte.weight
    # One output always has a logit of 3, so a weak copy wins the two-choice test and loses the full one.
    outputs[0] += 3 * plan.twinned(plan.one[0]) / 2
    if fault == "output norm":
        outputs[FAULTY] *= 0.2
    elif fault == "alignment":
        outputs[FAULTY] = 0.2 * outputs[FAULTY] + 0.98 * 4 * plan.twinned(plan.eye[75])
    elif fault == "copy length":
        embeddings[FAULTY] *= 0.2
    elif fault == "attention":
        # The induction head's key shuns a feature that these tokens have.
        embeddings[FAULTY] += plan.twinned(plan.eye[76])
        token, previous, output = plan.eye[:72].split(24)
        plan.head(1, 2, torch.cat([6 * token, plan.one]), torch.cat([previous, -6 * plan.eye[76:77]]), token, output)
    return plan.built()


@pytest.mark.parametrize("fault", ["output norm", "alignment", "copy length", "attention"])
def test_a_planted_fault_is_measured_forecast_and_named(fault):
    lm = planted(fault)
    measured = probes.measure_copying(lm, SOUND + FAULTY, prompts=8, cues=CUES)
    two_choice, full, outside = measured.values.view(3, 2, 8).mean(dim=2)
    assert full[0] > 0.9 and full[1] < 0.1 and measured.baselines["reliability"] > 0.9
    assert fault == "attention" or (two_choice[1] > 0.9 and outside[1] > 0.9)
    forecast = probes.forecast_copying(lm, cues=CUES)
    assert forecast.shape == (24,) and forecast[SOUND].min() > 0.7 and forecast[FAULTY].max() < 0.45
    found = probes.explain_copying(lm, BANDS, prompts=16, cues=CUES)
    lost = found.shortfall.select(band="faulty")
    assert found.heads == ["L1H2"] and lost.select(factor=fault).values > 0.65 * lost.select(factor="all").values > 3


@pytest.mark.parametrize("band", [range(1, 24), [9]])
def test_ablating_the_induction_head_ends_the_copying(band):
    found = probes.explain_copying(planted(), {"all": band}, prompts=2, cues=range(1, 24)).ablation
    assert found.select(group="ranked").values < 0.75 and found.baselines["intact"] > 0.95


def test_a_prompt_shows_each_pair_and_asks_for_the_token():
    tokens, answers = probes.copying_prompts(lm := planted(), [3] * 40, examples=3, cues=range(4))
    for row, (right, other) in zip(tokens.tolist(), answers.tolist(), strict=True):
        pairs = list(zip(row[:-1:2], row[1::2], strict=True))
        assert right == 3 and sorted(set(row)) == [0, 1, 2, 3] and len(set(pairs)) == 2
        assert pairs.count((row[-1], 3)) == 3 == row.count(other)
    assert len(tokens.unique(dim=0)) > 25
    tokens, answers = probes.copying_prompts(lm := build("classic"), list(range(9)) * 5)
    logits = lm(tokens)[:, -1]
    expected = logits.gather(1, answers).diff()[:, 0] < 0, logits.argmax(dim=1) == answers[:, 0]
    found = probes.measure_copying(lm, range(9), prompts=5, batch_size=7).values[:2]
    assert_close(found, torch.stack(expected).float().view(2, 5, 9).mean(dim=1))


def test_tokens_that_are_alike_have_no_reliability():
    noise = probes.measure_copying(build("classic"), [5] * 60, prompts=6).baselines["two_choice reliability"]
    assert (
        noise < 0.4 and probes.measure_copying(planted(), SOUND, cues=CUES, prompts=1).baselines["reliability"].isnan()
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_factors_give_the_margin_and_a_forecast_stands_alone(name, monkeypatch):
    monkeypatch.setattr("probes.copying.explanation._LEAST_SCORE", 0.0)
    lm = build(name)
    draws = torch.Generator()
    found = probes.explain_copying(lm, {"a": [5], "b": [9]}, prompts=4, cues=range(10, 14), generator=draws)
    f = {factor: found.factors.select(factor=factor).values for factor in found.factors.axes["factor"]}
    margins = found.sources.values.sum(dim=1) + f["query's MLPs"] + f["other heads"] + f["bias"] - f["best rival"]
    assert_close(found.shortfall.values[:, -1], margins[0] - margins, atol=1e-3, rtol=0)
    assert_close(probes.forecast_copying(lm, [7, 3]), probes.forecast_copying(lm)[[7, 3]], atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_repair_mends_the_faulty_tokens_and_the_forecast_follows():
    lm = planted("alignment")
    text = torch.randint(1, 16, (240,), generator=torch.Generator().manual_seed(0))
    before = lm.W_U.clone()
    W_U = probes.repair_copying(lm, FAULTY, text, cues=CUES)
    assert lm.W_U.equal(before) and W_U[:, :16].equal(before[:, :16])
    lm.W_U.copy_(W_U)
    assert probes.measure_copying(lm, FAULTY, cues=CUES, prompts=8).values[1].mean() > 0.5
    assert probes.forecast_copying(lm, FAULTY, cues=CUES).min() > 0.45


def with_tokenizer(size=24, **special):
    """A bridge as TransformerLens builds it, with any BOS that it makes up."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, unk_token="w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **special)
    module = copier().module
    return build_bridge_from_module(module, "GPT2LMHeadModel", hf_config=module.config, tokenizer=tokenizer).eval()


@pytest.mark.parametrize(
    ("special", "start"), [({}, []), ({"eos_token": "w0"}, []), ({"bos_token": "w0", "eos_token": "w0"}, [0])]
)
def test_prompts_and_text_open_with_a_bos_only_if_the_tokenizer_has_its_own(special, start):
    lm = with_tokenizer(**special)
    tokens = probes.copying_prompts(lm, [9], cues=CUES)[0]
    assert tokens[0, :-17].tolist() == start
    text = torch.randint(1, 16, (240,), generator=torch.Generator().manual_seed(0))
    seen = []
    lm.add_hook("embed.hook_in", lambda tokens, hook: seen.extend(tokens.tolist()))
    probes.repair_copying(lm, [9], torch.cat([torch.tensor([lm.tokenizer.bos_token_id]), text]), cues=CUES)
    pieces = [row for row in seen if len(row) == 20]
    assert [piece[: len(start)] for piece in pieces] == [start] * 12
    assert [token for piece in pieces for token in piece[len(start) :]] == text[: 12 * (20 - len(start))].tolist()


def test_the_repair_does_not_take_padding_for_text():
    lm = with_tokenizer(pad_token="w0", eos_token="w23")
    text = torch.randint(1, 16, (20, 12), generator=torch.Generator().manual_seed(0))
    expected = probes.repair_copying(lm, [9], text, cues=CUES)
    for sides in ((0, 7), (7, 0)):
        padded = torch.nn.functional.pad(text, sides)
        assert_close(probes.repair_copying(lm, [9], padded, cues=CUES, attention_mask=padded > 0), expected)
        with pytest.raises(probes.ProbeError, match="attention_mask"):
            probes.repair_copying(lm, [9], padded, cues=CUES)


def test_rows_without_text_are_no_tokens():
    lm = with_tokenizer(size=20, eos_token="w0")
    assert probes.forecast_copying(lm).shape == (20,)
    with pytest.raises(probes.ProbeError, match="tokens are 0 to 19"):
        probes.forecast_copying(lm, [22])


@torch.no_grad()
def twin(family, gain=1.0, **settings):
    """The same weights for any ``settings``, with a ``gain`` on those of the output."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 24, "vocab_size": 40, "head_dim": 8, "tie_word_embeddings": False}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, initializer_range=0.2, **sizes, **settings)
        )
    module.lm_head.weight *= gain
    return probes.load_model(module)


@pytest.mark.parametrize("family", ["gemma3_text", "olmo2"])
@torch.no_grad()
def test_the_copy_is_the_head_s_share_behind_a_norm(family):
    lm = twin(family)
    batch = CopyingTest(lm, 2, CUES, None).prompts(torch.tensor([9, 10]))
    names, parts, _ = probes.logit_parts(lm, batch.tokens, batch.answers[:, 0], "position")
    expected = (parts[names.index("L1H2")] * batch.right.T).sum(dim=0)
    assert expected.abs().min() > 1e-3
    assert_close(Factoring(lm, ["L1H2"])(batch)[1].sum(dim=0), expected, atol=1e-4, rtol=1e-3)


def test_the_forecast_follows_a_scale_and_a_cap_on_the_logits():
    assert_close(
        probes.forecast_copying(twin("granite", 8, logits_scaling=8)), probes.forecast_copying(twin("granite"))
    )
    free, far, near = (probes.forecast_copying(twin("gemma2", final_logit_softcapping=cap)) for cap in (None, 1e3, 0.5))
    assert_close(far, free, atol=1e-4, rtol=0)
    # Under a cap of a half, no logit is more than 1 behind another.
    assert free.min() < 0.1 and near.min() >= torch.tensor(-1.0).sigmoid()


@pytest.mark.parametrize("name", ["norms on queries and keys", "no norm before sublayers"])
@torch.no_grad()
def test_attention_shifts_with_the_token_behind_a_norm_on_queries(name, monkeypatch):
    shifting = MeanField(CopyingTest(build(name), 4, range(4), None)).noise.square().mean()
    monkeypatch.setattr(MeanField, "_scale", lambda *_: 0.0)
    assert shifting < MeanField(CopyingTest(build(name), 4, range(4), None)).noise.square().mean()


@pytest.mark.parametrize("outputs", [3, 64, 2500])
def test_the_rivals_are_the_largest_other_logits(outputs):
    draws = torch.Generator().manual_seed(0)
    rows, x = (torch.randn(n, 8, generator=draws) for n in (outputs, 30))
    bias = torch.randn(outputs, generator=draws)
    logits = x @ rows.T + bias
    rivals = Rivals(rows, bias, x[0])
    for own in (logits.argmax(dim=1), logits.argmin(dim=1)):
        expected = logits.scatter(1, own[:, None], -torch.inf).topk(min(24, outputs - 1)).indices
        assert rivals(x, own, 24).sort().values.equal(expected.sort().values)


def test_rivals_in_bfloat16_hold_the_best_despite_a_large_shared_part(monkeypatch):
    monkeypatch.setattr("probes.copying.rivals.is_faster_rough", lambda rows: True)
    rows, x = torch.randn(2, 2000, 16, generator=torch.Generator().manual_seed(0)) + 30
    own = torch.zeros(8, dtype=torch.long)
    found = Rivals(rows, torch.zeros(2000), x.mean(dim=0))(x[:8], own, 24)
    best = 1 + (x[:8] @ rows[1:].T).topk(12).indices
    assert (best[:, :, None] == found[:, None]).any(dim=2).all()


@torch.no_grad()
def test_a_nan_is_no_failure_to_copy():
    broken = build_anew("classic")
    broken.W_U[0, 39] = torch.nan
    hooked = build_anew("classic")
    hooked.add_hook("blocks.1.hook_mlp_out", lambda x, hook: x * torch.nan)
    for lm in (broken, hooked):
        for probe in (probes.measure_copying, probes.forecast_copying):
            with pytest.raises(probes.ProbeError, match="NaN"):
                probe(lm, [5])


def test_mistakes_are_named(model, unchecked):
    lm = planted()
    for call, cause in (
        (lambda: probes.measure_copying(lm, [24]), "tokens are 0 to 23"),
        (lambda: probes.measure_copying(lm, [" word"]), "to_single_token"),
        (lambda: probes.measure_copying(lm, []), "flat list"),
        (lambda: probes.measure_copying(lm, [1], prompts=10**10), "fewer tokens or prompts"),
        (lambda: probes.explain_copying(lm, BANDS, prompts=10**10), "fewer tokens or prompts"),
        (lambda: probes.measure_copying(lm, [1], examples=10**10), "to 1,000"),
        (lambda: probes.measure_copying(lm, [1], generator=3), "torch.Generator"),
        (lambda: probes.forecast_copying(model), "images and labels"),
        (lambda: probes.measure_copying(lm, [1], cues=[1, 2, 2, 3]), "at least four"),
        (lambda: probes.forecast_copying(lm, examples=5), "takes 21 positions"),
        (lambda: probes.forecast_copying(build("two-way, post-LN")), "runs both ways"),
        (lambda: probes.forecast_copying(build("gated heads")), "a gate on its heads"),
        (lambda: probes.explain_copying(lm, BANDS, reference="rare"), "sound, faulty"),
        (lambda: probes.explain_copying(build("classic"), BANDS), "no induction head"),
        (lambda: probes.repair_copying(lm, [1], torch.ones(1, 9).long()), "160 or more"),
    ):
        with pytest.raises(probes.ProbeError, match=cause):
            call()
