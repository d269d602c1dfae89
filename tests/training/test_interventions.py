"""Freezing, weight decay and clamps, as runs carry them out."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import mechicl
from mechicl import MechiclError
from mechicl.config import Config
from mechicl.runs.folder import RunFolder
from mechicl.runs.matching import read_matching
from mechicl.training.trainer import Trainer, learning_rate

EXACT = {"atol": 0, "rtol": 0}
CPU = torch.device("cpu")


def folder_of(model):
    return RunFolder.find(model.cfg.model_name)


def rows(model):
    return [row | {"seconds": 0} for row in folder_of(model).read_metrics()]


def moved(model):
    """The weights that training changed. One of attention's has an entry for each head."""
    before = mechicl.load(model.cfg.model_name, step=0).state_dict()
    found = {}
    for name, after in model.state_dict().items():
        by_head = ".attn." in name and not name.endswith("b_O")
        parts = {f"{name}/{head}": (after[head], before[name][head]) for head in range(3)} if by_head else {}
        found |= parts or {name: (after, before[name])}
    return {name for name, (after, before) in found.items() if not after.equal(before)}


def previous_token(pattern, hook):
    ideal = torch.eye(pattern.shape[-1]).roll(-1, dims=1).tril()
    ideal[0, 0] = 1
    return torch.cat([ideal.expand_as(pattern[:, :1]), pattern[:, 1:]], dim=1)


def match(pattern, hook):
    """At the query alone, which is all that counts in the last layer."""
    own = hook.ctx["classes"][:, :-1] == hook.ctx["classes"][:, -1:]
    pattern, ideal = pattern.clone(), torch.zeros_like(pattern[:, 0, -1])
    ideal[:, 1::2] = own / own.sum(dim=1, keepdim=True).clamp(min=1)
    pattern[:, 0, -1] = torch.where(own.any(dim=1, keepdim=True), ideal, pattern[:, 0, -1].clone())
    return pattern


FUNCTIONS = {"blocks.0.attn.hook_pattern": previous_token, "blocks.1.attn.hook_pattern": match}


def test_what_is_frozen_stays_to_the_bit_even_under_decay_and_all_else_trains(tiny):
    everything = moved(tiny())
    found = moved(tiny(freeze="W_U,L0,L1H2,L1MLP.W_out", weight_decay=0.5))
    frozen = {name for name in everything if name.startswith("blocks.0.") or name.endswith(("/2", "W_U", "W_out"))}
    assert len(frozen) > 30 and everything - found == frozen


def test_a_recurrent_layer_freezes_too(tiny):
    model = tiny(architecture="lstm", freeze="W_E,L1")
    assert {name.rpartition(".")[2] for name in moved(model)} == {
        "weight_ih_l0",
        "weight_hh_l0",
        "bias_ih_l0",
        "w_final",
        "b_final",
        "W_U",
        "b_U",
    }


