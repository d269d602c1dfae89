"""From tokens to vectors: a table of labels, and tables of the encoder's outputs that follow its weights."""

import hashlib
from collections.abc import Callable
from itertools import chain

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechicl.errors import MechiclError
from mechicl.model.architecture import ModelConfig, has_hooks
from mechicl.model.encoder import Encoder
from mechicl.model.fast_encoder import encode

FIRST_ADDED = 2**30
"""The tokens of users' own images lie between this and twice this, far past any data set's."""

Pixels = Callable[[Tensor], Tensor]
"""From rows of a table to their pictures."""

_STALE = (
    "The encoder's weights have changed, and this checkpoint holds only its earlier outputs: load it with data= so "
    "that they can be computed again, or put the encoder's weights back."
)


class _Table(nn.Module):
    """Vectors, which of them are ``known``, and the encoder's weights for which they hold."""

    vectors: Tensor
    known: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.empty(0, width), persistent=False)
        self.register_buffer("known", torch.empty(0, dtype=torch.bool), persistent=False)
        self.made_with = torch.empty(0)

    def holds_for(self, weights: Float[Tensor, " weight"]) -> bool:
        """A cast to half precision is no change of weights."""
        made_with = self.made_with.to(weights.device)
        casts = weights.dtype, torch.bfloat16, torch.float16
        return any(made_with.to(dtype).to(weights.dtype).equal(weights) for dtype in casts)

    def grow(self, rows: int) -> None:
        self.vectors = torch.cat([self.vectors, self.vectors.new_zeros(rows, self.vectors.shape[1])])
        self.known = torch.cat([self.known, self.known.new_zeros(rows)])


class Embed(nn.Module):
    """Tokens below ``d_vocab`` are labels, and index ``W_E``. The data set's images follow, and then users' own.

    An image is encoded when it is first used, and again if the encoder's weights have changed since.
    """

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_E = nn.Parameter(torch.empty(cfg.d_vocab, cfg.d_model))
        self.stored = _Table(cfg.d_model)
        self.added = _Table(cfg.d_model)
        self.centred = False
        self._encoder: list[Encoder] = []  # In a list, since it is the model's submodule and not this one's.
        self._pixels: Pixels | None = None
        self._pictures: list[Tensor] = []
        self._rows: dict[int, int] = {}

    @property
    def size(self) -> int:
        """The number of labels and of the data set's images."""
        return len(self.W_E) + len(self.stored.vectors)

    def follow(self, encoder: Encoder) -> None:
        self._encoder = [encoder]

    def store(self, count: int, vectors: Float[Tensor, "n d_model"] | None, pixels: Pixels | None) -> None:
        """Takes on a data set. ``vectors`` are its images under the encoder's present weights."""
        self.stored.grow(count)
        self._pixels = pixels
        self.stored.made_with = self._weights()
        if vectors is not None:
            self.stored.vectors[:] = vectors
            self.stored.known[:] = True

    def all_stored(self) -> Float[Tensor, "n d_model"] | None:
        """The data set's vectors under the encoder's present weights, or None if some must still be computed."""
        current = self.stored.holds_for(self._weights())
        if not current and self._pixels is None:
            raise MechiclError(_STALE)
        return self.stored.vectors if current and self.stored.known.all() else None

    @torch.inference_mode(False)
    def add(self, pictures: Float[Tensor, "n size size"]) -> Int[Tensor, " n"]:
        """Tokens that come from the pictures' content, so that no model can take them for other pictures."""
        tokens = []
        for picture in pictures.detach().cpu().float():
            token = FIRST_ADDED + int.from_bytes(hashlib.sha256(picture.numpy().tobytes()).digest()) % FIRST_ADDED
            while token in self._rows and not self._pictures[self._rows[token]].equal(picture):
                token = FIRST_ADDED + (token + 1) % FIRST_ADDED
            if self._rows.setdefault(token, len(self._pictures)) == len(self._pictures):
                self._pictures.append(picture.clone())
            tokens.append(token)
        if len(self._pictures) > len(self.added.vectors):
            self.added.grow(2 * len(self._pictures))
        return torch.tensor(tokens, device=self.W_E.device)

    def added_picture(self, token: int) -> Float[Tensor, "size size"]:
        return self._pictures[self._rows[token]]

    def holds(self, tokens: Int[Tensor, "*shape"]) -> bool:
        others = tokens[(tokens < 0) | (tokens >= self.size)]
        return all(token in self._rows for token in others.tolist())

    def encode(self, pictures: Float[Tensor, "n h w"], fast: bool = False) -> Float[Tensor, "n d_model"]:
        """With the running statistics whatever the mode, since an image's vector must not depend on its batch."""
        [encoder] = self._encoder
        modes = {part: part.training for part in self._encoder[0].modules()}
        try:
            vectors = encode(encoder.eval(), pictures) if fast else encoder.eval()(pictures)
        finally:
            for part, training in modes.items():
                part.training = training
        return self._centre(vectors)

    def forward(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        tokens = tokens.long()
        labels = len(self.W_E)
        vectors = F.embedding(tokens.clamp(max=labels - 1), self.W_E)
        if tokens.is_meta:
            return vectors
        is_added = tokens >= FIRST_ADDED
        images = torch.zeros_like(vectors)
        if (is_stored := (tokens >= labels) & ~is_added).any():
            images[is_stored] = self._look_up(self.stored, tokens[is_stored] - labels, self._pixels)
        if is_added.any():
            rows = tokens.new_tensor([self._rows[token] for token in tokens[is_added].tolist()])
            images[is_added] = self._look_up(self.added, rows, self._added_pixels)
        return torch.where(tokens[..., None] < labels, vectors, images)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _look_up(self, table: _Table, rows: Int[Tensor, " n"], pixels: Pixels | None) -> Float[Tensor, "n d_model"]:
        # What a hook does cannot be told from the weights, so nothing that it touches is read or kept.
        if has_hooks(self._encoder[0]):
            if pixels is None:
                raise MechiclError("The encoder has hooks, which stored outputs would miss: load the model with data=.")
            return self.encode(pixels(rows).to(table.vectors))
        if not table.holds_for(weights := self._weights()):
            if pixels is None:
                raise MechiclError(_STALE)
            table.known = torch.zeros_like(table.known)
            table.made_with = weights
        if pixels is not None and len(missing := rows[~table.known[rows]].unique()):
            with torch.autocast(rows.device.type, enabled=False):
                for part in missing.split(256):
                    table.vectors[part] = self.encode(pixels(part).to(table.vectors), fast=True)
            table.known[missing] = True
        return self._centre(table.vectors[rows])

    def _added_pixels(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n size size"]:
        return torch.stack([self._pictures[row] for row in rows.tolist()])

    @torch.no_grad()
    def _weights(self) -> Float[Tensor, " weight"]:
        tensors = chain(self._encoder[0].parameters(), self._encoder[0].buffers())
        return torch.cat([tensor.reshape(-1) for tensor in tensors if tensor.is_floating_point()])

    def _centre(self, vectors: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        return vectors - vectors.mean(dim=1, keepdim=True) if self.centred else vectors
