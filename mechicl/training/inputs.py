"""The first stage of a run: from characters to the images that the Transformer trains on."""

import torch

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights, under
from mechicl.model.encoder import Encoder
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.runs.matching import read_matching
from mechicl.seeds import stream
from mechicl.task.counterfactuals import images_needed
from mechicl.task.images.characters import Characters
from mechicl.task.images.pixel_bank import PixelBank, images_per_class
from mechicl.task.images.reading import NEW_DATA
from mechicl.task.images.sources import load_characters
from mechicl.task.layout import Layout
from mechicl.training.pretrain import embed_all, pretrain
from mechicl.training.starting import check_start, read_start, start_notices

MAX_IMAGES = 50_000_000


class RunInputs:
    """What a run reads from outside its folder. Reading it first means that bad input leaves no folder behind."""

    def __init__(self, config: Config, characters: Characters | None = None) -> None:
        self.config = config
        self.characters = characters or characters_for(config)
        self.layout = Layout.plan(config, len(self.characters.counts))
        self.borrowed = _borrow_encoder(config, self.characters) if config.encoder else None
        self.notices: list[str] = []
        if config.init_from:
            check_start(start := read_start(config), config, self.layout)
            self.borrowed = under("encoder.", start.weights)
            self.notices = start_notices(start, config, self.layout, self.characters)
        needed = images_needed(config.pairs)
        fewest = min(int(self.characters.counts.min()), config.exemplars)
        if 1 < fewest < needed:
            raise MechiclError(
                f"--pairs {config.pairs} needs {needed} images of each class, or an ICL episode would show its own "
                f"query, and some class has {fewest}: lower --pairs, or raise --exemplars or add images."
            )
        self.counts = images_per_class(self.characters, self.layout, config)
        if (images := int(self.counts.sum())) > MAX_IMAGES:
            raise MechiclError(
                f"These settings make {images:,} images, and the limit is {MAX_IMAGES:,}: lower --classes, --exemplars "
                "or --noise-draws."
            )

    def encoder(self, device: torch.device) -> Weights:
        """The encoder's weights when the Transformer starts: borrowed, pre-trained or, for a joint run, random."""
        config = self.config
        if self.borrowed is not None:
            return self.borrowed
        encoder = self._new_encoder(device)
        if config.encoder_steps or not config.joint:
            pretrain(encoder, self._bank(device), self.characters, config)
        return encoder.cpu().state_dict()

    def prepare(self, device: torch.device, weights: Weights | None = None) -> StoredImages:
        """``weights`` are what ``encoder`` returned, for a caller that has kept them."""
        config = self.config
        characters = self.characters
        weights = weights or self.encoder(device)
        embeddings = None
        if not config.trains_on_pixels:
            encoder = self._new_encoder(device)
            encoder.load_state_dict(weights)
            embeddings = embed_all(encoder, self._bank(device), config).cpu()
        return StoredImages(
            counts=self.counts,
            transforms=self.layout.transforms,
            fingerprint=characters.fingerprint,
            encoder=weights,
            embeddings=embeddings,
            characters=characters if config.trains_on_pixels else None,
            data_format=characters.data_format,
        )

    def _new_encoder(self, device: torch.device) -> Encoder:
        return Encoder.of(self.config, stream(self.config.seed, "encoder")).to(device)

    def _bank(self, device: torch.device) -> PixelBank:
        return PixelBank(self.characters, self.layout, self.counts, self.config.exemplars).to(device)


def characters_for(config: Config) -> Characters:
    """Read as the run that lends its encoder read them, if there is one."""
    lender = config.encoder or config.init_from
    return load_characters(config, RunFolder.find(lender).reading() if lender else NEW_DATA)


def _borrow_encoder(config: Config, characters: Characters) -> Weights:
    folder = RunFolder.find(config.encoder)
    lender, images = read_matching(folder)
    if lender.joint:
        raise MechiclError(f"--encoder {config.encoder} was trained jointly: name a run with a frozen encoder.")
    if (lender.image_size, lender.invert) != (config.image_size, config.invert):
        flags = f"--image-size {lender.image_size} --{'' if lender.invert else 'no-'}invert"
        raise MechiclError(f"--encoder {config.encoder} was trained on other images: add {flags}.")
    if lender.d_model != config.d_model:
        raise MechiclError(
            f"--encoder {config.encoder} gives vectors of width {lender.d_model}: use --d-model {lender.d_model}, or "
            "leave --encoder out."
        )
    if images.fingerprint != characters.fingerprint:
        raise MechiclError(
            f"--encoder {config.encoder} was trained on other data, so it may have seen this data's held-out "
            f"characters: use --data {lender.data}, or leave --encoder out."
        )
    if lender.heldout_characters < config.heldout_characters:
        raise MechiclError(
            f"--encoder {config.encoder} has seen some of the characters to hold out: "
            f"use --heldout-characters {lender.heldout_characters} or fewer."
        )
    return images.encoder
