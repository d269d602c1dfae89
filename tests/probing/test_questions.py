"""Users' own metrics, padded batches, each episode's values, and patches limited to places."""

from types import SimpleNamespace

import pytest
import torch
from tiny_models import build, prompts
from torch.testing import assert_close

import probes

CLOSE = {"atol": 2e-4, "rtol": 1e-3, "equal_nan": True}


def whole(model, tokens):
    return probes.Graph.of(model, tokens.shape[1], {"all": torch.ones(tokens.shape[1], dtype=torch.bool)})


def some_edges(model, clean, corrupt, answers, **options):
    graph = whole(model, clean)
    half = graph.exists & (torch.arange(graph.exists.numel()).view_as(graph.exists) % 5 > 0)
    return probes.patch_edges(model, clean, corrupt, answers, graph, {"half": half}, normalize=False, **options)


WITH_METRICS = {
    "heads": lambda m, a, b, c, **o: probes.patch_activations(m, a, b, c, "z", **o),
    "scales": lambda m, a, b, c, **o: probes.patch_activations(m, a, b, c, "ln1_scale", by_position=False, **o),
    "paths": lambda m, a, b, c, **o: probes.patch_paths(m, a, b, c, "L1H1", "v", receiver_positions=-1, **o),
    "scores": lambda m, a, b, c, **o: probes.attribute_edges(m, a, b, c, whole(m, a), steps=8, **o),
    "edges": some_edges,
    "ablation": lambda m, a, b, c, **o: probes.ablate(m, a, c, "L0H1", mode="zero", **o),
    "curve": lambda m, a, b, c, **o: probes.ablation_curve(m, a, c, ["L0H1"], mode="zero", random_groups=1, **o),
}
OTHERS = {
    "logits": lambda m, a, b, c, **o: probes.attribute_logits(m, a, c, **o),
    "lens": lambda m, a, b, c, **o: probes.logit_lens(m, a, c, **o),
}
BY_POSITION = {
    "stream": lambda m, a, b, c, **o: probes.patch_activations(m, a, b, c, "resid_pre", **o),
    "tokens": lambda m, a, b, c, **o: probes.attribute_tokens(m, a, c, b, steps=24, **o),
    "sources": lambda m, a, b, c, **o: probes.attribute_logits(m, a, c, "position", **o),
}


def margin(logits, answers):
    best, runner_up = logits.topk(2).values.T
    right = logits.gather(1, answers[:, :1])[:, 0]
    return right - torch.where(right == best, runner_up, best)


@pytest.mark.parametrize("name", [*WITH_METRICS, "tokens"])
def test_a_function_gives_what_its_name_does(model, unrelated, name):
    clean, corrupt, answers = unrelated
    probe = (WITH_METRICS | BY_POSITION)[name]
    short = (clean[:, :5], corrupt[:, :5])
    named = probe(model, *short, answers, metric="margin")
    wide = torch.cat([answers, torch.full((5, 3), -7)], dim=1)
    assert_close(probe(model, *short, wide, metric=margin, batch_size=2).values, named.values, **CLOSE)
    assert not named.values.nan_to_num(0).allclose(probe(model, *short, answers).values.nan_to_num(0), atol=1e-3)


def test_the_margin_is_over_the_strongest_rival(model, unrelated):
    clean, _, answers = unrelated
    result = probes.patch_activations(model, *unrelated, "z", metric="margin")
    assert_close(result.baselines["clean"], margin(model(clean)[:, -1], answers).mean(), **CLOSE)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda logits, answers: logits.mean(), "one value for each episode"),
        (lambda logits, answers: logits[:, 0] / 0, "NaN or infinity"),
        (lambda logits, answers: logits.argmax(dim=1), "no gradient"),
        ("accuracy", "has none"),
    ],
)
def test_a_metric_that_cannot_serve_is_refused(model, unrelated, unchecked, metric, message):
    with pytest.raises(probes.ProbeError, match=message):
        probes.attribute_edges(model, *unrelated, metric=metric)


