"""All that the page needs to run the model, or the reason why it cannot."""

import json
from dataclasses import asdict, dataclass

import torch

from mechicl.errors import MechiclError
from mechicl.model.embedding import FIRST_ADDED
from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from mechicl.report import network
from mechicl.report.account import causes_by_band, main_causes
from mechicl.report.arrays import Json, packed
from mechicl.report.experiments import LEAST_EFFECT, Experiment, run_experiments
from mechicl.report.gallery import gallery, slider_stops
from mechicl.report.heads import describe_heads, mean_outputs
from mechicl.report.program import agreement, fit_briefly, program_data
from mechicl.studies.failure.result import Explanation
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.shared.reference import Reference
from mechicl.task.layout import band_name
from probes import exact

MOST_BYTES = 14_000_000
"""Of the data, which leaves a megabyte of the page's 15 for the rest."""
MOST_PRODUCTS = 40_000_000
"""In one pass. The paper's 12 layers need 11 million, and a change with a patch takes two passes."""


@dataclass(frozen=True)
class Lab:
    experiments: dict[str, Experiment]
    agreement: Estimate | None
    """The program's with the model, if there is one."""
    data: Json


class CannotRun(MechiclError):
    """The page can describe this model, but not run it."""


@torch.no_grad()
@exact
def build_lab(model: HookedModel, explanation: Explanation, seed: int, with_program: bool) -> Lab:
    """Heads are described on the episodes of ``seed``, and the experiments run on those of the next."""
    _check_speed(model)
    layout = model.sampler.layout
    episodes = explanation.episodes
    usual = next(ranks for ranks in layout.label_bands() if band_name(ranks) == explanation.reference_band)
    reference = Reference(model, seed, usual)
    found_on = reference.episodes
    heads = describe_heads(model, explanation, found_on)
    means = mean_outputs(model, found_on)
    program = fit_briefly(model, episodes, seed) if with_program else None
    with progress("Running the guided experiments", None):
        experiments = run_experiments(reference, main_causes(explanation), heads, means, program, episodes)
    stages = [stage for each in experiments.values() for stage in (each.before, each.after)]
    shown = found_on.tokens.new_tensor([stage.tokens for stage in stages])
    stops = slider_stops(model, shown)
    checked = shown[[0, 1, -1]]
    data = {
        "trainedLabels": layout.trained_labels,
        "labelsPerClass": layout.labels_per_class,
        "firstDrawn": FIRST_ADDED,
        "padSize": network.PAD_SIZE,
        "episodes": episodes,
        "leastEffect": LEAST_EFFECT,
        "stops": stops,
        "heads": [asdict(head) for head in heads],
        "means": [packed(layer) for layer in means],
        "experiments": {name: asdict(each) for name, each in experiments.items()},
        "gallery": gallery(model, shown, stops),
        "transformer": network.transformer(model),
        "encoder": network.encoder(model),
        "expected": network.expected(model, checked),
        "causes": causes_by_band(explanation),
        "program": program and program_data(program, checked),
    }
    if (size := len(json.dumps(data))) > MOST_BYTES:
        raise CannotRun(
            f"Its weights and images would take {size / 1e6:.1f} MB, and a page holds {MOST_BYTES / 1e6:g}."
        )
    return Lab(experiments, agreement(program, episodes, seed + 1) if program else None, data)


def _check_speed(model: HookedModel) -> None:
    cfg = model.cfg
    attention = 2 * cfg.n_layers * cfg.n_ctx * cfg.d_model
    products = cfg.n_ctx * (cfg.n_params + attention) + model.W_U.numel()
    if products > MOST_PRODUCTS:
        raise CannotRun(
            f"One pass takes {products / 1e6:.0f} million products, and a browser keeps up with "
            f"{MOST_PRODUCTS / 1e6:g} million."
        )
