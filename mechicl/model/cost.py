"""What a model costs: its parameters, and the arithmetic of training it."""

from torch import Generator

from mechicl.config import Config
from mechicl.model.encoder import Encoder

_GATES = {"lstm": 4, "rnn": 1}


def hidden_width(config: Config) -> int:
    """Of a recurrent model: ``d_model``, or the width that brings its parameter count closest to the Transformer's."""
    if not config.match_parameters:
        return config.d_model
    target = sum(_blocks(config))
    widths = range(1, 8 * config.d_model + config.mlp_width)
    return min(widths, key=lambda width: abs(sum(_body(config, width)) - target))


def parameters(config: Config, labels: int) -> int:
    """Counted as the paper counts them: with the encoder, the label tables and the final LayerNorm."""
    tables = 1 if config.tie_output else 2
    encoder = sum(parameter.numel() for parameter in Encoder.of(config, Generator()).parameters())
    return (
        encoder + sum(_body(config, hidden_width(config))) + labels * (tables * config.d_model + 1) + 2 * config.d_model
    )


def flops_per_step(config: Config, labels: int) -> int:
    """Of the matrix products in a plain forward and backward pass, with logits at the query. Without the encoder."""
    products = config.positions * _body(config, hidden_width(config))[0] + config.d_model * labels
    if config.architecture == "transformer":
        products += config.layers * 2 * config.positions**2 * config.d_model
    return 6 * config.batch_size * products


def _body(config: Config, width: int) -> tuple[int, int]:
    """The entries of the matrices, and those of the vectors, between the embeddings and the final LayerNorm."""
    if config.architecture == "transformer":
        return _blocks(config)
    d_model = config.d_model
    rows = _GATES[config.architecture] * width
    projected = 0 if width == d_model else d_model
    return rows * (d_model + (2 * config.layers - 1) * width) + projected * width, config.layers * rows + projected


def _blocks(config: Config) -> tuple[int, int]:
    d_model = config.d_model
    d_mlp = config.mlp_width
    vectors = 6 * d_model + (3 * d_model + d_mlp if d_mlp else 0)
    return config.layers * (4 * d_model**2 + 2 * d_model * d_mlp), config.layers * vectors
