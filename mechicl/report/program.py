"""The fitted program for the page, with how often it gives the model's answer."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechicl.model.hooked import HookedModel
from mechicl.report.arrays import Json, packed, packed_rows
from mechicl.seeds import stream
from mechicl.studies.program.equations import KEY, NUMBERS
from mechicl.studies.program.examples import episodes_of_all_ranks
from mechicl.studies.program.fitting import CONTEXTS, LEAST_CONTEXTS, fit_program
from mechicl.studies.program.program import Program, answers_of
from mechicl.studies.shared.intervals import Bootstrap, Estimate
from mechicl.studies.shared.scoring import Scored, score_episodes

_CONTEXTS_AN_EPISODE = 24


def fit_briefly(model: HookedModel, episodes: int, seed: int) -> Program:
    """At the default number of episodes, on a quarter of the usual contexts."""
    return fit_program(model, min(max(_CONTEXTS_AN_EPISODE * episodes, LEAST_CONTEXTS), CONTEXTS), seed)


def agreement(program: Program, n: int, seed: int) -> Estimate:
    """On held-out classes, under labels spread evenly in log rank."""
    model = program.model
    batch = episodes_of_all_ranks(model, n, seed, stream(seed, "program check", device=model.cfg.device))
    return Bootstrap(batch, model.sampler.layout, "icl", seed).mean(agrees(program, score_episodes(model, batch)))


def agrees(program: Program, scored: Scored) -> Bool[Tensor, " episode"]:
    return program.predict(scored.episodes.tokens) == answers_of(scored)


def program_data(program: Program, checked: Int[Tensor, "episode position"]) -> Json:
    """Its weights, and for the page's check, its logits of the first label and of the outside in some episodes."""
    terms = program.terms(checked)
    return {
        "weights": {name: packed(weight) for name, weight in program.equations.state_dict().items()},
        "table": packed_rows(program.table),
        "key": KEY,
        "numbers": NUMBERS,
        "expected": torch.stack([terms["logit"][:, 0], terms["outside"]], dim=1).tolist(),
    }
