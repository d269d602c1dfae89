"""Every probe on every tiny architecture: it gives a plain reference's value, or refuses.

What is refused is stored in study/results/architectures.json, which fills the table in docs/probes.md. After a change,
run this file with MECHICL_RECORD=1 and -n0, and then python -m study.scripts.tables.
"""

import json
import os
from functools import partial

import pytest
import torch
from sklearn.neighbors import NearestCentroid
from tiny_models import ARCHITECTURES, AWKWARD, build, prompts
from torch.testing import assert_close

import probes
from study.scripts.results import RESULTS

STORED = RESULTS / "architectures.json"
CLEAN, CORRUPT, ANSWERS = prompts()
WINDOWS = {"local window": 3}
ONE_PLUS_GAIN = "norms after sublayers, soft cap", "gated heads"


def difference(logits):
    return -logits[:, -1].gather(1, ANSWERS).diff().mean()


def run(lm, tokens, **edits):
    """The logit difference under edits, by TransformerLens's hooks alone. Two underscores stand for a dot."""
    hooks = [(f"blocks.{name[1:].replace('__', '.')}", lambda x, hook, f=edit: f(x)) for name, edit in edits.items()]
    return difference(lm.run_with_hooks(tokens, fwd_hooks=hooks))


def seen(lm, tokens, name):
    found = []
    lm.run_with_hooks(tokens, fwd_hooks=[(name, lambda x, hook: found.append(x))])
    return found[0]


def with_unit(unit, new, old):
    old = old.clone()
    old[:, :, unit] = new[:, :, unit]
    return old


def attention(lm, name):
    """The last position's attention to the second."""
    targets = torch.zeros(5, 5, dtype=torch.bool)
    targets[4, 1] = True
    found = probes.attention_scores(lm, CLEAN, targets).select(layer=1).values[:2]
    weights = seen(lm, CLEAN, "blocks.1.attn.hook_pattern")[:, :, 4, 1].mean(dim=0)
    return found, torch.stack([weights, torch.full((4,), 0.0 if name in WINDOWS else 0.2)])


def patching(site, hook, lm, name):
    found = probes.patch_activations(lm, CLEAN, CORRUPT, ANSWERS, site, layers=0).values
    source = seen(lm, CLEAN, f"blocks.0.{hook.replace('__', '.')}")
    assert found.shape[1] == source.shape[2]
    return found[0, 1], run(lm, CORRUPT, **{f"L0__{hook}": partial(with_unit, 1, source)})


def stream_patching(lm, name):
    found = probes.patch_activations(lm, CLEAN, CORRUPT, ANSWERS, "resid_pre", layers=1).values[0, 3]
    source = seen(lm, CLEAN, "blocks.1.hook_resid_pre")
    return found, run(lm, CORRUPT, L1__hook_resid_pre=lambda x: source.where(torch.arange(5)[:, None] == 3, x))


def directions(lm, name):
    basis = torch.eye(32)[:, :4]
    last = torch.arange(5)[:, None] == 4
    steered = probes.steer(lm, CLEAN, ANSWERS, "blocks.1.hook_resid_pre", basis[:, 0], [2]).values[0, 0]
    patched = probes.patch_subspace(lm, CLEAN, CORRUPT, ANSWERS, "blocks.1.hook_resid_pre", basis).values[0]
    source = seen(lm, CLEAN, "blocks.1.hook_resid_pre")
    return (steered, patched), (
        run(lm, CLEAN, L1__hook_resid_pre=lambda x: x + 2 * last * basis[:, 0]),
        run(lm, CORRUPT, L1__hook_resid_pre=lambda x: source.where(last & (torch.arange(32) < 4), x)),
    )


def ablation(lm, name):
    found = probes.ablate(lm, CLEAN, ANSWERS, ["L0H1", "L1MLP"], mode="zero").values
    silence = {"L0__attn__hook_z": lambda z: with_unit(1, 0 * z, z), "L1__hook_mlp_out": torch.zeros_like}
    return found, run(lm, CLEAN, **silence)


def logit_attribution(lm, name):
    """With the final norm's scale held, the logits are linear in the stream."""
    found = probes.attribute_logits(lm, CLEAN, ANSWERS).select(component="L0MLP").values
    part, stream = (seen(lm, CLEAN, hook) for hook in ("blocks.0.hook_mlp_out", "blocks.1.hook_resid_post"))
    centred = (lambda x: x - x.mean(dim=-1, keepdim=True)) if lm.cfg.normalization_type == "LN" else (lambda x: x)
    share = centred(part).norm(dim=-1, keepdim=True) / centred(stream).norm(dim=-1, keepdim=True)
    share = share / getattr(lm.original_model.config, "logits_scaling", 1)
    return found, difference((lm.ln_final(1e3 * part) - lm.ln_final(0 * part)) * share @ lm.W_U)


def lens(lm, name):
    early = seen(lm, CLEAN, "blocks.0.hook_resid_post")
    return probes.logit_lens(lm, CLEAN, ANSWERS).values[1], run(lm, CLEAN, L1__hook_resid_post=lambda _: early)


def head_change(lm):
    """What L0H1's clean output adds to the corrupt run's stream."""
    source = seen(lm, CLEAN, "blocks.0.attn.hook_z")
    with lm.hooks([("blocks.0.attn.hook_z", lambda z, hook: with_unit(1, source, z))]):
        new = seen(lm, CORRUPT, "blocks.0.hook_attn_out")
    return new - seen(lm, CORRUPT, "blocks.0.hook_attn_out")


def paths(lm, name):
    found = probes.patch_paths(lm, CLEAN, CORRUPT, ANSWERS).select(layer=0, component="H1").values
    change = head_change(lm)
    return found, run(lm, CORRUPT, L1__hook_resid_post=lambda x: x + change)


