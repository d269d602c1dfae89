"""What one training step differentiates."""

from contextlib import nullcontext
from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Generator, Tensor, nn

from mechicl.config import Config
from mechicl.model.architecture import Weights, initial_weights, prefixed
from mechicl.model.clamps import Clamping
from mechicl.model.encoder import Encoder
from mechicl.model.fast_encoder import encode
from mechicl.model.recurrent import Recurrent
from mechicl.runs.images import StoredImages
from mechicl.seeds import stream
from mechicl.training.fast.kernels.encoder import can_encode, encode_groups
from mechicl.training.fast.kernels.library import Kernels
from mechicl.training.fast.kernels.transformer import transformer_logits
from mechicl.training.fast.transformer import FastTransformer, Trace


@runtime_checkable
class Runner(Protocol):
    """Runs the Transformer's weights in place of its own forward pass."""

    trial_logits: list[float]
    """On a fixed trial batch. They tell one set of clamps from another."""

    def logits(self, weights: Weights, images: Tensor, clamping: Clamping) -> Tensor: ...
    def trace(self, weights: Weights, images: Tensor, clamping: Clamping) -> Trace: ...


class Network(nn.Module):
    """The encoder, the Transformer and the images that they read, all on one device.

    A recurrent baseline stands in for the Transformer under the same name, which stored states depend on.
    """

    embeddings: Tensor | None
    runner: Runner | None

    def __init__(self, config: Config, images: StoredImages, bf16: bool, runner: Runner | None = None) -> None:
        super().__init__()
        self.clamps = config.clamps
        # Past Module's own way of assigning, which would store the runner's stand-in weights as the network's.
        vars(self).update(runner=runner)
        self.config = config
        self.layout = images.layout(config)
        self.bf16 = bf16
        labels = self.layout.labels
        rng = stream(config.seed, "transformer")
        self.transformer = (
            FastTransformer(initial_weights(config, labels, rng), config.layers, config.positions, config.tie_output)
            if config.architecture == "transformer"
            else Recurrent(config, labels, rng)
        )
        self.encoder = Encoder.of(config, stream(config.seed, "encoder"))
        self.encoder.load_state_dict(images.encoder)
        self.encoder.requires_grad_(config.joint).train(config.joint)
        self.bank = images.bank(config)
        self.register_buffer("embeddings", images.embeddings, persistent=False)

    def fetch(self, tokens: Int[Tensor, "n position"], rng: Generator) -> Float[Tensor, "n slot ..."]:
        """The episodes' images: their pixels with fresh noise, or else their embeddings."""
        ids = tokens[:, ::2] - self.layout.labels
        if self.bank is None:
            assert self.embeddings is not None
            return F.embedding(ids, self.embeddings).float()
        pixels = self.bank(ids)
        if self.config.noise:
            pixels += self.config.noise * torch.randn(pixels.shape, generator=rng, device=pixels.device)
        return pixels

    @property
    def clamped(self) -> bool:
        return bool(self.clamps) or self.runner is not None

    def forward(
        self, images: Float[Tensor, "n slot ..."], labels: Int[Tensor, "n slot"], classes: Tensor | None = None
    ) -> Float[Tensor, "n label"]:
        """The logits at the query, from what ``fetch`` returned. Only clamps read the ``classes``."""
        # Autocast's cache of cast weights would go stale inside a CUDA graph.
        with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext():
            if not self.clamped:
                return self.transformer(self.vectors(images), labels).float()
            vectors = self.vectors(images)
            clamping = Clamping(self.clamps, labels[:, :-1], classes)
            if self.runner is not None:
                return self.runner.logits(self.transformer.weights(), vectors, clamping).float()
            return self.transformer(vectors, labels, clamping).float()

    def trace(self, images: Float[Tensor, "n slot ..."], labels: Int[Tensor, "n slot"], classes: Tensor) -> Trace:
        assert isinstance(self.transformer, FastTransformer)
        vectors = self.vectors(images)
        clamping = Clamping(self.clamps, labels[:, :-1], classes)
        if self.runner is not None:
            return self.runner.trace(self.transformer.weights(), vectors, clamping)
        return self.transformer.trace(vectors, labels, clamping)

    def vectors(self, images: Float[Tensor, "n slot ..."]) -> Float[Tensor, "n slot d_model"]:
        if self.bank is None:
            return images
        size = self.config.norm_episodes
        if not (size and self.encoder.training):
            return self._encode(images, groups=0)
        whole, rest = images.split([len(images) - len(images) % size, len(images) % size])
        return torch.cat([self._encode(part, max(1, len(part) // size)) for part in (whole, rest) if len(part)])

    def _encode(self, images: Float[Tensor, "n slot h w"], groups: int) -> Float[Tensor, "n slot d_model"]:
        return encode(self.encoder, images.flatten(0, 1), groups).unflatten(0, images.shape[:2]).float()

    def loss(
        self, images: Float[Tensor, "n slot ..."], labels: Int[Tensor, "n slot"], classes: Tensor | None = None
    ) -> Float[Tensor, ""]:
        return F.cross_entropy(self(images, labels, classes), labels[:, -1])

    @property
    def fits_kernels(self) -> bool:
        """Whether the C++ kernels cover this model. They have no clamps, no bfloat16 and no recurrent cells."""
        return isinstance(self.transformer, FastTransformer) and not (self.clamped or self.bf16)

    def kernel_loss(
        self, kernels: Kernels, images: Float[Tensor, "n slot ..."], labels: Int[Tensor, "n slot"]
    ) -> Float[Tensor, ""]:
        """``loss`` on the CPU, by the C++ kernels. An encoder that they do not cover runs as usual."""
        assert isinstance(self.transformer, FastTransformer)
        groups, rest = divmod(len(images), self.config.norm_episodes or len(images))
        if self.encoder.training and not rest and can_encode(kernels, self.encoder, groups):
            vectors = encode_groups(kernels, self.encoder, images.flatten(0, 1), groups).unflatten(0, labels.shape)
        else:
            vectors = self.vectors(images)
        return F.cross_entropy(transformer_logits(kernels, self.transformer, vectors, labels), labels[:, -1])

    def weights(self) -> Weights:
        """Everything that training changes, under the hooked model's names."""
        return self.transformer.weights() | (
            prefixed("encoder.", self.encoder.state_dict()) if self.config.joint else {}
        )
