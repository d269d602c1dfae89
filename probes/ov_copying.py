"""Whether a head copies, from the eigenvalues of its OV circuit (Elhage et al., 2021)."""

import torch
from jaxtyping import Integer
from torch import Tensor

from probes.core.checks import Model, ProbeError, check_choice, holds, is_integer, require_finite
from probes.core.layers import embeddings, weight_and_bias
from probes.core.model_facts import norm_of, refusal
from probes.core.modes import exact
from probes.core.result import Result
from probes.core.structure import require_unhooked_layers
from probes.core.weights import all_heads


@exact
def copying_scores(
    model: Model, tokens: Integer[Tensor, " token"] | None = None, *, relative_to: str = "model"
) -> Result:
    """The OV copying score: how much attending to a token raises its own logit above the others.

    It is the sum of the eigenvalues of ``W_E W_V W_O W_U``, over the sum of their sizes. So 0 is no copying, and a
    negative score lowers the token's logit. It does not count what earlier layers make of the token. The norms' gains
    are folded in, also after attention.

    Args:
        tokens: The token ids to score on. By default, the whole vocabulary.
        relative_to: ``model`` divides by the largest sum of sizes of any head, so only a strong head comes near 1.
            ``head`` divides by the head's own, as Elhage et al. (2021) do, which is near 1 for a faint copy too.

    Returns:
        A `Result` with the axes layer and head.

    Examples:
        >>> int(probes.copying_scores(model).values.amax(dim=1).argmax())
        1
    """
    check_choice("relative_to", relative_to, ("model", "head"))
    _, _, W_V, W_O = all_heads(model)
    for name in ("embed", "unembed"):
        require_unhooked_layers(getattr(model, name), name)
    W_U = weight_and_bias(model, "U")[0]
    W_E = embeddings(model)
    outputs = W_U.shape[1]
    if {W_E.shape[1], len(W_U)} != {W_O.shape[-1]} or hasattr(model, "mlm_head"):
        raise refusal(model, "This probe needs embeddings and output weights that meet the stream directly")
    if relative_to == "model":
        W_U = W_U - W_U.mean(dim=1, keepdim=True)
    if tokens is None and len(W_E) != outputs:
        raise ProbeError("This model's inputs and outputs differ in number: give the tokens that are both.")
    if tokens is not None:
        shared = min(outputs, len(W_E))
        flat = is_integer(tokens) and tokens.ndim == 1 and len(tokens)
        if not (flat and holds(((tokens := tokens.long()) >= 0) & (tokens < shared))):
            raise ProbeError(f"The tokens must be a flat tensor of integers from 0 to {shared - 1}.")
        W_E = W_E[tokens]
        W_U = W_U[:, tokens]
    W_E = norm_of(model, model, "embed_ln").after(W_E)
    W_U = norm_of(model, model, "ln_final").fold(W_U)[0]
    circuits = W_O @ (W_U @ W_E) @ W_V
    require_finite(model, circuits, "OV circuits")
    # Apple's GPUs have no eigvals.
    eigenvalues = torch.linalg.eigvals(circuits.cpu() if circuits.is_mps else circuits)
    sizes = eigenvalues.abs().sum(dim=1)
    scores = (
        (eigenvalues.real.sum(dim=1) / (sizes.max() if relative_to == "model" else sizes))
        .nan_to_num(0)
        .to(circuits.device)
    )
    scores = scores.view(model.cfg.n_layers, -1)
    axes = {"layer": list(range(scores.shape[0])), "head": list(range(scores.shape[1]))}
    return Result.exact("OV copying score", axes, scores)
