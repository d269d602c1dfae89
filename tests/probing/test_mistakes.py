"""Mistaken arguments get a message, and what would be silently wrong is right, refused or warned of."""

import pytest
import torch
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from tiny_models import build, prompts
from torch.testing import assert_close

import mechicl
import probes


def one_group(lm, length):
    return probes.Graph.of(lm, length, {"all": torch.ones(length, dtype=torch.bool)})


@pytest.fixture(scope="module")
def circuit():
    lm = build("classic")
    return probes.find_circuit(lm, *(part[:1] for part in prompts()), one_group(lm, 5), max_edges=40, trials=0)


@torch.no_grad()
def test_one_logit_is_measured_from_the_mean_of_all(model, unrelated):
    tokens = unrelated[0]
    right = unrelated[2][:, 0]
    before = probes.attribute_logits(model, tokens, right)
    model.W_U += torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
    model.b_U += 1000
    after = probes.attribute_logits(model, tokens, right)
    logits = model.query_logits(tokens)
    assert after.quantity == "centred logit"
    assert_close(after.values, before.values, atol=1e-3, rtol=0)
    assert_close(after.values.sum(), (logits[range(5), right] - logits.mean(dim=1)).mean(), atol=1e-3, rtol=0)


def test_mistaken_arguments_are_named(circuit, unchecked):
    lm = build("classic")
    clean, corrupt, answers = prompts()
    paired = lm, clean, corrupt, answers

    def readout(classifier):
        return probes.linear_readouts(lm, clean, torch.arange(4) // 2, classifier=classifier)

    for call, message in [
        (lambda: readout(Ridge()), "not a classifier"),
        (lambda: readout(make_pipeline(Ridge())), "not a classifier"),
        (lambda: readout(LogisticRegression), r"write LogisticRegression\(\)"),
        (lambda: probes.patch_activations(*paired, metric="kl", corrupt_answers=answers), "reads no answers"),
        (lambda: probes.patch_activations(*paired, metric=lambda logits: logits[:, 0]), r"\(logits, answers\)"),
        (lambda: probes.find_circuit(*paired, keep="0.9"), "give a number"),
        (lambda: circuit.plot(roles=["L0H1"]), "maps each role"),
    ]:
        with pytest.raises(probes.ProbeError, match=message):
            call()
    for call, message in [
        (lambda: mechicl.load(None), "None names no checkpoint"),
        (lambda: mechicl.explain_failure(lm), "given a TransformerBridge: open one with mechicl.load"),
        (lambda: mechicl.measure_accuracy(lm), "given a TransformerBridge"),
    ]:
        with pytest.raises(mechicl.MechiclError, match=message):
            call()


def test_a_figure_is_written_whole_or_not_at_all_and_a_pdf_has_no_type_3_fonts(tmp_path, monkeypatch):
    def fail(path, **_):
        path.write_bytes(b"half")
        raise OSError("the disk is full")

    (figure := Figure()).suptitle("text")
    probes.save_figure(figure, path := tmp_path / "figure.pdf")
    assert b"/FontFile2" in (whole := path.read_bytes()) and b"/Type3" not in whole
    monkeypatch.setattr(figure, "savefig", fail)
    with pytest.raises(OSError, match="full"):
        probes.save_figure(figure, path)
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]
