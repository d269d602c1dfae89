"""A whole run through the model's hooks, with the activations that edges and paths start from."""

from jaxtyping import Float, Int
from torch import Tensor

from probes.backends.paired_runs import Trace
from probes.core.checks import Model
from probes.core.model_facts import has_mlps
from probes.core.running import watch
from probes.core.sites import SITES


def trace_run(
    model: Model, tokens: Int[Tensor, "episode position"], at: Tensor | None = None
) -> tuple[Float[Tensor, "row output"], Trace]:
    sites = ["resid_pre", "z", "attn_out", *(["mlp_out"] if has_mlps(model) else [])]
    names = [{site: SITES[site].hook_name(layer) for site in sites} for layer in range(model.cfg.n_layers)]
    names[-1]["resid_post"] = SITES["resid_post"].hook_name(len(names) - 1)
    logits, cache = watch(model, tokens, [name for layer in names for name in layer.values()], at=at)
    trace = [{site: cache[name].transpose(0, 1) for site, name in layer.items()} for layer in names]
    for layer in trace:
        layer["resid_mid"] = layer["resid_pre"] + layer.pop("attn_out")
    return logits, trace
