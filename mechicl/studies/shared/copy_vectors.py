"""Each label's *copy vector*: what the query's last stream holds of it, once the model has copied it."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.model.architecture import centred
from mechicl.model.hooked import HookedModel
from mechicl.progress import progress
from mechicl.studies.shared.reference import Reference, once
from mechicl.studies.shared.scoring import in_batches


def _last_streams(model: HookedModel, tokens: Int[Tensor, "n position"]) -> Float[Tensor, "n d_model"]:
    return centred(model(tokens, stop_at_layer=model.cfg.n_layers)[:, -1])


@once
def reference_streams(reference: Reference) -> Float[Tensor, "n d_model"]:
    """The query's last stream in each of the reference episodes, before the final LayerNorm's scaling."""
    return in_batches(lambda tokens: _last_streams(reference.model, tokens), reference.episodes.tokens)


@once
def copy_vectors(reference: Reference) -> Float[Tensor, "label d_model"]:
    """Measured in one episode whose context shows the label alone, less the trained labels' mean.

    Such a context copies more strongly than a usual one, so the vectors are scaled to fit the reference episodes.
    """
    model = reference.model
    tokens = reference.episodes.tokens[:1].repeat(model.cfg.d_vocab, 1)
    tokens[:, 1::2] = torch.arange(len(tokens), device=tokens.device)[:, None]
    with progress("Measuring each label's copy vector", len(tokens)) as advance:

        def measure(part: Int[Tensor, "n position"]) -> Float[Tensor, "n d_model"]:
            advance(len(part))
            return _last_streams(model, part)

        streams = in_batches(measure, tokens)
    streams -= streams[: reference.layout.trained_labels].mean(dim=0)
    real = reference_streams(reference)
    expected = streams[reference.episodes.labels[:, -1]]
    expected -= expected.mean(dim=0)
    return streams * (real * expected).sum() / expected.square().sum().clamp(min=1e-12)
