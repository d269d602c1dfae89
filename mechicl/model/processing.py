"""TransformerLens's weight processing, which simplifies a model's weights and keeps its predictions."""

from typing import Any

import torch
from transformer_lens import ActivationCache

from mechicl.model.final_gain import NormedStream
from mechicl.model.transformer import Transformer

_NORMS = ("ln1.", "ln2.", "ln_final.")


@torch.no_grad()
def process_weights(model: Transformer, **steps: bool) -> None:
    """A folded LayerNorm stays in the model, with a gain of 1 and a bias of 0."""
    # It brings in every architecture that TransformerLens knows, which takes two seconds.
    from transformer_lens.weight_processing import ProcessWeights

    weights: dict[str, torch.Tensor] = {n: p for n, p in model.named_parameters() if not n.startswith("encoder.")}
    weights["pos_embed.W_pos"] = model.pos_embed.W_pos
    processed = ProcessWeights.process_weights({name: x.clone() for name, x in weights.items()}, model.cfg, **steps)
    for name, weight in weights.items():
        if steps["fold_ln"] and any(norm in name for norm in _NORMS):
            weight.fill_(1 if name.endswith(".w") else 0)
        else:
            weight.copy_(processed[name])
    model.embed.centred |= steps["center_writing_weights"]


class Cache(ActivationCache):
    """Guards the one recipe of TransformerLens's tutorials that needs folded weights."""

    def accumulated_resid(
        self, layer: Any = None, incl_mid: bool = False, apply_ln: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        model: Any = self.model
        found = super().accumulated_resid(layer, incl_mid, apply_ln, *args, **kwargs)
        if not (apply_ln and layer in (None, -1, model.cfg.n_layers)):
            return found
        if isinstance(found, tuple):
            return NormedStream.of(found[0], model.ln_final.w), *found[1:]
        return NormedStream.of(found, model.ln_final.w)
