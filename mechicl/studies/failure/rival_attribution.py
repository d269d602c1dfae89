"""Direct logit attribution of the best rival, by where each part of the stream came from, and down to neurons."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.model.architecture import fold_norm
from mechicl.studies.failure.linearized_pass import LinearizedPass
from mechicl.studies.failure.names import Source
from mechicl.studies.shared.scoring import Values


class RivalAttribution(NamedTuple):
    """``sources`` add up to the logit. ``mlps`` add up to its part from MLPs, and so do ``reads``, by what they read.

    ``neurons`` splits each neuron's part in the same way. The neurons of all layers are numbered in one row.
    """

    sources: Values
    mlps: Values
    reads: Values
    neurons: Float[Tensor, "n source neuron"]


def attribute_rival(run: LinearizedPass) -> RivalAttribution:
    """A neuron's output is its input times a gate. With the gate held, its direct logit splits as its input does."""
    image = run.cache["hook_embed"][:, -1]
    other = (run.tokens == run.episodes.answers[:, 1:]).to(run.places)
    stream = image.new_zeros(len(image), len(Source) - 1, image.shape[1])
    stream[:, 2] = image
    stream[:, 3] = run.at(0, "hook_resid_pre")[:, -1] - image
    mlps = {}
    neurons = [image.new_zeros(len(image), len(Source), 0)]
    for layer in run.layers:
        right, wrong = (
            run.ov_output(layer, at, run.at(layer, "hook_resid_pre")).sum(dim=1) for at in (run.places, other)
        )
        stream[:, 0] += right
        stream[:, 1] += wrong
        stream[:, 3] += run.at(layer, "hook_attn_out")[:, -1] - right - wrong
        if not run.model.cfg.attn_only:
            neurons.append(_neuron_logits(run, layer, stream))
            mlps[f"L{layer}MLP"] = run.direct_logit(written := run.at(layer, "hook_mlp_out")[:, -1], run.rival)
            stream[:, 4] += written
    logits = [*(run.direct_logit(part, run.rival) for part in stream.unbind(dim=1)), run.biases[run.rival]]
    read = torch.cat(neurons, dim=2).sum(dim=2)
    # The MLPs' output biases belong to no neuron.
    read[:, -1] += logits[4] - read.sum(dim=1)
    return RivalAttribution(
        dict(zip(Source, logits, strict=True)), mlps, dict(zip(Source, read.T, strict=True)), torch.cat(neurons, dim=2)
    )


def _neuron_logits(
    run: LinearizedPass, layer: int, stream: Float[Tensor, "n part d_model"]
) -> Float[Tensor, "n source neuron"]:
    block: Any = run.model.blocks[layer]
    pre = run.at(layer, "mlp.hook_pre")[:, -1:]
    post = run.at(layer, "mlp.hook_post")[:, -1:]
    inputs = stream / run.at(layer, "ln2.hook_scale")[:, -1:] @ fold_norm(block.ln2.w, block.mlp.W_in)
    worth = run.weights[run.rival] @ block.mlp.W_out.T / run.scale[:, None]
    parts = inputs * torch.where(pre == 0, 0, post / pre)
    return torch.cat([parts, post - parts.sum(dim=1, keepdim=True)], dim=1) * worth[:, None]
