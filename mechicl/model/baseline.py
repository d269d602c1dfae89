"""A trained LSTM or RNN, as ``mechicl.load`` gives it."""

from typing import Any, NoReturn, final

from jaxtyping import Float, Int
from torch import Generator, Tensor

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.base import EpisodeModel
from mechicl.model.recurrent import Recurrent
from mechicl.model.shape import Weights, under


@final
class RecurrentModel(EpisodeModel):
    """It takes tokens and images as ``HookedModel`` does, and has no hooks."""

    def __init__(self, weights: Weights, config: Config, name: str) -> None:
        super().__init__()
        self._make_inputs(config, len(weights["embed.W_E"]), name)
        self.encoder.load_state_dict(under("encoder.", weights))
        self.recurrent = Recurrent(config, self.cfg.d_vocab, Generator())
        self.recurrent.load_weights(weights)
        self.embed.W_E = self.recurrent.W_E
        self.eval()

    def forward(self, tokens: Any) -> Float[Tensor, "n pos label"]:
        return self.recurrent.logits(self._states(tokens))

    def query_logits(self, tokens: Int[Tensor, "n pos"]) -> Float[Tensor, "n label"]:
        return self.recurrent.logits(self._states(tokens)[:, -1])

    def forward_images(self, images: Any, labels: Any) -> Float[Tensor, "n 17 label"]:
        return self.recurrent.logits(self.recurrent.states(self._image_vectors(*self.checked_images(images, labels))))

    def refuse_probing(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MechiclError(
            f"{self.cfg.model_name} is a recurrent model ({self.config.architecture}), which has no attention to "
            "probe: measure it with python -m mechicl.evaluate, or probe a run with --architecture transformer."
        )

    run_with_cache = run_with_hooks = embed_images = refuse_probing

    def _states(self, tokens: Any) -> Float[Tensor, "n pos width"]:
        return self.recurrent.states(self.token_vectors(self.to_tokens(tokens)))
