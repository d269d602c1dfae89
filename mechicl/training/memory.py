"""Refusing, before any work, a run that cannot fit in memory."""

import torch

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.cost import hidden_width, parameters
from mechicl.task.sampler import STEPS_PER_DRAW


def needed_bytes(config: Config, labels: int) -> dict[str, int]:
    """The largest uses of memory, by the settings that lower each. Small ones are left out, so the sum errs low."""
    slots, tokens = config.pairs + 1, config.batch_size * config.positions
    per_token = 4 * hidden_width(config)
    if config.architecture == "transformer":
        per_token = 8 * config.d_model + 3 * config.mlp_width + config.heads * config.positions
    pixels = config.batch_size * slots * config.image_size**2 if config.joint else 0
    return {
        # Each weight has a gradient and two moments, and saving the state copies three of the four, twice.
        "--layers, --d-model, --mlp-width or --classes": 4 * 10 * parameters(config, labels),
        "--batch-size, --pairs or --layers": 4 * config.layers * tokens * per_token,
        "--batch-size or --classes": 4 * 3 * config.batch_size * labels,
        "--batch-size or --image-size": 4 * 24 * pixels,
        # The sampler compares each slot with every other, and shuffles each slot's images.
        "--batch-size, --pairs or --exemplars": STEPS_PER_DRAW
        * config.batch_size
        * slots
        * 8
        * (slots + 2 * config.exemplars),
    }


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    import psutil  # A GPU host may lack it.

    return int(psutil.virtual_memory().total)


def require_memory(config: Config, device: torch.device) -> None:
    parts, total = needed_bytes(config, config.classes * config.labels_per_class), total_bytes(device)
    if (needed := sum(parts.values())) > total:
        raise MechiclError(
            f"This run needs about {needed / 1e9:,.0f} GB of memory or more, and this {device.type} device has "
            f"{total / 1e9:,.0f} GB: lower {max(parts, key=parts.__getitem__)}."
        )
