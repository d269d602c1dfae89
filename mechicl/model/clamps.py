"""What the named clamps hold attention and the logits to, for the hooked Transformer and its fast twin alike."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.parts import Clamp

FLOOR = 1e-8
"""Under ``copy``, the probability of a label that gets no attention. It keeps the loss finite."""
LIFT = "lift the clamps with --no-clamps, or with clamps=False in load"


class Clamping:
    """The clamps in one forward pass, with as much as is known of its episodes.

    - ``previous-token``: each position attends to the one before it, and the first to itself.
    - ``match``: each image attends evenly to the earlier labels of its class. Where there are none, the head is free.
    - ``copy``: a label's probability is its share of the attention that the head gives to labels.
    """

    def __init__(
        self,
        clamps: tuple[Clamp, ...] = (),
        labels: Int[Tensor, "n pair"] | None = None,
        classes: Int[Tensor, "n slot"] | None = None,
    ) -> None:
        self.clamps = clamps
        self.labels = labels
        self.classes = classes
        self._watched: Tensor | None = None

    @property
    def copy(self) -> Clamp | None:
        for clamp in self.clamps:
            if clamp.kind == "copy":
                return clamp
        return None

    def ideals(self, layer: int, positions: int, like: Tensor) -> dict[int, Float[Tensor, "_n query key"]]:
        """The pattern of each head that is held in this layer. A row of zeros leaves that position free."""
        held = [clamp for clamp in self.clamps if clamp.layer == layer and clamp.kind != "copy"]
        targets = {clamp.head: self._targets(clamp.kind, positions, like.device).to(like.dtype) for clamp in held}
        return {head: each / each.sum(dim=-1, keepdim=True).clamp(min=1) for head, each in targets.items()}

    def hold(self, layer: int, pattern: Float[Tensor, "n head query key"]) -> Float[Tensor, "n head query key"]:
        for head, ideal in self.ideals(layer, pattern.shape[-1], pattern).items():
            ideal = ideal[:, -pattern.shape[2] :]
            pattern = pattern.clone()
            pattern[:, head] = torch.where(ideal.any(dim=-1, keepdim=True), ideal, pattern[:, head])
        return pattern

    def watch(self, layer: int, pattern: Float[Tensor, "n head query key"]) -> None:
        """Keeps what ``logits`` will follow."""
        if (copy := self.copy) and copy.layer == layer:
            self._watched = pattern[:, copy.head]

    def logits(self, outputs: int, last: int) -> Float[Tensor, "n last label"]:
        """Under ``copy``, at the ``last`` positions."""
        if self._watched is None or self.labels is None:
            raise MechiclError(
                "Under the copy clamp, the logits need the labels and that head's layer: give tokens= too and start "
                f"no later than it, or {LIFT}."
            )
        attention = self._watched[:, -last:, 1::2].to(torch.promote_types(self._watched.dtype, torch.float32))
        shares = attention / attention.sum(dim=-1, keepdim=True).clamp(min=1e-18)
        labels = self.labels[:, None, : shares.shape[-1]].expand_as(shares)
        return shares.new_full((*shares.shape[:2], outputs), FLOOR).scatter_add(2, labels, shares).log()

    def _targets(self, kind: str, positions: int, device: torch.device) -> Bool[Tensor, "_n query key"]:
        place = torch.arange(positions, device=device)
        if kind == "previous-token":
            return ((place[:, None] - 1).clamp(min=0) == place)[None]
        if self.classes is None:
            raise MechiclError(
                "The match clamp needs each image's class, which is known only from the tokens of sampled episodes: "
                f"give those, or {LIFT}."
            )
        shown = self.classes[:, place // 2]
        from_images_to_labels = (place[:, None] % 2 == 0) & (place % 2 == 1) & (place < place[:, None])
        return (shown[:, :, None] == shown[:, None]) & from_images_to_labels


FREE = Clamping()
