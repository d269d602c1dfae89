import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mechicl
import probes
from mechicl.config import PRESETS, Config
from mechicl.model.cost import flops_per_step, parameters
from mechicl.model.recurrent import Recurrent
from mechicl.seeds import stream
from mechicl.training.options import Options
from mechicl.training.run import start


@pytest.mark.parametrize(
    ("architecture", "layers", "count"),
    [("transformer", 12, 831_479), ("transformer", 2, 331_639), ("lstm", 12, 627_959), ("lstm", 2, 297_719)],
)
def test_the_paper_s_parameter_counts(architecture, layers, count):
    assert parameters(Config(architecture=architecture, layers=layers), 1623) == count


@pytest.mark.parametrize("architecture", ["lstm", "rnn"])
@pytest.mark.parametrize("layers", [1, 2, 4, 12])
@pytest.mark.parametrize("matched", [False, True])
def test_the_counts_are_the_model_s_and_matched_ones_are_within_two_percent(architecture, layers, matched):
    config = Config(architecture=architecture, layers=layers, match_parameters=matched)
    count = 22_176 + sum(p.numel() for p in Recurrent(config, 1623, stream(0)).parameters() if p.requires_grad)
    assert count == parameters(config, 1623)
    assert (abs(count / parameters(Config(layers=layers), 1623) - 1) < 0.02) == matched


@torch.no_grad()
def test_the_flops_are_those_of_the_hooked_model(model):
    tokens = mechicl.sample_episodes(model, "bursty", model.config.batch_size).tokens
    with FlopCounterMode(display=False) as counter:
        model.query_logits(tokens)
    assert 3 * counter.get_total_flops() == flops_per_step(model.config, model.cfg.d_vocab)


@pytest.mark.parametrize("architecture", ["lstm", "rnn"])
@torch.no_grad()
def test_the_cells_follow_their_equations(architecture):
    model = Recurrent(Config(architecture=architecture, layers=2), 10, stream(0))
    vectors = torch.randn(3, 17, 64, generator=stream(1))
    below = vectors + model.W_pos
    for W_x, W_h, bias, _ in model.cells.all_weights:
        bias += 0.1
        state = torch.zeros(3, 64)
        cell = torch.zeros(3, 64)
        states = []
        for x in below.unbind(dim=1):
            total = x @ W_x.T + state @ W_h.T + bias
            if architecture == "lstm":
                write, forget, content, read = total.chunk(4, dim=1)
                cell = (forget + 1).sigmoid() * cell + write.sigmoid() * content.tanh()
            states.append(state := read.sigmoid() * cell.tanh() if architecture == "lstm" else total.relu())
        below = torch.stack(states, dim=1)
    torch.testing.assert_close(model.states(vectors), below, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "init", "std"),
    [("lstm", "paper", 0.8796 / 128**0.5), ("rnn", "paper", 0.8796 / 8), ("lstm", "quick", 1 / 8)],
)
def test_the_initial_scale_of_the_cells(architecture, init, std):
    cells = Recurrent(Config(architecture=architecture, layers=2, init=init), 10, stream(0)).cells
    found = [value.std().item() for name, value in cells.named_parameters() if "weight" in name]
    assert found == pytest.approx([std] * 4, rel=0.03)


@pytest.fixture(scope="module")
def lstm_run(tmp_path_factory):
    config = PRESETS["smoke"].override({"architecture": "lstm", "steps": 100, "eval_every": 100, "learning_rate": 0.01})
    return start(config, tmp_path_factory.mktemp("runs") / "lstm", Options(device="cpu")).path


@pytest.mark.slow
def test_a_recurrent_run_learns_and_can_be_evaluated(lstm_run, call):
    model = mechicl.load(lstm_run, data="glyphs")
    batch = mechicl.sample_episodes(model, "bursty", 256)
    logits = model(batch.tokens)
    assert (logits[:, -1].argmax(dim=1) == batch.labels[:, -1]).float().mean() > 0.35
    torch.testing.assert_close(
        model.forward_images(model.pixels(batch.tokens), batch.labels), logits, atol=0.02, rtol=0
    )
    assert call("evaluate", "--checkpoint", lstm_run, "--episodes", 16)[0] == 0


@pytest.mark.parametrize(
    "name", ["attention", "patch", "attribute", "circuit", "explain", "repair", "report", "export"]
)
def test_a_probing_command_refuses_it(lstm_run, call, name):
    status, _, err = call(name, "--checkpoint", lstm_run)
    assert status == 2 and "is a recurrent model (lstm), which has no attention" in err


def test_a_probing_function_refuses_it(lstm_run, unchecked):
    model = mechicl.load(lstm_run)
    pairs = mechicl.sample_pairs(model, "swap-labels", 4)
    for attempt in (
        lambda: mechicl.head_scores(model, pairs.clean, "induction"),
        lambda: model.run_with_cache(pairs.clean.tokens),
        lambda: probes.patch_activations(model, *pairs.arguments),
        lambda: probes.attribute_logits(model, pairs.clean.tokens, pairs.answers),
        lambda: probes.composition_scores(model, "k"),
        lambda: probes.copying_scores(model),
        lambda: probes.Graph.of(model, 17),
        lambda: mechicl.study_circuit(model),
        lambda: mechicl.explain_failure(model),
        lambda: mechicl.measure_repairs(model),
    ):
        with pytest.raises((mechicl.MechiclError, probes.ProbeError), match="attention"):
            attempt()
