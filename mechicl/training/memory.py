"""Refusing, before any work, a run that cannot fit in memory."""

import torch

from mechicl.config import MIN_IMAGES, Config
from mechicl.errors import MechiclError
from mechicl.model.cost import hidden_width, parameters
from mechicl.task.evaluations import BATCH
from mechicl.task.sampler import STEPS_PER_DRAW
from mechicl.training.pretrain import CLASSES_PER_STEP

Uses = dict[str, int]
"""Bytes, by the settings that lower them."""

# Bytes for each pixel of a batch, with and without a backward pass: a little under the peaks on a CPU.
_TRAINING_ENCODER = 200
_RUNNING_ENCODER = 56


def needed_bytes(config: Config) -> Uses:
    """The largest uses of memory in a run's hungriest stage. Small ones are left out, so the sum errs low."""
    kept = _kept(config)
    stages = _pretraining(config), kept | _step(config), kept | _evaluation(config)
    return max(stages, key=lambda uses: sum(uses.values()))


def _pretraining(config: Config) -> Uses:
    if config.encoder or config.init_from or (config.joint and not config.encoder_steps):
        return {}
    pixels = 2 * min(CLASSES_PER_STEP, config.classes) * config.image_size**2
    return {"--image-size": pixels * (_TRAINING_ENCODER if config.encoder_steps else _RUNNING_ENCODER)}


def _kept(config: Config) -> Uses:
    """From the first step to the last."""
    # Each weight has a gradient and two moments, and saving the state copies three of the four, twice.
    uses = {"--layers, --d-model, --mlp-width or --classes": 4 * 10 * parameters(config, _labels(config))}
    if not config.trains_on_pixels:
        # A class may have fewer images than --exemplars, but not fewer than this. Writing the table copies it twice.
        images = config.classes * min(config.exemplars, MIN_IMAGES) * (config.noise_draws if config.noise else 1)
        uses["--classes, --exemplars, --noise-draws or --d-model"] = 3 * 2 * images * config.d_model
    return uses


def _step(config: Config) -> Uses:
    tokens = config.batch_size * config.positions
    per_token = 4 * hidden_width(config)
    if config.architecture == "transformer":
        per_token = 8 * config.d_model + 3 * config.mlp_width + config.heads * config.positions
    per_pixel = _TRAINING_ENCODER if config.joint else _RUNNING_ENCODER
    return {
        "--batch-size, --pairs or --layers": 4 * config.layers * tokens * per_token,
        "--batch-size or --classes": 4 * 3 * config.batch_size * _labels(config),
        "--batch-size or --image-size": per_pixel * _pixels(config, config.batch_size),
        "--batch-size, --pairs or --exemplars": _sampling(config, STEPS_PER_DRAW * config.batch_size),
    }


def _evaluation(config: Config) -> Uses:
    batch = min(BATCH, config.eval_episodes)
    heads = config.layers * config.heads if config.architecture == "transformer" else 0
    return {
        # The mechanism's scores need every layer's attention, which is copied to stack it.
        "--pairs, --layers or --heads": 4 * 2 * batch * heads * config.positions**2,
        "--classes or --labels-per-class": 4 * batch * _labels(config),
        "--image-size or --pairs": _RUNNING_ENCODER * _pixels(config, batch),
        "--eval-episodes, --pairs or --exemplars": _sampling(config, config.eval_episodes),
    }


def _labels(config: Config) -> int:
    return config.classes * config.labels_per_class


def _pixels(config: Config, episodes: int) -> int:
    return episodes * (config.pairs + 1) * config.image_size**2 if config.trains_on_pixels else 0


def _sampling(config: Config, episodes: int) -> int:
    """The sampler compares each slot with every other, and shuffles each slot's images."""
    slots = config.pairs + 1
    return 8 * episodes * slots * (slots + 2 * config.exemplars)


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    import psutil  # A GPU host may lack it.

    return int(psutil.virtual_memory().total)


def require_memory(config: Config, device: torch.device) -> None:
    uses = needed_bytes(config)
    needed = sum(uses.values())
    total = total_bytes(device)
    if needed > total:
        raise MechiclError(
            f"This run needs about {needed / 1e9:,.1f} GB of memory or more, and this {device.type} device has "
            f"{total / 1e9:,.1f} GB: lower {max(uses, key=uses.__getitem__)}."
        )
