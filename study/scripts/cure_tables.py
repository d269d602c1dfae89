"""The docs' tables of the cure that its sweep does not print. Run as a module, it measures the shared maps."""

import json

import torch
import torch.nn.functional as F

from mechicl.runs.folder import RunFolder
from mechicl.runs.loading import load
from mechicl.runs.storage import read_tensors
from mechicl.sweeps.tables import Tables
from study.scripts.results import RESULTS, Rows, read_result
from study.scripts.shared_map import shared_map

_MAPS = "shared-maps"
_BANDS = {"commonest": "ten commonest", "middle": "middle", "rarest": "100 rarest", "untrained": "never trained"}


def _study(name: str) -> Tables:
    return Tables.read(RESULTS / "cure").of(name)


def never_trained(*checkpoints: str) -> Rows:
    rows = [["checkpoint", "mean cosine of their output weights", "their mean bias", "trained labels: cosine", "bias"]]
    for name in checkpoints:
        folder = RunFolder.find(name)
        weights, trained = read_tensors(folder.model_file)[0], folder.read_config().classes
        cells = []
        for labels in (slice(trained, None), slice(trained)):
            units = F.normalize(weights["unembed.W_U"].T[labels].double())
            cosine = (units.sum(dim=0).square().sum() - len(units)) / (len(units) * (len(units) - 1))
            cells += [f"{cosine:z.2f}", f"{torch.mean(weights['unembed.b_U'][labels]):z.1f}"]
        rows.append([f"`{name}`", *cells])
    return rows


def shared_maps() -> Rows:
    keys = ["linear", "identity", *(f"alignment_{band}" for band in _BANDS)]
    body = [[f"`{name}`", *(f"{found[key]:z.2f}" for key in keys)] for name, found in read_result(_MAPS).items()]
    return [["checkpoint", "linear", "identity", *(f"alignment, {band}" for band in _BANDS.values())], *body]


def lasting() -> Rows:
    curve = _study("cure-long").curves.set_index("step")
    steps = curve.index[3::4]
    titles = {"icl_middle_full": "ICL, middle labels", "icl_rare_full": "ICL, 100 rarest labels"}
    titles |= {"iwl_common_full": "IWL, ten commonest", "iwl_rare_full": "IWL, the rest"}
    body = [[title, *(f"{curve[key][step]:.2f}" for step in steps)] for key, title in titles.items()]
    return [["step", *(f"{step:,}" for step in steps)], *body]


if __name__ == "__main__":
    maps = {name: shared_map(load(name)) for name in ("omniglot-tied", "omniglot-zipf-2l", "omniglot-paper-28")}
    (RESULTS / f"{_MAPS}.json").write_text(json.dumps(maps) + "\n", encoding="utf-8")
