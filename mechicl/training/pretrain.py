"""Contrastive pre-training of the encoder, and the table of its outputs."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Generator, Tensor

from mechicl.config import Config
from mechicl.model.encoder import Encoder
from mechicl.model.fast_encoder import encode
from mechicl.progress import progress
from mechicl.seeds import stream
from mechicl.task.images.characters import Characters
from mechicl.task.images.pixel_bank import PixelBank, TokenPixels, first_ids
from mechicl.task.layout import TRANSFORMS

CLASSES_PER_STEP = 96
_SHARPNESS = 10.0
_PEAK_RATE = 1e-2
_OUTPUT_STD = 0.5
_CALIBRATION_BATCHES = 16


def draw_pairs(
    counts: Int[Tensor, " character"], heldout: int, rng: Generator
) -> tuple[Int[Tensor, " class"], Int[Tensor, "2 class"], Int[Tensor, "2 class"]]:
    """The character, two exemplars and transform of up to 96 different classes. No character is a held-out one."""
    classes = torch.randperm((len(counts) - heldout) * TRANSFORMS, generator=rng)[:CLASSES_PER_STEP]
    character = heldout + classes // TRANSFORMS
    available = counts[character]
    first, gap = torch.randint(2**31, (2, len(classes)), generator=rng)
    exemplars = torch.stack([first, first + 1 + gap % (available - 1).clamp(min=1)]) % available
    return character, exemplars, (classes % TRANSFORMS).expand(2, -1)


def pretrain(encoder: Encoder, bank: PixelBank, characters: Characters, config: Config) -> None:
    """Teaches the encoder to match two images of a class among 96, then standardises its outputs.

    A head has few dimensions to match images in. The fewer channels the images vary along, the sooner ICL sets in.
    """
    rng = stream(config.seed, "pretrain")
    device = bank.drawings.device
    starts = first_ids(characters.counts)
    usable = characters.counts.clamp(max=config.exemplars)

    def batch() -> Float[Tensor, "image size size"]:
        character, exemplar, transform = draw_pairs(usable, config.heldout_characters, rng)
        pixels = bank.render((starts[character] + exemplar).to(device), transform.to(device)).flatten(0, 1)
        return _noisy(pixels, config.noise, rng)

    # Spread out, so that they share the stream with fast and slow sinusoids alike.
    used = min(config.encoder_channels, config.d_model)
    encoder.gain.copy_(torch.zeros(config.d_model).index_fill(0, torch.arange(used) * config.d_model // used, 1))
    if config.encoder_steps:
        optimizer = torch.optim.Adam(encoder.train().parameters(), fused=True)
        # OneCycleLR divides by the length of each phase, which is zero in the very shortest runs.
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_RATE, total_steps=max(config.encoder_steps, 10))
        with progress("Pre-training the encoder", config.encoder_steps) as advance:
            for _ in range(config.encoder_steps):
                optimizer.zero_grad()
                _contrastive_loss(encode(encoder, batch())).backward()
                optimizer.step()
                schedule.step()
                advance(1)
        optimizer.zero_grad()
    with torch.no_grad():
        outputs = torch.cat([encode(encoder.eval(), batch()) for _ in range(_CALIBRATION_BATCHES)])
        encoder.centre.copy_(outputs.mean(dim=0))
        encoder.gain.mul_(_OUTPUT_STD / (outputs - encoder.centre).std())


def _noisy(pixels: Float[Tensor, "*shape"], std: float, rng: Generator) -> Float[Tensor, "*shape"]:
    return pixels + std * torch.randn(pixels.shape, generator=rng).to(pixels.device) if std else pixels


def _contrastive_loss(outputs: Float[Tensor, "image d_model"]) -> Float[Tensor, ""]:
    first, second = F.normalize(outputs - outputs.mean(dim=0), dim=1).chunk(2)
    similarity = _SHARPNESS * first @ second.T
    target = torch.arange(len(first), device=first.device)
    return (F.cross_entropy(similarity, target) + F.cross_entropy(similarity.T, target)) / 2


@torch.no_grad()
def embed_all(encoder: Encoder, bank: PixelBank, config: Config) -> Float[Tensor, "image d_model"]:
    """The frozen encoder's output for every image id, in half precision."""
    ids = torch.arange(len(bank.source), device=bank.source.device)
    rows = []
    pixels = TokenPixels(bank, config)
    with progress(f"Embedding {len(ids):,} images", len(ids)) as advance:
        for part in ids.split(pixels.batch):
            rows.append(encode(encoder.eval(), pixels(part)).half())
            advance(len(part))
    return torch.cat(rows)
