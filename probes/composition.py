"""Q-, K- and V-composition: whether one head reads what another writes (Elhage et al., 2021)."""

import torch
from einops import einsum

from probes.core.checks import Model, check_choice
from probes.core.modes import exact
from probes.core.result import Result
from probes.core.sites import head_names
from probes.core.weights import all_heads


@exact
def composition_scores(model: Model, into: str) -> Result:
    """Q-, K- or V-composition (Elhage et al., 2021): how much of an earlier head's output a later head reads.

    It is ``|AB| / (|A| |B|)`` in the Frobenius norm, for the writer's OV matrix and the reader's QK or OV matrix. The
    norms' gains are folded in, also after attention and on queries and keys. Their scales, and rotary positions, are
    left out.

    Args:
        into: The reader's input: ``q``, ``k`` or ``v``.

    Returns:
        A `Result` with the axes writer and reader. Its baseline ``chance`` is the score of random matrices.

    Examples:
        >>> result = probes.composition_scores(model, "k")
        >>> list(result.axes)
        ['writer', 'reader']
    """
    check_choice("head input", into, ("q", "k", "v"))
    W_Q, W_K, W_V, W_O = all_heads(model)
    left, right = {"q": (W_Q, W_K.mT), "k": (W_K, W_Q.mT), "v": (W_V, W_O)}[into]
    # |AB|² is the inner product of AᵀA and BBᵀ.
    writes = W_O.mT @ (W_V.mT @ W_V) @ W_O
    reads = left @ (right @ right.mT) @ left.mT
    overlap = einsum(writes, reads, "writer i j, reader i j -> writer reader").clamp(min=0)
    sizes = einsum(writes, "writer i i -> writer").outer(einsum(reads, "reader i i -> reader"))
    layer = torch.arange(len(W_O), device=W_O.device) // model.cfg.n_heads
    scores = (overlap / sizes).sqrt().nan_to_num(0).masked_fill(layer[:, None] >= layer, torch.nan)
    names = head_names(model)
    chance = scores.new_full((), W_O.shape[-1] ** -0.5)
    return Result.exact(f"{into.upper()}-composition", {"writer": names, "reader": names}, scores, chance=chance)
