"""The paper's recurrent baselines: a stacked LSTM or vanilla RNN where the Transformer's blocks were."""

from functools import partial
from typing import Any, NoReturn, final

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Generator, Tensor, nn

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import (
    EPS,
    ModelConfig,
    Weights,
    initial_weights,
    prefixed,
    sinusoids,
    truncated_normal,
    under,
)
from mechicl.model.cost import hidden_width
from mechicl.model.embedding import Embed
from mechicl.model.episode_model import EpisodeModel
from mechicl.task.episodes import interleave

# The hooked model's names for what both have.
_SHARED = dict(W_E="embed.W_E", w_final="ln_final.w", b_final="ln_final.b", W_U="unembed.W_U", b_U="unembed.b_U")


class Recurrent(nn.Module):
    """The label tables, positions and final LayerNorm are the Transformer's, and start as its would.

    A wider state is projected back to ``d_model`` before the LayerNorm, so that the label tables keep their size.
    """

    W_E: nn.Parameter
    w_final: nn.Parameter
    b_final: nn.Parameter
    W_U: nn.Parameter
    b_U: nn.Parameter
    W_pos: Tensor

    def __init__(self, config: Config, labels: int, rng: Generator) -> None:
        super().__init__()
        shared = initial_weights(config, labels, rng)
        width = hidden_width(config)
        d_model = config.d_model
        for name, stored in _SHARED.items():
            self.register_parameter(name, nn.Parameter(shared[stored]))
        self.register_buffer("W_pos", sinusoids(config.positions, d_model), persistent=False)
        lstm = config.architecture == "lstm"
        with torch.random.fork_rng(devices=[]):
            kind = nn.LSTM if lstm else partial(nn.RNN, nonlinearity="relu")
            self.cells = kind(d_model, width, config.layers, batch_first=True)
            self.project = nn.Identity() if width == d_model else nn.Linear(width, d_model)
        quick = config.init == "quick"
        for module in (self.cells, self.project):
            for name, parameter in module.named_parameters():
                if "weight" in name:
                    fan_in = parameter.shape[1]
                    if lstm and module is self.cells and not quick:
                        # The paper's LSTM has one matrix for its input and its state.
                        fan_in = (d_model if name.endswith("_l0") else width) + width
                    parameter.data = truncated_normal(tuple(parameter.shape), fan_in**-0.5, rng, rescaled=quick)
                else:
                    parameter.data = torch.zeros_like(parameter)
                if name.startswith("bias_hh"):
                    # PyTorch has two biases a gate and the paper one. The spare holds the usual 1 on the forget gate.
                    parameter.requires_grad_(False)[width : 2 * width] = 1.0

    def weights(self) -> Weights:
        """Views of the parameters under the names that checkpoints use."""
        return {_SHARED.get(name, name): value for name, value in self.named_parameters()}

    def load_weights(self, weights: Weights) -> None:
        self.load_state_dict({name: weights[_SHARED.get(name, name)] for name, _ in self.named_parameters()})

    def states(self, vectors: Float[Tensor, "n pos d_model"]) -> Float[Tensor, "n pos width"]:
        # cuDNN's cells autocast to float16 whatever type is asked for, and without loss scaling that underflows.
        # And a CPU without bfloat16 instructions has no LSTM of that type.
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return self.cells(vectors + self.W_pos[: vectors.shape[1]])[0]

    def logits(self, states: Float[Tensor, "*shape width"]) -> Float[Tensor, "*shape label"]:
        normed = F.layer_norm(self.project(states), self.w_final.shape, self.w_final, self.b_final, EPS)
        return normed @ self.W_U + self.b_U

    def forward(
        self, images: Float[Tensor, "n slot d_model"], labels: Int[Tensor, "n slot"]
    ) -> Float[Tensor, "n label"]:
        return self.logits(self.states(interleave(images, F.embedding(labels[:, :-1], self.W_E)))[:, -1])


@final
class RecurrentModel(EpisodeModel):
    """A trained one, as ``mechicl.load`` gives it. It takes tokens and images and has no hooks."""

    def __init__(self, weights: Weights, config: Config, name: str) -> None:
        super().__init__()
        self.cfg = ModelConfig.of(config, len(weights["embed.W_E"]), name)
        self.embed = Embed(self.cfg)
        self._add_encoder(config)
        self.encoder.load_state_dict(under("encoder.", weights))
        self.recurrent = Recurrent(config, self.cfg.d_vocab, Generator())
        self.recurrent.load_weights(weights)
        self.embed.W_E = self.recurrent.W_E
        self.eval()

    def forward(self, tokens: Any) -> Float[Tensor, "n pos label"]:
        return self.recurrent.logits(self._states(tokens))

    def query_logits(self, tokens: Int[Tensor, "n pos"]) -> Float[Tensor, "n label"]:
        return self.recurrent.logits(self._states(tokens)[:, -1])

    def forward_images(self, images: Any, labels: Any) -> Float[Tensor, "n position label"]:
        return self.recurrent.logits(self.recurrent.states(self._image_vectors(*self.checked_images(images, labels))))

    def refuse_probing(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MechiclError(
            f"{self.cfg.model_name} is a recurrent model ({self.config.architecture}), which has no attention to "
            "probe: measure it with python -m mechicl.evaluate, or probe a run with --architecture transformer."
        )

    run_with_cache = run_with_hooks = embed_images = process_weights_ = refuse_probing

    def _weights(self) -> Weights:
        return self.recurrent.weights() | prefixed("encoder.", self.encoder.state_dict())

    @property
    def _position_code(self) -> Float[Tensor, "position d_model"]:
        return self.recurrent.W_pos

    def _states(self, tokens: Any) -> Float[Tensor, "n pos width"]:
        return self.recurrent.states(self.token_vectors(self.to_tokens(tokens)))
