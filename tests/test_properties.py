"""What must hold for any settings, on examples that hypothesis draws from a fixed seed."""

import tempfile
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mechicl
import probes
from mechicl import MechiclError
from mechicl.config import Config
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.seeds import stream
from mechicl.task.images.characters import Characters
from mechicl.task.images.pixel_bank import first_ids, images_per_class
from mechicl.task.kinds import COUNTERFACTUALS, KINDS
from mechicl.task.layout import Layout
from mechicl.task.sampler import Sampler
from mechicl.training.inputs import RunInputs
from mechicl.training.trainer import Trainer

SHARES = st.sampled_from([0.0, 0.3, 1.0])
SEEDS = st.integers(0, 2**32 - 1)
CPU = torch.device("cpu")


@st.composite
def data_and_config(draw):
    """Noise for pictures, in classes of unequal size, and settings that fit them."""
    counts = torch.tensor(draw(st.lists(st.integers(7, 12), min_size=8, max_size=14)))
    pixels = torch.randint(256, (int(counts.sum()), 16, 16), generator=stream(0), dtype=torch.uint8)
    architecture = draw(st.sampled_from(["transformer", "lstm", "rnn"]))
    joint = draw(st.booleans())
    values = {
        "classes": st.integers(4, 32),
        "heldout_characters": st.integers(2, 4),
        "alpha": st.sampled_from([0.0, 0.2, 1.0, 10.0]),
        "labels_per_class": st.integers(1, 3),
        "exemplars": st.sampled_from([1, 7, 20]),
        "noise": st.sampled_from([0.0, 0.5]),
        "noise_draws": st.just(0) if joint else st.integers(0, 2),
        "supports": st.sampled_from([0, 0, 1, 2, 3, 4]),
        "cycle_ranks": st.booleans(),
        "match_parameters": st.just(False) if architecture == "transformer" else st.booleans(),
        "layers": st.integers(1, 3),
        "pairs": st.sampled_from([8, 8, 2, 3, 5, 12]),
        "d_model": st.sampled_from([64, 9, 24]),
        "heads": st.sampled_from([1, 1, 8]),
        "mlp_width": st.sampled_from([0, 7]),
        "init": st.sampled_from(["quick", "paper"]),
        "seed": SEEDS,
    } | dict.fromkeys(("p_bursty", "p_repeat", "p_relabel"), SHARES)
    fixed = {"architecture": architecture, "joint": joint, "image_size": 16, "encoder_steps": 0, "batch_size": 2}
    try:
        config = Config(**fixed, **draw(st.fixed_dictionaries(values)))
    except MechiclError:
        assume(False)
    return (pixels, counts, "noise"), config


