"""What a model costs: its parameters, and the arithmetic of training it."""

from dataclasses import replace

from mechicl.config import Config
from mechicl.episodes.batch import POSITIONS
from mechicl.model.architecture import D_MLP, D_MODEL

_ENCODER = 22_176
_GATES = {"lstm": 4, "rnn": 1}


def hidden_width(config: Config) -> int:
    """Of a recurrent model: 64, or the width that brings its parameter count closest to the Transformer's."""
    if not config.match_parameters:
        return D_MODEL
    target = sum(_body(replace(config, architecture="transformer", match_parameters=False), D_MODEL))
    return min(range(D_MODEL, 8 * D_MODEL), key=lambda width: abs(sum(_body(config, width)) - target))


def parameters(config: Config, labels: int) -> int:
    """Counted as the paper counts them: with the encoder, the label tables and the final LayerNorm."""
    return _ENCODER + sum(_body(config, hidden_width(config))) + labels * (2 * D_MODEL + 1) + 2 * D_MODEL


def flops_per_step(config: Config, labels: int) -> int:
    """Of the matrix products in a plain forward and backward pass, with logits at the query. Without the encoder."""
    products = POSITIONS * _body(config, hidden_width(config))[0] + D_MODEL * labels
    if config.architecture == "transformer":
        products += config.layers * 2 * POSITIONS**2 * D_MODEL
    return 6 * config.batch_size * products


def _body(config: Config, width: int) -> tuple[int, int]:
    """The entries of the matrices, and those of the vectors, between the embeddings and the final LayerNorm."""
    if config.architecture == "transformer":
        return config.layers * (4 * D_MODEL**2 + 2 * D_MODEL * D_MLP), config.layers * (9 * D_MODEL + D_MLP)
    rows, projected = _GATES[config.architecture] * width, 0 if width == D_MODEL else D_MODEL
    return rows * (D_MODEL + (2 * config.layers - 1) * width) + projected * width, config.layers * rows + projected
