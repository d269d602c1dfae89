"""The outputs with the largest logits at each of some streams.

For a whole vocabulary, that is a logit for every pair of tokens, and sorting them all would cost many times the
product that gives them. So they are reduced to a maximum for each group while they are in the cache. The largest
logits all lie in the groups with the largest maxima, and only those are sorted.

Only the choice of outputs comes from here, so the product may be in bfloat16. What all outputs share, and what the
streams near the ``usual`` one share, is taken out first, since that would use up its few digits.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.core.modes import is_faster_rough

_GROUP = 64
_OUTPUTS_AT_ONCE = 16 * _GROUP
"""On a CPU, whose cache holds their logits."""


class Rivals:
    def __init__(
        self, rows: Float[Tensor, "output d_model"], bias: Float[Tensor, " output"], usual: Float[Tensor, " d_model"]
    ) -> None:
        dtype = torch.bfloat16 if is_faster_rough(rows) else rows.dtype
        rows = rows - rows.mean(dim=0)
        bias = bias + rows @ usual
        self._usual = usual
        self._rows = rows.to(dtype)
        self._bias = (bias - bias.max()).to(dtype)[:, None]
        self._logits = self._rows.new_empty(0, 0)

    def __call__(self, x: Float[Tensor, "n d_model"], own: Int[Tensor, " n"], count: int) -> Int[Tensor, "n rival"]:
        """For each stream, the ``count`` likeliest outputs but for its ``own``."""
        x = (x - self._usual).to(self._rows.dtype)
        outputs = len(self._rows)
        groups = -(-outputs // _GROUP)
        count = min(count, outputs - 1)
        if self._logits.shape[1] != len(x):
            # Fresh memory of this size would cost as much as the product.
            self._logits = x.new_full((groups * _GROUP, len(x)), -torch.inf)
        step = _OUTPUTS_AT_ONCE if x.is_cpu else len(self._logits)
        maxima = []
        for start in range(0, outputs, step):
            block = slice(start, start + step)
            torch.addmm(self._bias[block], self._rows[block], x.T, out=self._logits[:outputs][block])
            maxima.append(self._logits[block].unflatten(0, (-1, _GROUP)).amax(dim=1))
        # One group more, since a stream's own output may be all that lifts one.
        best = torch.cat(maxima).T.topk(min(count + 1, groups), sorted=False).indices
        candidates = (best[:, :, None] * _GROUP + torch.arange(_GROUP, device=x.device)).flatten(1)
        logits = self._logits.T.gather(1, candidates).masked_fill_(candidates == own[:, None], -torch.inf)
        return candidates.gather(1, logits.topk(count, sorted=False).indices)