@settings(max_examples=150)
@given(data_and_config(), st.sampled_from([*KINDS, "training"]))
def test_any_valid_config_gives_well_formed_episodes(drawn, kind):
    characters = Characters(*drawn[0])
    config = drawn[1]
    layout = Layout.plan(config, len(characters.counts))
    counts = images_per_class(characters, layout, config)
    sampler = Sampler(layout, counts, config)
    rng = stream(config.seed)
    if kind == "training":
        batch = sampler.mixture(32, rng, config.p_bursty, config.p_repeat, config.p_relabel)
    else:
        batch = sampler.sample(kind, 32, rng)
    pairs = config.pairs
    assert (batch.tokens.shape, batch.classes.shape, batch.labels.shape) == (
        (32, 2 * pairs + 1),
        *[(32, pairs + 1)] * 2,
    )
    assert batch.tokens[:, 1::2].equal(batch.labels[:, :-1])
    assert ((batch.labels >= 0) & (batch.labels < layout.trained_labels)).all()
    exemplar = batch.tokens[:, ::2] - layout.labels - first_ids(counts)[batch.classes]
    assert ((exemplar >= 0) & (exemplar < counts[batch.classes])).all()
    assert ((batch.classes >= layout.trained) == (kind == "icl")).all()
    matches, shown = ((ids[:, :-1] == ids[:, -1:]).sum(dim=1) for ids in (batch.classes, batch.labels))
    if kind == "bursty":
        assert (matches == config.supports).all() if config.supports else (matches >= min(3, pairs // 2)).all()
    elif kind not in ("non_bursty", "training"):
        assert (matches == shown * (kind != "label_only")).all()
        assert ((shown == 0) if kind == "iwl" else (2 * shown - pairs).abs() <= pairs % 2).all()


@settings(max_examples=8)
@given(data_and_config())
def test_saving_and_loading_round_trips(drawn):
    characters = Characters(*drawn[0])
    config = drawn[1]
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(Path(path))
        images = RunInputs(config, characters).prepare(CPU)
        trainer = Trainer(config, images, CPU)
        trainer.advance()
        folder.write_config(config), images.save(folder.images_file)
        trainer.save_weights(folder.model_file), trainer.save_state(folder.state_file, 0.0)
        model = mechicl.load(path)
        restored = Trainer(config, StoredImages.load(folder.images_file), CPU)
        restored.restore(folder.state_file)
    assert model.config == config
    batch = mechicl.sample_episodes(model, "bursty", 3)
    with torch.no_grad():
        expected = trainer.network.transformer(model.token_vectors(batch.tokens[:, ::2]), batch.labels)
        assert_close(model.query_logits(batch.tokens), expected, atol=1e-4, rtol=0)
    trainer.advance(), restored.advance()
    assert_close(restored.network.state_dict(), trainer.network.state_dict(), atol=0, rtol=0)


def test_the_stored_config_has_every_setting(smoke_run):
    assert all(f'"{setting.name}"' in (smoke_run / "config.json").read_text() for setting in fields(Config))


@pytest.fixture(scope="module")
def trained():
    return mechicl.load("omniglot-zipf-2l")


def pairs_of(model, data):
    name, size, seed = data.draw(st.tuples(st.sampled_from(list(COUNTERFACTUALS)), st.integers(2, 7), SEEDS))
    return mechicl.sample_pairs(model, name, size, seed=seed, label_ranks=(800, 1200))


@torch.no_grad()
def logit_difference(model, episodes, answers):
    right, wrong = model.query_logits(episodes.tokens).gather(1, answers).unbind(dim=1)
    return (right - wrong).mean()


@settings(max_examples=15)
@given(st.data(), st.sampled_from(["fast", "plain"]))
def test_patching_everything_gives_the_clean_run_and_nothing_the_counterfactual(trained, data, method):
    pairs = pairs_of(trained, data)
    graph = probes.Graph.of(trained, 17)
    clean, corrupt = (logit_difference(trained, side, pairs.answers) for side in (pairs.clean, pairs.corrupt))
    circuits = {"everything": graph.exists, "nothing": torch.zeros_like(graph.exists)}
    edges = probes.patch_edges(trained, *pairs.arguments, graph, circuits, normalize=False)
    assert_close(edges.values, torch.stack([clean, corrupt]), atol=1e-3, rtol=0)
    whole = probes.patch_activations(trained, *pairs.arguments, "resid_pre", by_position=False, method=method)
    assert_close(whole.values, clean.expand(2), atol=1e-3, rtol=0)
    single = probes.patch_activations(trained, *pairs.arguments, "resid_pre", layers=0, method=method).values[0]
    unchanged = single[(pairs.clean.tokens == pairs.corrupt.tokens).all(dim=0)]
    assert_close(unchanged, corrupt.expand_as(unchanged), atol=1e-3, rtol=0)


PROBES = {
    "patch_activations": lambda pairs: (*pairs.arguments, "z"),
    "patch_paths": lambda pairs: pairs.arguments,
    "attribute_edges": lambda pairs: pairs.arguments,
    "ablate": lambda pairs: (pairs.clean.tokens, pairs.answers, ["L1H0", "L0MLP"]),
    "attribute_logits": lambda pairs: (pairs.clean.tokens, pairs.answers),
    "steer": lambda pairs: (pairs.clean.tokens, pairs.answers, "blocks.1.hook_resid_pre", torch.arange(64.0) / 64),
    "patch_subspace": lambda pairs: (*pairs.arguments, "blocks.1.hook_resid_mid", torch.eye(64)[:, :8]),
    "logit_lens": lambda pairs: (pairs.clean.tokens, pairs.answers),
    "attention_scores": lambda pairs: (pairs.clean.tokens, torch.eye(17, dtype=torch.bool)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBES)
@settings(max_examples=5)
@given(data=st.data(), batch_size=st.integers(1, 4))
def test_results_do_not_depend_on_the_batch_size(trained, name, data, batch_size):
    arguments = PROBES[name](pairs_of(trained, data))
    whole, split = (getattr(probes, name)(trained, *arguments, batch_size=size) for size in (64, batch_size))
    for part in ("values", "low", "high"):
        assert_close(getattr(split, part), getattr(whole, part), atol=2e-3, rtol=0, equal_nan=True)
