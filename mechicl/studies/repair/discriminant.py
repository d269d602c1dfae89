"""Output weights that read each label's copy vector: the edit that follows from the mechanism."""

import torch

from mechicl.studies.shared.copy_vectors import copy_vectors, reference_streams
from mechicl.studies.shared.reference import Reference, once
from mechicl.studies.shared.unembedding import Output, folded_unembedding, only_for, with_folded_unembedding

_RIDGE = 0.05


@once
def discriminant(reference: Reference) -> Output:
    """Fisher's linear discriminant of what each label brings to the query, against all else that varies there.

    Its scale and its bias are those with which middle-rank labels keep their mean logit. No gradient is taken, and no
    accuracy is looked at.
    """
    model = reference.model
    final = reference_streams(reference)
    right = reference.episodes.labels[:, -1]
    weights, biases = folded_unembedding(model)
    signal = copy_vectors(reference)
    noise = final - signal[right]
    scale = final.square().mean(dim=1).sqrt().mean()
    covariance = noise.T.cov()
    covariance += (_RIDGE * covariance.diagonal().mean() + 1e-12) * torch.eye(len(covariance)).to(covariance)
    readers = torch.linalg.solve(covariance, signal.T).T
    readers /= (readers * signal).sum(dim=1, keepdim=True).clamp(min=1e-12).sqrt()
    readers *= (weights * signal)[right].sum() / (readers * signal)[right].sum().clamp(min=1e-12)
    usual = noise.mean(dim=0) / scale
    return with_folded_unembedding(model, readers, (weights[right] @ usual + biases[right]).mean() - readers @ usual)


def sparing(reference: Reference, spared: int) -> Output:
    """The `discriminant` for all trained labels but those of the ``spared`` commonest classes."""
    layout = reference.layout
    labels = range(max(0, layout.trained - spared) * layout.labels_per_class)
    return only_for(reference.model, labels, discriminant(reference))
