"""Means and intervals over episodes, gathered a batch at a time so that memory does not grow with them."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.core.checks import ProbeError, holds
from probes.core.intervals import student_margin
from probes.core.result import Axes, Result

_SMALLEST_GAP = 1e-5


class NoGap(ProbeError):
    """The clean and the corrupt run differ too little to normalise by.

    Examples:
        >>> probes.patch_activations(model, episodes.tokens, episodes.tokens, episodes.answers, normalize=True)
        Traceback (most recent call last):
        probes.core.moments.NoGap: The clean and counterfactual runs differ by 0 ...
    """


def at_least_float32(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Mean:
    """Running means of ``x`` and of an optional ``gap`` to divide it by, with their centred second moments.

    Given the ``order`` in which the episodes will come, it keeps each one's values too.
    """

    def __init__(self, order: Int[Tensor, " episode"] | None = None) -> None:
        self.n = 0
        self._order = order
        self._kept = list[Tensor]()
        self._x = self._gap = self._xx = self._xg = self._gg = torch.zeros(())

    def add(self, x: Float[Tensor, "*cell episode"], gap: Float[Tensor, " episode"] | None = None) -> None:
        """Merges a batch by Chan, Golub and LeVeque's pairwise update, which does not cancel in float32."""
        size = x.shape[-1]
        x = at_least_float32(x.detach())
        if self._order is not None:
            self._kept.append(x.movedim(-1, 0))
        share = size / (self.n + size)
        mean = x.mean(dim=-1)
        centred = x - mean[..., None]
        shift = mean - self._x
        if gap is not None:
            gap = gap.detach().to(x.dtype)
            gap_centred = gap - gap.mean()
            gap_shift = gap.mean() - self._gap
            self._xg = self._xg + centred @ gap_centred + shift * gap_shift * self.n * share
            self._gg = self._gg + gap_centred.square().sum() + gap_shift.square() * self.n * share
            self._gap = self._gap + gap_shift * share
        self._xx = self._xx + centred.square_().sum(dim=-1) + shift.square() * self.n * share
        self._x, self.n = self._x + shift * share, self.n + size

    @property
    def value(self) -> Tensor:
        return self._x

    def result(self, quantity: str, axes: Axes, **baselines: Tensor) -> Result:
        """The mean, with Student's interval."""
        margin = self._margin(self._xx)
        return Result(quantity, axes, self._x, self._x - margin, self._x + margin, self.n, baselines, self._each())

    def ratio(
        self, quantity: str, axes: Axes, runs: str = "clean and counterfactual", /, **baselines: Tensor
    ) -> Result:
        """The ratio of the two means. Its interval, by the delta method, allows for the error in both."""
        noise = self._margin(self._gg).nan_to_num(0)
        if not holds(self._gap.abs() > noise.clamp(min=_SMALLEST_GAP)):
            raise NoGap(
                f"The {runs} runs differ by {self._gap:.2g} ± {noise:.2g}, too near zero to "
                "normalise by: use more episodes, a counterfactual that changes the model's answer, or raw values."
            )
        ratio = self._x / self._gap
        margin = self._margin(self._xx - 2 * ratio * self._xg + ratio.square() * self._gg) / self._gap.abs()
        return Result(quantity, axes, ratio, ratio - margin, ratio + margin, self.n, baselines, self._each(self._gap))

    def _each(self, unit: Tensor | float = 1.0) -> Tensor | None:
        return None if self._order is None else torch.cat(self._kept)[self._order.argsort()].div_(unit)

    def _margin(self, squares: Tensor) -> Tensor:
        return student_margin(squares, self.n)


class Patched:
    """Gathers a metric after patching, beside its values in the run patched into and the run patched from."""

    def __init__(self, normalize: bool, denoise: bool = True, order: Int[Tensor, " episode"] | None = None) -> None:
        self.normalize = normalize
        self.denoise = denoise
        self._patched = Mean(order)
        self._ends = Mean()

    def add(
        self,
        patched: Float[Tensor, "*cell episode"],
        base: Float[Tensor, " episode"],
        source: Float[Tensor, " episode"],
    ) -> None:
        self._ends.add(torch.stack([source, base] if self.denoise else [base, source]))
        if self.normalize:
            self._patched.add(patched - base, source - base)
        else:
            self._patched.add(patched)

    def result(self, quantity: str, axes: Axes) -> Result:
        clean, corrupt = self._ends.value
        if not self.normalize:
            unpatched = corrupt if self.denoise else clean
            return self._patched.result(quantity, axes, clean=clean, corrupt=corrupt, unpatched=unpatched)
        share = f"share of the {quantity} {'recovered' if self.denoise else 'lost'}"
        return self._patched.ratio(share, axes, clean=clean, corrupt=corrupt)
