"""What every loaded model does with tokens and images, whatever comes after its embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor, nn

from mechicl.config import Config
from mechicl.data.pixel_bank import PixelBank
from mechicl.episodes.batch import PAIRS, Episodes, interleave
from mechicl.episodes.sampler import Sampler
from mechicl.errors import MechiclError
from mechicl.model.architecture import ModelConfig
from mechicl.model.embedding import Embed
from mechicl.model.encoder import Encoder
from mechicl.model.fast_encoder import encode
from mechicl.seeds import stream


class EpisodeModel(nn.Module, ABC):
    cfg: ModelConfig
    embed: Embed

    def _add_encoder(self, config: Config) -> None:
        self.config, self.data_fingerprint = config, ""
        self.encoder = Encoder(config.image_size, config.invert, Generator())
        self._sampler: Sampler | None = None
        self._bank: PixelBank | None = None

    @abstractmethod
    def query_logits(self, tokens: Int[Tensor, "n pos"]) -> Float[Tensor, "n label"]: ...

    @property
    def sampler(self) -> Sampler:
        if self._sampler is None:
            raise MechiclError(
                f"{self.cfg.model_name} does not record which classes it was trained on, so it cannot sample episodes: "
                "give it your own with tokenize or forward_images, or use a mechicl checkpoint."
            )
        return self._sampler

    @property
    def has_pixels(self) -> bool:
        return self._bank is not None

    def attach_images(
        self, sampler: Sampler, embeddings: Tensor | None, bank: PixelBank | None, fingerprint: str = ""
    ) -> None:
        """Gives the model its data set. Images without stored embeddings are encoded when first used."""
        self._sampler, self._bank, self.data_fingerprint = sampler, bank, fingerprint
        if embeddings is None:
            self.embed.reserve(int(sampler.counts.sum()))
        else:
            self.embed.append(embeddings)
        self.train(self.training)

    def token_vectors(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        """The embeddings of labels and images, without their positions."""
        return self.embed(self._encoded(tokens))

    def _encoded(self, tokens: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        """The same tokens, once the table holds all their images."""
        self.embed.fill(tokens, self._encode_rows)
        return tokens

    @torch.no_grad()
    def tokenize(self, images: Any, labels: Any) -> Int[Tensor, "n 17"]:
        """Tokens for the arguments of ``forward_images``. The new images' ids hold for this model object alone."""
        images, labels = self.checked_images(images, labels)
        vectors = torch.cat([self._encode(part) for part in images.flatten(0, 1).split(256)])
        return interleave(self.embed.append(vectors).view(images.shape[:2]), labels)

    def pixels(self, tokens: Int[Tensor, "n 17"]) -> Float[Tensor, "n 9 size size"]:
        """The pictures of sampled episodes, with 1 for white."""
        if self._bank is None:
            raise MechiclError(f"{self.cfg.model_name} holds embeddings, not pixels: load it with data= as well.")
        rows = self.to_tokens(tokens)[:, ::2] - self.cfg.d_vocab
        if not ((rows >= 0) & (rows < len(self._bank.source))).all():
            raise MechiclError("Only the images of sampled episodes have stored pixels: give sample_episodes' tokens.")
        return self._pixels_of(rows.flatten()).unflatten(0, rows.shape)

    def to_str_tokens(self, tokens: Any) -> list[Any]:
        """``"label 7"`` or ``"image 12990"`` for each token, which ``to_tokens`` reads back."""
        tokens = torch.atleast_1d(torch.as_tensor(tokens))
        if tokens.ndim > 1:
            return self.to_str_tokens(tokens[0]) if len(tokens) == 1 else [self.to_str_tokens(row) for row in tokens]
        return [f"{'label' if token < self.cfg.d_vocab else 'image'} {token}" for token in tokens.tolist()]

    def to_single_token(self, name: str) -> int:
        number = name.rpartition(" ")[2]
        if not (
            number.isdecimal() and int(number) < self.embed.size and name in (number, *self.to_str_tokens(int(number)))
        ):
            raise MechiclError(f"{name!r} names no token: this model reads no text, so write one like 'label 7'.")
        return int(number)

    def to_tokens(self, input: Any, **_: Any) -> Int[Tensor, "batch pos"]:
        """A batch of tokens on the model's device, from ids or from the names that ``to_str_tokens`` gives."""
        if isinstance(input, Episodes):
            raise MechiclError("The model takes tokens, not episodes: give batch.tokens.")
        if isinstance(input, str):
            input = [input]
        if isinstance(input, list | tuple):
            input = [self.to_single_token(item) if isinstance(item, str) else item for item in input]
        tokens = torch.atleast_2d(torch.as_tensor(input))
        if tokens.is_floating_point() or tokens.dtype == torch.bool:
            raise MechiclError("The model takes integer tokens: for pixels, use forward_images or tokenize.")
        if tokens.ndim != 2 or not tokens.numel() or tokens.shape[1] > self.cfg.n_ctx:
            raise MechiclError(f"Tokens of shape {list(tokens.shape)} do not fit: give [batch, 1 to {self.cfg.n_ctx}].")
        if not tokens.is_meta and not ((tokens >= 0) & (tokens < self.embed.size)).all():
            raise MechiclError(
                f"A token is out of range: this model has 0 to {self.embed.size - 1}. "
                "Tokens belong to the model that sampled or tokenized them."
            )
        return tokens.to(self.embed.W_E.device, torch.long)

    def _image_vectors(
        self, images: Float[Tensor, "n 9 h w"], labels: Int[Tensor, "n 8"]
    ) -> Float[Tensor, "n 17 d_model"]:
        return interleave(self.encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2]), self.embed(labels))

    def _pixels_of(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n size size"]:
        assert self._bank is not None
        pixels = self._bank(rows)
        if self.config.noise:
            # A token must always mean the same picture, so its noise comes from its id.
            noise = [torch.randn(pixels.shape[1:], generator=stream(row, "token noise")) for row in rows.tolist()]
            pixels += self.config.noise * torch.stack(noise).to(pixels)
        return pixels.to(self.cfg.dtype)

    def _encode_rows(self, rows: Int[Tensor, " n"]) -> Float[Tensor, "n d_model"]:
        return self._encode(self._pixels_of(rows))

    def _encode(self, pixels: Float[Tensor, "n h w"]) -> Float[Tensor, "n d_model"]:
        """With the running statistics whatever the mode, since a token's vector must not depend on its batch."""
        training = self.encoder.training
        try:
            return encode(self.encoder.eval(), pixels)
        finally:
            self.encoder.train(training)

    def checked_images(self, images: Any, labels: Any) -> tuple[Float[Tensor, "n 9 h w"], Int[Tensor, "n 8"]]:
        images, labels = torch.as_tensor(images), torch.as_tensor(labels)
        if images.ndim != 4 or images.shape[1] != PAIRS + 1 or not images.numel():
            raise MechiclError(f"Images of shape {list(images.shape)} do not fit: give [n, 9, height, width].")
        if labels.shape not in ((len(images), PAIRS), (len(images), PAIRS + 1)) or labels.is_floating_point():
            raise MechiclError(f"These labels do not fit: give integers of shape [{len(images)}, 9].")
        images, labels = images.to(self.cfg.device, self.cfg.dtype), labels[:, :PAIRS].to(self.cfg.device, torch.long)
        if not images.is_meta:
            # Resampling and pixel noise overshoot [0, 1]; the aim is to catch bytes and NaN.
            if not ((images - 0.5).abs() <= 1 + 8 * self.config.noise).all():
                raise MechiclError("Pixels must lie in [0, 1], with 1 for white: divide 8-bit images by 255.")
            if not ((labels >= 0) & (labels < self.cfg.d_vocab)).all():
                raise MechiclError(f"A label is out of range: this model has labels 0 to {self.cfg.d_vocab - 1}.")
        return images, labels

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Every move and cast comes through here, so ``cfg`` follows them all."""
        super()._apply(fn, recurse)
        self.cfg.device, self.cfg.dtype = str(self.embed.W_E.device), self.embed.W_E.dtype
        return self