@pytest.mark.parametrize(
    ("decay_on", "names"), [("", ".W_"), ("MLP", "mlp.W_"), ("L0,b_U", ("0.attn.W", "0.mlp.W", "b_U"))]
)
def test_weight_decay_is_adam_w_on_the_named_matrices(tiny, decay_on, names):
    found = tiny(weight_decay=30, decay_on=decay_on)
    model = mechicl.load(found.cfg.model_name, step=0)
    trainer = Trainer(*read_matching(folder_of(found)), CPU)
    weights = {name: p for name, p in model.named_parameters() if not name.startswith("encoder") and "b_K" not in name}
    decays = {name: any(part in name for part in np.atleast_1d(names)) for name in weights}
    optimizer = torch.optim.AdamW([{"params": [weights[name]], "weight_decay": 30 * decays[name]} for name in weights])
    for step, batch in enumerate(trainer.draw(0).split(8)[:4], 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(found.config, step)
        optimizer.zero_grad()
        F.cross_entropy(model(batch.tokens)[:, -1], batch.labels[:, -1]).backward()
        optimizer.step()
    assert_close({name: found.get_parameter(name) for name in weights}, weights, atol=1e-4, rtol=0)


def test_one_head_decays_alone(tiny):
    plain, decayed = (tiny(steps=1, weight_decay=strength, decay_on="L1H1") for strength in (0, 30))
    assert (plain.W_V != decayed.W_V).flatten(2).all(dim=2).tolist() == [[False] * 3, [False, True, False]]


def test_lists_and_numbers_mean_the_same_however_they_are_written():
    clean = Config(freeze="W_U,L0,L1H3", clamp="previous-token,match:L1H2", alpha=0.1, steps=1000, joint=True)
    numbers = {"alpha": np.float32(0.1), "steps": np.int64(1000), "joint": np.True_}
    for freeze in (" L1H3, W_U ,L0,", ["l0", "W_U", "L1H3", "L0"], ("W_U, L0", "L1H3"), np.array(["L0+W_U", "L1H3"])):
        assert repr(Config(freeze=freeze, clamp=["match:l1h2", "previous_token"], **numbers)) == repr(clean)
    assert repr(Config(freeze=None, clamp="none", decay_on=[], steps=4.5e3)) == repr(Config())


def test_functions_train_as_the_named_clamps_that_they_spell_out(tiny):
    named = tiny(clamp="previous-token,match")
    spelled = tiny(clamp=FUNCTIONS)
    assert rows(spelled) == [pytest.approx(row, abs=1e-3) for row in rows(named)]
    assert rows(named)[0]["induction"] == pytest.approx(1) == rows(named)[0]["previous_token"]
    tokens = mechicl.sample_episodes(named, "bursty", 8).tokens
    assert_close(spelled.query_logits(tokens), named.query_logits(tokens), atol=1e-3, rtol=0)
    with pytest.raises(MechiclError, match="clamps=False"):
        mechicl.load(spelled.cfg.model_name)
    bare = mechicl.load(spelled.cfg.model_name, clamps=False)
    assert_close(bare(tokens), mechicl.load(named.cfg.model_name, clamps=False)(tokens), atol=1e-3, rtol=0)
    assert not bare.query_logits(tokens).allclose(named.query_logits(tokens), atol=0.01)


@pytest.mark.parametrize("clamp", ["previous-token,match:L1H1,copy", FUNCTIONS], ids=["named", "functions"])
def test_a_run_with_every_intervention_resumes_exactly(tiny, tmp_path, call, clamp):
    settings = {"clamp": clamp, "freeze": "W_U,L0H1", "weight_decay": 1.0}
    alone = tiny(**settings)
    assert tiny(tmp_path / "cut", max_minutes=1e-9, **settings).steps_trained == 1
    status, _, err = call("train", "--resume", "cut", "--device", "cpu", "--max-minutes", 1e-9)
    assert (status == 2 and "resume=True" in err) if clamp is FUNCTIONS else status == 0
    resumed = tiny(tmp_path / "cut", resume=True, **settings)
    assert_close(resumed.state_dict(), alone.state_dict(), **EXACT)
    assert rows(resumed) == rows(alone)


COMPILE = """
import sys, torch
from mechicl.runs.folder import RunFolder
from mechicl.runs.matching import read_matching
from mechicl.training.trainer import Trainer

trainer = Trainer(*read_matching(RunFolder.find(sys.argv[1])), torch.device("cpu"))
network, batch = trainer.network, trainer.draw(0)[:4]
inputs = network.fetch(batch.tokens, torch.Generator()), batch.labels, batch.classes
torch.testing.assert_close(torch.compile(network.loss, fullgraph=True, backend="eager")(*inputs), network.loss(*inputs))
"""


@pytest.mark.slow
def test_a_clamped_step_compiles_as_one_graph(tiny):
    """In a process of its own, as the compiler cannot trace the checks of shapes."""
    run = tiny(clamp="previous-token,match:L0H1,copy").cfg.model_name
    subprocess.run([sys.executable, "-c", COMPILE, run], check=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clamp": {"blocks.2.hook_resid_pre": match}}, "no hook point"),
        ({"clamp": {"hook_embed": lambda x, hook: x[0]}}, r"return a tensor of \[8, 11, 18\]"),
        ({"clamp": match}, "with its hook point"),
        ({"clamp": FUNCTIONS, "architecture": "rnn"}, "no hook points"),
        ({"evaluations": {"icl_middle_full": len}}, "another name"),
        ({"evaluations": [len]}, "maps names to functions"),
        ({"freeze": 3}, "wrong type"),
        ({"head": 4}, "the nearest is 'heads'"),
        ({"preset": "huge"}, "no preset"),
    ],
)
def test_a_mistake_in_python_is_refused_before_any_work(tiny, tmp_path, unchecked, settings, message):
    with pytest.raises(MechiclError, match=message):
        tiny(tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_a_clamp_may_write_in_place_and_draw_at_random(tiny):
    def in_place(pattern, hook):
        pattern[:, 0] = torch.rand_like(pattern[:, 0])

    first, second = (tiny(clamp={"blocks.0.attn.hook_pattern": in_place}).state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not torch.equal(first["unembed.W_U"], tiny().W_U)


@pytest.mark.parametrize(("freeze", "decay_on"), [("L1", "L1MLP"), ("ATTN", "L0H1.W_O"), ("L0H1", "L0H1.W_Q")])
def test_decay_inside_a_frozen_part_is_refused_and_around_it_is_not(freeze, decay_on):
    with pytest.raises(mechicl.MechiclError, match="frozen"):
        Config(freeze=freeze, decay_on=decay_on, weight_decay=1.0)
    assert Config(freeze=decay_on, decay_on=freeze, weight_decay=1.0).decay_on == freeze


def test_patching_names_the_query_at_any_length(tiny, call):
    said = call("patch", "--checkpoint", tiny(pairs=2).cfg.model_name, "--site", "resid_pre", "--episodes", 4)[1]
    assert "4 query" in said and "4 image" not in said


def test_a_model_whose_code_was_changed_is_not_saved(tiny, tmp_path):
    model = tiny()
    model.blocks[0].mlp.forward = torch.zeros_like
    with pytest.raises(mechicl.MechiclError, match="weights only"):
        mechicl.save(model, tmp_path / "saved")