def edges(lm, name):
    graph = probes.Graph.of(lm, 5, {"all": torch.ones(5, dtype=torch.bool)})
    assert probes.find_circuit(lm, CLEAN[:1], CORRUPT[:1], ANSWERS[:1], graph, max_edges=30, trials=1).size <= 30
    checks = probes.check_circuit(lm, CLEAN[:1], CORRUPT[:1], ANSWERS[:1], graph.exists, graph).faithfulness.values[0]
    score = probes.attribute_edges(lm, CLEAN, CORRUPT, ANSWERS, graph, steps=0)
    whole = probes.patch_edges(lm, CLEAN, CORRUPT, ANSWERS, graph, {"all": graph.exists}, normalize=False).values[0]
    change = head_change(lm)
    with torch.enable_grad():
        size = torch.zeros((), requires_grad=True)
        [slope] = torch.autograd.grad(run(lm, CORRUPT, L1__hook_resid_post=lambda x: x + size * change), size)
    found = score.select(source="L0H1", destination="logits", position="all").values
    return (found, whole, checks), (slope, run(lm, CLEAN), torch.tensor(1.0))


def integrated_gradients(lm, name):
    found = probes.attribute_tokens(lm, CLEAN, ANSWERS, CORRUPT, steps=12).values
    assert found[0] == 0, "the first tokens are alike"
    return found.sum(), run(lm, CLEAN) - run(lm, CORRUPT)


def through(lm, name, owner, norm, matrix):
    """The rows of a matrix, through a norm's centring and gain."""
    if (module := getattr(owner, norm, None)) is None:
        return matrix
    gain = module.original_component.weight + (name in ONE_PLUS_GAIN)
    return matrix * gain if norm[0] in "qk" else centring(lm, matrix) * gain


def centring(lm, matrix):
    return matrix - matrix.mean(dim=-1, keepdim=True) if lm.cfg.normalization_type == "LN" else matrix


def dense(lm, name, layer, head, part):
    """One head's OV or QK matrix, from the stream to the stream."""
    block = lm.blocks[layer]
    read = through(lm, name, block, "ln1", torch.eye(32))
    attn = block.attn
    shared = head * len(attn.W_K) // 4
    if part == "OV":
        return centring(lm, through(lm, name, block, "ln1_post", read @ attn.W_V[shared] @ attn.W_O[head]))
    q, k = (read @ W.transpose(0, 1).flatten(1) for W in (attn.W_Q, attn.W_K))
    if name != "no norm before sublayers":
        q = q.unflatten(1, (-1, 8))
        k = k.unflatten(1, (-1, 8))
    q, k = (through(lm, name, attn, norm, x).reshape(32, -1, 8) for norm, x in (("q_norm", q), ("k_norm", k)))
    return q[:, head] @ k[:, shared].T


def copying(lm, name):
    found = probes.copying_scores(lm, relative_to="head").values[1, 3]
    inward = through(lm, name, lm, "embed_ln", lm.W_E)
    outward = through(lm, name, lm, "ln_final", torch.eye(32))
    eigenvalues = torch.linalg.eigvals((inward @ dense(lm, name, 1, 3, "OV") @ outward @ lm.W_U).double())
    return found, (eigenvalues.real.sum() / eigenvalues.abs().sum()).float()


def composition(lm, name):
    found = probes.composition_scores(lm, "k").select(writer="L0H1", reader="L1H3").values
    writes = dense(lm, name, 0, 1, "OV")
    reads = dense(lm, name, 1, 3, "QK").T
    return found, (writes @ reads).norm() / writes.norm() / reads.norm()


def readouts(lm, name):
    tokens = prompts(16)[0]
    scored = torch.arange(16) >= 8
    targets = torch.arange(16) % 2
    options = {"layers": 1, "positions": -1, "classifier": NearestCentroid()}
    found = probes.linear_readouts(lm, tokens, targets, scored=scored, **options).values[0, 0, 0]
    x = seen(lm, tokens, "blocks.1.hook_resid_post")[:, -1]
    return found, torch.tensor(NearestCentroid().fit(x[:8], targets[:8]).score(x[8:], targets[8:])).float()


PROBES = {
    "attention scores": attention,
    "patching the stream": stream_patching,
    "patching z": partial(patching, "z", "attn__hook_z"),
    "patching q": partial(patching, "q", "attn__hook_q"),
    "neurons": partial(patching, "neuron", "mlp__hook_post"),
    "steering and subspaces": directions,
    "ablation": ablation,
    "direct logit attribution": logit_attribution,
    "logit lens": lens,
    "paths": paths,
    "edges and circuits": edges,
    "integrated gradients": integrated_gradients,
    "copying scores": copying,
    "composition scores": composition,
    "read-outs": readouts,
}


@pytest.mark.parametrize("name", ARCHITECTURES | AWKWARD)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_every_probe_is_right_or_refuses(name):
    lm = build(name)
    refused = []
    for title, probe in PROBES.items():
        try:
            rtol = 0.05 if probe is integrated_gradients else 2e-3
            assert_close(*probe(lm, name), atol=5e-4, rtol=rtol, msg=lambda text, title=title: f"{title}: {text}")
        except probes.ProbeError:
            refused.append(title)
    row = {
        "model": type(lm.original_model).__name__.partition("For")[0].removesuffix("LMHeadModel"),
        "refused": refused,
    }
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    if os.environ.get("MECHICL_RECORD"):
        STORED.write_text(json.dumps(stored := stored | {name: row}, indent=1) + "\n")
    assert row == stored[name]
