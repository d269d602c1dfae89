"""Whether the mean field holds for a model, and the labels' streams from running the model where it does not.

It holds in the briefly trained models. ``omniglot-paper-12l`` amplifies a label far more than it predicts.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechicl.errors import MechiclError
from mechicl.model.architecture import centred
from mechicl.progress import progress
from mechicl.studies.forecast.copy_vectors import Vectors, mean_field
from mechicl.studies.shared.intervals import Estimate
from mechicl.studies.shared.reference import Reference, once
from mechicl.studies.shared.scoring import in_batches

_MOST_GAIN = 1.5


def _gain(reference: Reference, of_right_labels: Vectors) -> Estimate:
    """The slope of the reference episodes' last streams on what their right labels are expected to bring."""
    real, expected = (each - each.mean(dim=0) for each in (mean_field(reference).final, of_right_labels))
    size = expected.square().sum().clamp(min=1e-12)
    slope = (real * expected).sum() / size
    half = 1.96 * ((real - slope * expected) * expected).sum(dim=1).norm() / size
    return Estimate(slope.item(), (slope - half).item(), (slope + half).item())


@once
def missed_gain(reference: Reference) -> float | None:
    """How many times more a label moves the query's stream than the mean field expects, if clearly far from 1."""
    if not reference.induction_heads:
        return None
    field = mean_field(reference)
    gain = _gain(reference, field.mean_streams(reference.model.W_E[field.episodes.labels[:, -1]]))
    return gain.value if gain.low > _MOST_GAIN or gain.high < 1 / _MOST_GAIN else None


def require_mean_field(reference: Reference) -> None:
    if (gain := missed_gain(reference)) is not None:
        raise MechiclError(
            f"A forecast from the weights would be wrong for {reference.model.cfg.model_name}: a label moves the "
            f"query's stream {gain:.1f} times as far as the mean-field approximation expects. Measure its accuracy "
            "instead, with measure_accuracy or python -m mechicl evaluate."
        )


@once
def measured_streams(reference: Reference) -> Vectors:
    """For every label, the query's last stream in one episode whose context shows that label alone.

    Such a context copies more strongly than a usual one, so the labels' differences are scaled to the reference's.
    """
    model = reference.model
    episodes = mean_field(reference).episodes
    tokens = episodes.tokens[:1].repeat(model.cfg.d_vocab, 1)
    tokens[:, 1::2] = torch.arange(len(tokens), device=tokens.device)[:, None]
    with progress("Measuring each label's copy vector", len(tokens)) as advance:

        def last_stream(part: Int[Tensor, "n position"]) -> Float[Tensor, "n d_model"]:
            advance(len(part))
            return centred(model(part, stop_at_layer=model.cfg.n_layers)[:, -1])

        streams = in_batches(last_stream, tokens)
    streams -= streams[: reference.layout.trained_labels].mean(dim=0)
    return streams * _gain(reference, streams[episodes.labels[:, -1]]).value


def label_streams(reference: Reference) -> Vectors:
    """What each of the model's labels brings to the query's last stream, up to a constant."""
    if missed_gain(reference) is not None:
        return measured_streams(reference)
    return mean_field(reference).mean_streams(reference.model.W_E)


@once
def copy_vectors(reference: Reference) -> Vectors:
    """Of all the model's labels. Measured ones include what the query's MLPs make of them."""
    if missed_gain(reference) is not None:
        return measured_streams(reference)
    return mean_field(reference).copy_vectors(reference.model.W_E)
