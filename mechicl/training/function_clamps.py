"""Training through the hooked Transformer, for clamps that are functions. The weights stay the fast twin's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.func import functional_call

from mechicl.config import Config
from mechicl.model.architecture import ModelConfig, Weights, initial_weights
from mechicl.model.clamps import Clamping
from mechicl.model.transformer import Transformer
from mechicl.seeds import seeded_globally, stream
from mechicl.task.episodes import interleave
from mechicl.training.fast.transformer import Trace

_TRIAL_LOGITS = 32

FunctionClamps = Sequence[tuple[str, Callable[..., Any]]]


class HookedRunner(Transformer):
    def __init__(self, config: Config, clamps: FunctionClamps, device: torch.device) -> None:
        """Tries the clamps on one fixed random batch, so that a faulty one fails before any work."""
        super().__init__(ModelConfig.of(config, labels := config.classes * config.labels_per_class))
        self.setup()
        self.to(device)
        for name, clamp in clamps:
            self.add_clamp(name, clamp)
        rng = stream(0, "trial")
        shape = (config.batch_size, config.pairs + 1)
        weights = {name: value.to(device) for name, value in initial_weights(config, labels, rng).items()}
        # Each episode repeats a few classes, as a bursty one does.
        few = torch.randint(labels, (shape[0], 3), generator=rng)
        ids = few.gather(1, torch.randint(3, shape, generator=rng)).to(device)
        images = torch.randn(*shape, config.d_model, generator=rng).to(device)
        with seeded_globally(0, device):
            logits = self.logits(weights, images, Clamping(config.clamps, ids[:, :-1], ids // config.labels_per_class))
        self.trial_logits = logits.detach().gather(1, ids[:, :1])[:_TRIAL_LOGITS, 0].nan_to_num().tolist()

    def forward(self, images: Float[Tensor, "n slot d_model"], clamping: Clamping) -> Float[Tensor, "n label"]:
        assert clamping.labels is not None
        self._announce(clamping)
        x = self._add_positions(interleave(images, F.embedding(clamping.labels, self.embed.W_E)))
        return self._read_out(self._run_blocks(x, clamping), clamping, query_only=True)

    def logits(self, weights: Weights, images: Tensor, clamping: Clamping) -> Tensor:
        self.cfg.d_vocab = len(weights["embed.W_E"])
        return functional_call(self, weights, (images, clamping))

    def trace(self, weights: Weights, images: Tensor, clamping: Clamping) -> Trace:
        sites = "hook_pattern", "hook_attn_out", "hook_mlp_out", "hook_resid_post"
        cache, hooks, _ = self.get_caching_hooks(lambda name: name.endswith(sites))
        with self.hooks(hooks):
            self.logits(weights, images, clamping)
        patterns, attended, recalled, streams = ([x for name, x in cache.items() if name.endswith(s)] for s in sites)
        zero = torch.zeros_like(streams[-1])
        heads = sum(attended, zero) - sum(bias for name, bias in weights.items() if name.endswith("b_O"))
        return Trace(torch.stack(patterns, dim=1), heads[:, -1], sum(recalled, zero)[:, -1], streams[-1][:, -1])
