"""What every loaded model does with tokens and images, whatever comes after its embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights
from mechicl.model.encoder import Encoder
from mechicl.model.tokens import Tokens
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.images.characters import Characters, resize
from mechicl.task.images.pixel_bank import PixelBank, TokenPixels
from mechicl.task.sampler import Sampler


class EpisodeModel(Tokens, ABC):
    def _add_encoder(self, config: Config) -> None:
        self.config = config
        self.data_fingerprint = ""
        self.steps_trained = 0
        self.data_format: int | None = None
        self.encoder = Encoder.of(config, Generator())
        self._sampler: Sampler | None = None
        self._bank: PixelBank | None = None
        self._pixels: TokenPixels | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "encoder":
            self.embed.follow(value)

    @abstractmethod
    def query_logits(self, tokens: Int[Tensor, "n pos"]) -> Float[Tensor, "n label"]: ...

    @abstractmethod
    def _weights(self) -> Weights:
        """Under the names that checkpoints use, with the encoder's."""

    @property
    @abstractmethod
    def _position_code(self) -> Float[Tensor, "position d_model"]: ...

    @property
    def _characters(self) -> Characters | None:
        return self._bank.characters if self._bank else None

    @property
    def sampler(self) -> Sampler:
        if self._sampler is None:
            raise MechiclError(
                f"{self.cfg.model_name} does not record which classes it was trained on, so it cannot sample episodes: "
                "give it your own with tokenize or forward_images, or use a mechicl checkpoint."
            )
        return self._sampler

    @property
    def has_classes(self) -> bool:
        return self._sampler is not None

    @property
    def has_pixels(self) -> bool:
        return self._bank is not None

    def attach_images(
        self, sampler: Sampler, embeddings: Tensor | None, bank: PixelBank | None, fingerprint: str = ""
    ) -> None:
        """Gives the model its data set. Images without stored embeddings are encoded when first used."""
        self._sampler = sampler
        self._bank = bank
        self.data_fingerprint = fingerprint
        self._numbering = (
            fingerprint,
            hash((sampler.layout.labels, sampler.layout.ranking_seed, *sampler.counts.tolist())),
        )
        self._pixels = TokenPixels(bank, self.config) if bank else None
        self.embed.store(int(sampler.counts.sum()), embeddings, self._pixels)
        self.train(self.training)

    def train(self, mode: bool = True) -> Any:
        """The encoder keeps its running statistics, since an image's vector must not depend on its batch."""
        super().train(mode)
        self.encoder.eval()
        return self

    def token_vectors(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        """The embeddings of labels and images, without their positions."""
        return self.embed(self._checked_ids(tokens))

    def tokenize(self, images: Any, labels: Any) -> Int[Tensor, "n position"]:
        """Tokens for the arguments of ``forward_images``. Another model takes them once it has tokenized them too."""
        images, labels = self.checked_images(images, labels)
        tokens = self.embed.add(resize(images.flatten(0, 1), self.config.image_size))
        self.embed(tokens)
        return interleave(tokens.view(images.shape[:2]), labels)

    def pixels(self, tokens: Any) -> Float[Tensor, "n slot size size"]:
        """The pictures of sampled episodes, with 1 for white.

        Tokens that are all images give one picture each. A flat row of them is taken as episodes of one image, so
        ``pixels(tokens[:, -1])`` is ``[episode, 1, height, width]``.
        """
        if self._bank is None or self._pixels is None:
            raise MechiclError(f"{self.cfg.model_name} holds embeddings, not pixels: load it with data= as well.")
        if isinstance(tokens, Episodes):
            raise MechiclError("pixels takes tokens, not episodes: give batch.tokens.")
        given = torch.as_tensor(self._read_names(tokens))
        if given.numel() and (given >= self.cfg.d_vocab).all():
            rows = self._checked_ids(given if given.ndim > 1 else given.view(-1, 1)) - self.cfg.d_vocab
        else:
            rows = self.to_tokens(tokens)
            if not (rows[:, 1::2] < self.cfg.d_vocab).all():
                raise MechiclError("These tokens are neither episodes nor all images: give one or the other.")
            rows = rows[:, ::2] - self.cfg.d_vocab
        if not ((rows >= 0) & (rows < len(self._bank.source))).all():
            raise MechiclError("Only the images of sampled episodes have stored pixels: give sample_episodes' tokens.")
        return self._pixels(rows.flatten()).to(self.cfg.dtype).view(*rows.shape, self._bank.size, self._bank.size)

    def _image_vectors(
        self, images: Float[Tensor, "n slot h w"], labels: Int[Tensor, "n pair"]
    ) -> Float[Tensor, "n position d_model"]:
        return interleave(self.embed.encode(images.flatten(0, 1)).unflatten(0, images.shape[:2]), self.embed(labels))

    def checked_images(self, images: Any, labels: Any) -> tuple[Float[Tensor, "n slot h w"], Int[Tensor, "n pair"]]:
        images = torch.as_tensor(images)
        labels = torch.as_tensor(labels)
        pairs = self.config.pairs
        if images.ndim != 4 or images.shape[1] != pairs + 1 or not images.numel():
            raise MechiclError(
                f"Images of shape {list(images.shape)} do not fit: give [n, {pairs + 1}, height, width]."
            )
        if labels.shape not in ((len(images), pairs), (len(images), pairs + 1)) or labels.is_floating_point():
            raise MechiclError(f"These labels do not fit: give integers of shape [{len(images)}, {pairs + 1}].")
        images = images.to(self.cfg.device, self.cfg.dtype)
        labels = labels[:, :pairs].to(self.cfg.device, torch.long)
        if not images.is_meta:
            # Resampling and pixel noise overshoot [0, 1]; the aim is to catch bytes and NaN.
            if not ((images - 0.5).abs() <= 1 + 8 * self.config.noise).all():
                raise MechiclError("Pixels must lie in [0, 1], with 1 for white: divide 8-bit images by 255.")
            if not ((labels >= 0) & (labels < self.cfg.d_vocab)).all():
                raise MechiclError(f"A label is out of range: this model has labels 0 to {self.cfg.d_vocab - 1}.")
        return images, labels

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Every move and cast comes through here, so ``cfg`` follows them all."""
        super()._apply(fn, recurse)
        self.cfg.device = str(self.embed.W_E.device)
        self.cfg.dtype = self.embed.W_E.dtype
        return self
