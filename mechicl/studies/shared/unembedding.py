"""The output layer with the final LayerNorm folded in, and the way back to ``W_U`` and ``b_U``."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechicl.model.architecture import fold_norm
from mechicl.model.hooked import HookedModel

Output = tuple[Float[Tensor, "d_model label"], Float[Tensor, " label"]]
"""``W_U`` and ``b_U``."""


def folded_unembedding(model: HookedModel) -> tuple[Float[Tensor, "label d_model"], Float[Tensor, " label"]]:
    """Each label's output weights and bias, with the final LayerNorm folded in, less their mean over trained labels.

    The softmax cannot see that mean, so a logit here is measured from the average label's.
    """
    weights = fold_norm(model.ln_final.w, model.W_U).T
    biases = model.b_U + model.ln_final.b @ model.W_U
    trained = model.sampler.layout.trained_labels
    return weights - weights[:trained].mean(dim=0), biases - biases[:trained].mean()


def with_folded_unembedding(
    model: HookedModel, weights: Float[Tensor, "label d_model"], biases: Float[Tensor, " label"]
) -> Output:
    """The output layer that has this `folded_unembedding`, about the same average label."""
    old_weights, old_biases = folded_unembedding(model)
    gain = model.ln_final.w
    change = torch.where(gain == 0, 0, (weights - old_weights) / gain)
    return model.W_U + change.T, model.b_U + biases - old_biases - change @ model.ln_final.b


def only_for(model: HookedModel, labels: range, new: Output) -> Output:
    """The model's own output layer, but for these labels."""
    chosen = slice(labels.start, labels.stop)
    W_U = model.W_U.clone()
    b_U = model.b_U.clone()
    W_U[:, chosen] = new[0][:, chosen]
    b_U[chosen] = new[1][chosen]
    return W_U, b_U
