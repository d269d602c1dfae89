"""Interpretability probes for any Transformer with TransformerLens's names.

A probe takes a model in evaluation mode and tensors, measures at the last real token or ``at`` others, and
returns a `Result`. It gives right values or raises `ProbeError`. A `Task`, or mechicl's pairs, may stand for the
tokens, the counterfactuals, the answers and the mask.
The names in ``__all__`` are the public interface.

Shared arguments:
    model: A model with TransformerLens's names, in evaluation mode.
    tokens: The prompts, ``[episode, position]``.
    clean_tokens: The prompts, ``[episode, position]``.
    corrupt_tokens: The counterfactual of each prompt, in the same shape.
    answers: The right output and the wrong one for each episode, ``[episode, 2]``, or whatever else the metric reads.
    corrupt_answers: The counterfactuals' own answers, if they differ. Each run is then scored on its own, and a patched
        run on those of the run patched into. That suits a patch which leaves the answer what it was, such as of a
        pattern or a scale. Normalised, one that brings the other answer goes far below 0. ``kl`` reads no answers, and
        refuses them.
    metric: ``logit_diff``, ``margin``, ``log_prob``, ``kl``, ``two_choice``, ``accuracy`` or ``accuracy_any``; or a
        function of ``(logits, answers)`` that gives a value for each episode.
    at: Where to measure, as a mask ``[episode, position]`` or a list of positions. An episode's value is then its mean
        over those positions, and answers are ``[episode, position, ...]``. By default, the last real token.
    direction: ``denoise`` puts a clean activation into the corrupt run, and ``noise`` a corrupt one into the clean run.
    normalize: Whether to scale the metric so that 0 is the run patched into, and 1 the run patched from.
    method: ``fast`` runs from the weights, and ``plain`` through the hooks. ``auto`` takes the first for a model whose
        structure it knows.
    attention_mask: 1 for a real token and 0 for padding, on either side.
    batch_size: Episodes to run at once. By default, as many as suit the device.
    generator: The source of randomness, a ``torch.Generator``. By default, one of a fixed seed.
    keep_episodes: Whether to keep each episode's values, in ``per_episode``.
"""

from probes.ablation import ablate, ablation_curve
from probes.activation_patching import patch_activations
from probes.attention import attention_scores
from probes.attention_attribution import attribute_attention
from probes.causal_scrubbing import scrub
from probes.circuits.circuit import Circuit
from probes.circuits.edge_attribution_patching import attribute_edges
from probes.circuits.edge_patching import patch_edges
from probes.circuits.evaluation import check_circuit
from probes.circuits.graph import Edge, Graph
from probes.circuits.ranking import EdgeRanking, rank_edges
from probes.circuits.scrutiny import CircuitTests
from probes.circuits.search import find_circuit
from probes.composition import composition_scores
from probes.copying.explanation import CopyingExplanation, explain_copying
from probes.copying.forecast import forecast_copying
from probes.copying.measure import measure_copying
from probes.copying.prompts import copying_prompts
from probes.copying.repair import repair_copying
from probes.core.averaging import average
from probes.core.checks import ProbeError
from probes.core.intervals import student_interval, wilson_interval
from probes.core.loading import load_model
from probes.core.modes import exact
from probes.core.moments import NoGap
from probes.core.prompts import Batch, Prompts
from probes.core.recording import last_logits, record
from probes.core.result import Result, save_figure
from probes.direct_logit_attribution import attribute_logits, logit_parts
from probes.directions import patch_subspace, steer
from probes.integrated_gradients import attribute_inputs, attribute_tokens
from probes.lens import logit_lens
from probes.linear_probing import linear_readouts
from probes.ov_copying import copying_scores
from probes.path_patching import patch_paths
from probes.shapley import shapley_values
from probes.storage import load
from probes.tasks.files import read_task_file
from probes.tasks.function_vectors import FunctionVector, function_vector
from probes.tasks.generation import generate
from probes.tasks.task import Task

__all__ = [
    "Batch",
    "Circuit",
    "CircuitTests",
    "CopyingExplanation",
    "Edge",
    "EdgeRanking",
    "FunctionVector",
    "Graph",
    "NoGap",
    "ProbeError",
    "Prompts",
    "Result",
    "Task",
    "ablate",
    "ablation_curve",
    "attention_scores",
    "attribute_attention",
    "attribute_edges",
    "attribute_inputs",
    "attribute_logits",
    "attribute_tokens",
    "average",
    "check_circuit",
    "composition_scores",
    "copying_prompts",
    "copying_scores",
    "exact",
    "explain_copying",
    "find_circuit",
    "forecast_copying",
    "function_vector",
    "generate",
    "last_logits",
    "linear_readouts",
    "load",
    "load_model",
    "logit_lens",
    "logit_parts",
    "measure_copying",
    "patch_activations",
    "patch_edges",
    "patch_paths",
    "patch_subspace",
    "rank_edges",
    "read_task_file",
    "record",
    "repair_copying",
    "save_figure",
    "scrub",
    "shapley_values",
    "steer",
    "student_interval",
    "wilson_interval",
]
