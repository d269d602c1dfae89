"""From tokens to vectors."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechicl.model.architecture import ModelConfig


class Embed(nn.Module):
    """Tokens below ``d_vocab`` are labels, and index ``W_E``. The rest index a table of the encoder's outputs."""

    images: Tensor
    pending: Tensor | None

    def __init__(self, cfg: ModelConfig) -> None:
        super().__init__()
        self.W_E = nn.Parameter(torch.empty(cfg.d_vocab, cfg.d_model))
        self.register_buffer("images", torch.empty(0, cfg.d_model), persistent=False)
        self.register_buffer("pending", None, persistent=False)

    @property
    def size(self) -> int:
        return len(self.W_E) + len(self.images)

    def append(self, vectors: Float[Tensor, "n d_model"]) -> Int[Tensor, " n"]:
        """Adds images to the table, and returns their tokens."""
        tokens = torch.arange(self.size, self.size + len(vectors), device=self.images.device)
        self.images = torch.cat([self.images, vectors.to(self.images)])
        if self.pending is not None:
            self.pending = torch.cat([self.pending, self.pending.new_zeros(len(vectors))])
        return tokens

    def reserve(self, count: int) -> None:
        """Starts the table with rows that ``fill`` computes on first use: encoding all of them could take minutes."""
        self.images = self.images.new_zeros(count, self.images.shape[1])
        self.pending = torch.ones(count, dtype=torch.bool)

    @torch.no_grad()
    def fill(self, tokens: Int[Tensor, "*shape"], encode: Callable[[Tensor], Tensor]) -> None:
        if self.pending is None:
            return
        rows = tokens[tokens >= len(self.W_E)].unique().long() - len(self.W_E)
        if len(rows := rows[self.pending[rows]]):
            for part in rows.split(256):
                self.images[part] = encode(part).to(self.images)
            self.pending[rows] = False

    def forward(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        labels = len(self.W_E)
        vectors = F.embedding(tokens.clamp(max=labels - 1), self.W_E)
        if not len(self.images):
            return vectors
        return torch.where(
            tokens[..., None] < labels, vectors, F.embedding((tokens - labels).clamp(min=0), self.images)
        )