def padded():
    """Padded on the left, on the right, not at all, and on the left again."""
    clean, corrupt, answers = prompts()
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0], [1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    return clean * mask, corrupt * mask, answers, mask


@pytest.mark.parametrize("architecture", ["classic", "gated, grouped and RMS"])
@pytest.mark.parametrize("name", WITH_METRICS | OTHERS | BY_POSITION)
def test_a_padded_batch_is_its_rows_one_by_one(architecture, name):
    lm = build(architecture)
    probe = (WITH_METRICS | OTHERS | BY_POSITION)[name]
    clean, corrupt, answers, mask = padded()
    result = probe(lm, clean, corrupt, answers, attention_mask=mask, keep_episodes=True)
    assert_close(result.per_episode.mean(dim=0), result.values, **CLOSE)
    for row, real in enumerate(mask.bool()):
        alone = probe(lm, clean[None, row, real], corrupt[None, row, real], answers[None, row])
        found = result.per_episode[row]
        assert_close(found[..., real] if name in BY_POSITION else found, alone.values, **CLOSE)


@pytest.mark.parametrize("architecture", ["classic", "parallel and rotary"])
def test_the_building_blocks_take_a_mask(architecture):
    lm = build(architecture)
    tokens, _, _, mask = padded()
    alone = torch.cat([lm(row[real][None])[:, -1] for row, real in zip(tokens, mask.bool(), strict=True)])
    assert_close(probes.last_logits(lm, tokens, attention_mask=mask), alone, **CLOSE)


def test_padding_without_a_mask_is_refused(monkeypatch):
    lm = build("classic")
    clean, corrupt, answers, mask = padded()
    monkeypatch.setitem(lm.__dict__, "_tokenizer", tokenizer := SimpleNamespace(pad_token_id=0, bos_token_id=0))
    monkeypatch.setitem(lm.__dict__, "tokenizer", tokenizer)
    for probe in (WITH_METRICS | OTHERS | BY_POSITION).values():
        with pytest.raises(probes.ProbeError, match="attention_mask"):
            probe(lm, clean, corrupt, answers)
    with pytest.raises(probes.ProbeError, match="padded differently"):
        probes.patch_activations(lm, clean, corrupt.flip(1), answers, attention_mask=mask)


def test_normalised_episodes_keep_their_order_and_their_mean(model, unrelated):
    clean, corrupt, answers = unrelated
    options = {"site": "z", "keep_episodes": True, "batch_size": 2}
    raw = probes.patch_activations(model, *unrelated, **options)
    assert_close(
        raw.per_episode[3], probes.patch_activations(model, clean[3], corrupt[3], answers[3], "z").values, **CLOSE
    )
    shares = probes.patch_activations(model, *unrelated, metric="kl", normalize=True, **options)
    assert_close(shares.per_episode.mean(dim=0), shares.values, **CLOSE)
    assert shares.select(layer=1).per_episode.shape == (5, 8) and len(shares.to_dict()["per_episode"]) == 5
    assert probes.patch_activations(model, *unrelated, "z").per_episode is None


def test_each_run_is_scored_on_its_own_answers(model, unrelated):
    clean, corrupt, answers = unrelated
    others = answers.roll(1, 0)
    result = probes.patch_activations(model, *unrelated, "z", metric="log_prob", corrupt_answers=others)
    for name, tokens, own in (("clean", clean, answers), ("corrupt", corrupt, others)):
        assert_close(result.baselines[name], model(tokens)[:, -1].log_softmax(1).gather(1, own[:, :1]).mean(), **CLOSE)
    options = {"metric": "log_prob", "corrupt_answers": others}
    scores = probes.attribute_edges(model, *unrelated, steps=0, **options)
    assert_close(scores.baselines["clean"], result.baselines["clean"], **CLOSE)
    as_if = probes.attribute_edges(model, clean, corrupt, others, steps=0, metric="log_prob")
    assert_close(scores.values, as_if.values, equal_nan=True)


@pytest.mark.parametrize(("site", "hook"), [("ln2_scale", "blocks.2.ln2"), ("ln_final_scale", "ln_final")])
def test_a_scale_is_patched(model, unrelated, site, hook):
    clean, corrupt, answers = unrelated
    scale = model.run_with_cache(clean)[1][f"{hook}.hook_scale"]
    logits = model.run_with_hooks(corrupt, fwd_hooks=[(f"{hook}.hook_scale", lambda x, hook: scale)])[:, -1]
    result = probes.patch_activations(model, *unrelated, site, by_position=False).select(layer=2)
    assert (result.values - result.baselines["corrupt"]).abs() > 1e-3
    assert_close(result.values, -logits.gather(1, answers).diff().mean(), **CLOSE)


def test_a_path_is_limited_to_positions(model, unrelated):
    clean, corrupt, answers = unrelated
    new, old = (model.run_with_cache(tokens)[1] for tokens in (clean, corrupt))
    sent, answering = (torch.isin(torch.arange(17), torch.tensor(at))[:, None, None] for at in ([1, 3], [5, 16]))
    change = (new["mlp_out", 0] - old["mlp_out", 0])[:, :, None] * torch.eye(8)[3, :, None] * sent
    places = {"sender_positions": [1, 3], "receiver_positions": [5, -1]}
    result = probes.patch_paths(model, *unrelated, "L1H3", "v", **places).select(layer=0, component="MLP")
    model.set_use_split_qkv_input(True)
    hooks = [
        ("blocks.1.hook_v_input", lambda x, hook: x + change),
        ("blocks.1.attn.hook_z", lambda z, hook: z.where(answering, old["z", 1])),
    ]
    expected = -model.run_with_hooks(corrupt, fwd_hooks=hooks)[:, -1].gather(1, answers).diff().mean()
    assert (expected - result.baselines["corrupt"]).abs() > 1e-3
    assert_close(result.values, expected, atol=2e-5, rtol=1e-4)


def test_mean_ablation_is_the_same_on_either_side_of_the_padding():
    lm = build("classic")
    tokens, _, answers = prompts()
    right = torch.arange(5) < torch.tensor([[5], [3], [2], [3]])
    left = right.flip(1)
    found = [
        probes.ablate(lm, (0 * tokens).masked_scatter(mask, tokens[right]), answers, "L1MLP", **options).per_episode
        for mask in (left, right)
        for options in [{"positions": -1, "attention_mask": mask, "keep_episodes": True}]
    ]
    assert_close(*found, **CLOSE)
    assert (found[1][0] + lm(tokens[:1])[0, -1, answers[0]].diff()).abs() > 1e-2


def test_what_would_be_misread_is_refused(model, unrelated):
    with pytest.raises(probes.ProbeError, match="one position an episode"):
        probes.patch_paths(model, *unrelated, sender_positions=torch.tensor([3, 5, 5, 7, 9]))
    graph = probes.Graph.of(model, 17)
    with pytest.raises(probes.ProbeError, match="one set of answers"):
        probes.patch_edges(model, *unrelated, graph, {"all": graph.exists}, corrupt_answers=unrelated[2].flip(0))
    with pytest.raises(probes.ProbeError, match="mixture of experts"):
        probes.patch_activations(build("experts"), *prompts(), "neuron")
    with pytest.raises(probes.ProbeError, match="one module"):
        probes.patch_paths(build("flat MLPs"), *prompts(), method="plain")
    with pytest.raises(probes.ProbeError, match="another site"):
        probes.patch_activations(build("flat MLPs"), *prompts(), "ln2_scale")


def test_edges_work_in_a_mixture_of_experts():
    lm = build("experts")
    clean, corrupt, answers = prompts()
    graph = whole(lm, clean)
    result = probes.patch_edges(lm, clean, corrupt, answers, graph, {"all": graph.exists}, normalize=False)
    assert_close(result.values[0], -lm(clean)[:, -1].gather(1, answers).diff().mean(), **CLOSE)
