import json

import pytest
import torch

import probes
from probes.core.moments import Mean


def test_frames_json_and_selection(model, unrelated):
    result = probes.patch_activations(model, *unrelated, "z", layers=[2, 0])
    frame = result.to_frame()
    content = json.loads(result.to_json())
    assert list(frame.columns) == ["layer", "head", "value", "low", "high"]
    row = frame.query("layer == 2 and head == 5").iloc[0]
    assert row["value"] == content["values"][1][5] == result.select(layer=2, head=5).values.item()
    assert content["axes"]["layer"] == [0, 2] and content["format"] == 1
    with pytest.raises(probes.ProbeError, match="use one of 0, 2"):
        result.select(layer=1)


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
@pytest.mark.parametrize(
    "axes", [(), ("component",), ("group", "size"), ("layer", "head"), ("layer", "position", "head")]
)
def test_results_of_any_rank_plot(tmp_path, suffix, start, axes):
    result = probes.Result.exact("x", {name: [0, 1] for name in axes}, torch.rand([2] * len(axes)))
    result.plot(tmp_path / f"figure.{suffix}")
    assert (tmp_path / f"figure.{suffix}").read_bytes().startswith(start)


def test_a_label_is_never_a_formula(tmp_path):
    for axes in ({"circuit": [r"$\mine$"]}, {"circuit": [r"$\mine$"], "head": [0]}):
        probes.Result.exact("x", axes, torch.ones([1] * len(axes))).plot(tmp_path / "figure.png")
        assert (tmp_path / "figure.png").stat().st_size > 1000


def test_intervals_cover_the_truth_95_times_in_100():
    rng = torch.Generator().manual_seed(0)
    plain = Mean()
    ratio = []
    for _ in range(3):
        plain.add(1000 + torch.randn(4000, 3, generator=rng))
    result = plain.result("", {})
    assert ((result.low < 1000) & (result.high > 1000)).float().mean() == pytest.approx(0.95, abs=0.015)
    for _ in range(600):
        gap = 2 + torch.randn(60, generator=rng)
        mean = Mean()
        for part in gap.split(25):
            mean.add(0.7 * part + 0.1 * torch.randn(len(part), generator=rng), part)
        result = mean.ratio("", {})
        ratio.append(bool(result.low < 0.7 < result.high))
    assert sum(ratio) / 600 == pytest.approx(0.95, abs=0.03)
