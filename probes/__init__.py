"""Interpretability probes for any Transformer with TransformerLens's names.

A probe takes a model in evaluation mode and tensors, measures at the last real token or ``at`` others, and
returns a `Result`. It gives right values or raises `ProbeError`.
The names in ``__all__`` are the public interface.
"""

from probes.ablation import ablate, ablation_curve
from probes.activation_patching import patch_activations
from probes.attention import attention_scores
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
from probes.core.result import Result, save_figure
from probes.core.running import last_logits, record
from probes.direct_logit_attribution import attribute_logits, logit_parts
from probes.directions import patch_subspace, steer
from probes.integrated_gradients import attribute_inputs, attribute_tokens
from probes.lens import logit_lens
from probes.linear_probing import linear_readouts
from probes.ov_copying import copying_scores
from probes.path_patching import patch_paths
from probes.shapley import shapley_values

__all__ = [
    "Batch",
    "Circuit",
    "CircuitTests",
    "CopyingExplanation",
    "Edge",
    "EdgeRanking",
    "Graph",
    "NoGap",
    "ProbeError",
    "Prompts",
    "Result",
    "ablate",
    "ablation_curve",
    "attention_scores",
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
    "last_logits",
    "linear_readouts",
    "load_model",
    "logit_lens",
    "logit_parts",
    "measure_copying",
    "patch_activations",
    "patch_edges",
    "patch_paths",
    "patch_subspace",
    "rank_edges",
    "record",
    "repair_copying",
    "save_figure",
    "shapley_values",
    "steer",
    "student_interval",
    "wilson_interval",
]
