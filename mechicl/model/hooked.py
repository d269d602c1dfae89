"""The model that users hold: the encoder and the Transformer, as a TransformerLens ``HookedRootModule``."""

from typing import Any, final

from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.embedding import PosEmbed
from mechicl.model.layers import Block, LayerNorm, Unembed
from mechicl.model.shape import Weights
from mechicl.model.surface import LensSurface


@final
class HookedModel(LensSurface):
    """Get one from :func:`mechicl.load`. ``config`` holds the settings that it was trained with."""

    def __init__(self, weights: Weights, config: Config, name: str = "mechicl") -> None:
        super().__init__()
        self._make_inputs(config, len(weights["embed.W_E"]), name)
        self.hook_embed = HookPoint()
        self.pos_embed, self.hook_pos_embed = PosEmbed(), HookPoint()
        self.blocks = nn.ModuleList(Block(self.cfg) for _ in range(config.layers))
        self.ln_final, self.unembed = LayerNorm(self.cfg), Unembed(self.cfg)
        self.load_state_dict(weights)
        self.setup()
        self.eval()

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
        return self._add_positions(self._image_vectors(images, labels))

    def _add_positions(self, vectors: Float[Tensor, "n pos d_model"]) -> Float[Tensor, "n pos d_model"]:
        return self.hook_embed(vectors) + self.hook_pos_embed(self.pos_embed(vectors))
