"""The model that users hold: the encoder and the Transformer, as a TransformerLens ``HookedRootModule``."""

from typing import Any, final

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechicl.config import Config
from mechicl.data.pixels import PixelBank
from mechicl.episodes.batch import PAIRS, interleave
from mechicl.episodes.sampler import Sampler
from mechicl.errors import MechiclError
from mechicl.model.embedding import Embed, PosEmbed
from mechicl.model.encoder import Encoder
from mechicl.model.fast_encoder import encode
from mechicl.model.layers import Block, LayerNorm, ModelConfig, Unembed
from mechicl.model.shape import Weights
from mechicl.model.surface import LensSurface
from mechicl.seeds import stream


@final
class HookedModel(LensSurface):
    """Get one from :func:`mechicl.load`. ``config`` holds the settings that it was trained with."""

    def __init__(self, weights: Weights, config: Config, name: str = "mechicl") -> None:
        super().__init__()
        self.config, self.data_fingerprint = config, ""
        self.cfg = ModelConfig(n_layers=config.layers, d_vocab=len(weights["embed.W_E"]), model_name=name)
        self.encoder = Encoder(config.image_size, config.invert, Generator())
        self.embed, self.hook_embed = Embed(self.cfg), HookPoint()
        self.pos_embed, self.hook_pos_embed = PosEmbed(), HookPoint()
        self.blocks = nn.ModuleList(Block(self.cfg) for _ in range(config.layers))
        self.ln_final, self.unembed = LayerNorm(self.cfg), Unembed(self.cfg)
        self._sampler: Sampler | None = None
        self._bank: PixelBank | None = None
        self.load_state_dict(weights)
        self.setup()
        self.eval()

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

    def forward(
        self,
        input: Any,
        return_type: str | None = "logits",
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
    ) -> Any:
        """Logits ``[batch, pos, label]`` for tokens ``[batch, pos]``. Only the last position's were trained.

        As in HookedTransformer, with ``start_at_layer`` the input is the residual stream, with ``stop_at_layer`` the
        output is, and ``return_type=None`` skips the logits.
        """
        if return_type not in ("logits", None):
            raise MechiclError(
                "return_type must be 'logits' or None: the tokens hold no answer to take a loss against."
            )
        if start_at_layer is None:
            input = self._add_positions(self.token_vectors(self.to_tokens(input)))
        for block in list(self.blocks)[start_at_layer:stop_at_layer]:
            input = block(input)
        if stop_at_layer is not None:
            return input
        normalized = self.ln_final(input)
        return self.unembed(normalized) if return_type else None

    def token_vectors(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        """The embeddings of labels and images, without their positions."""
        self.embed.fill(tokens, self._encode_rows)
        return self.embed(tokens)

    def query_logits(self, tokens: Int[Tensor, "n pos"]) -> Float[Tensor, "n label"]:
        """``model(tokens)[:, -1]``, without computing the logits of the other positions."""
        return self.logits_from_stream(self(tokens, stop_at_layer=0))

    def logits_from_stream(self, stream: Float[Tensor, "n pos d_model"]) -> Float[Tensor, "n label"]:
        """The same, from the stream that enters the first block."""
        return self.unembed(self.ln_final(self(stream, start_at_layer=0, stop_at_layer=self.cfg.n_layers))[:, -1])

    def forward_images(self, images: Any, labels: Any) -> Float[Tensor, "n 17 label"]:
        """Logits from pixels ``[n, 9, h, w]`` of any size, in [0, 1] with 1 for white, and labels ``[n, 9]``.

        The last label is the answer, which the model never sees. It may be left out.
        """
        return self(self.embed_images(*self.checked_images(images, labels)), start_at_layer=0)

    def embed_images(
        self, images: Float[Tensor, "n 9 h w"], labels: Int[Tensor, "n 8"]
    ) -> Float[Tensor, "n 17 d_model"]:
        vectors = self.encoder(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        return self._add_positions(interleave(vectors, self.embed(labels)))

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

    def _add_positions(self, vectors: Float[Tensor, "n pos d_model"]) -> Float[Tensor, "n pos d_model"]:
        return self.hook_embed(vectors) + self.hook_pos_embed(self.pos_embed(vectors))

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
