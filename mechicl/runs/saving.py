"""Storing a model as it now is, edits included."""

import os
from typing import Any

import torch

from mechicl.errors import MechiclError
from mechicl.model.architecture import Weights, has_hooks, sinusoids, under
from mechicl.model.episode_model import EpisodeModel
from mechicl.runs.checkpoint import POSITION_CODE
from mechicl.runs.folder import RunFolder
from mechicl.runs.images import StoredImages
from mechicl.runs.loading import build
from mechicl.runs.matching import origin
from mechicl.runs.storage import write_tensors
from mechicl.system import as_path


@torch.no_grad()
def save(model: EpisodeModel, folder: str | os.PathLike[str]) -> None:
    """Writes the model into a new folder, which `load`, every command and ``--init-from`` open. It stands alone.

    Edits to any weight are kept, in float32, and so are weight processing and named clamps. Hooks are code, so a model
    that has any is refused. Pictures from ``tokenize`` are not kept: tokenizing them again gives the same tokens.

    Args:
        model: A model from `load` or `train_model`.
        folder: A folder that does not exist yet, or is empty.

    Examples:
        >>> mechicl.save(model, "runs/copy")
        >>> mechicl.load("runs/copy").W_U.equal(model.W_U)
        True
    """
    if not isinstance(model, EpisodeModel):
        raise MechiclError(f"Cannot save {model!r:.60}: give the model first, as in mechicl.save(model, folder).")
    if has_hooks(model):
        raise MechiclError(
            "This model has hooks, and the saved one would compute without them: remove them first, as with "
            "model.reset_hooks(including_permanent=True)."
        )
    if model._sampler is None:
        raise MechiclError(
            f"{model.cfg.model_name} does not record its classes, which a checkpoint needs: keep its file."
        )
    target = RunFolder(as_path(folder))
    config = model.config
    weights = {name: _plain(value) for name, value in model._weights().items()}
    _check(model, weights)
    if not (code := _plain(model._position_code)).equal(
        sinusoids(config.positions, config.d_model).to(model.cfg.dtype)
    ):
        weights[POSITION_CODE] = code
    images = _images(model, under("encoder.", weights))
    notes: dict[str, Any] = {"step": 0, "steps_before": model.steps_trained, "centred": model.embed.centred}
    # The config is what makes the folder a checkpoint.
    with target.written_whole("folder", last=target.config_file.name) as staging:
        images.save(staging / "images.safetensors")
        write_tensors(RunFolder(staging).model_file, weights, notes | origin(config, images))
        RunFolder(staging).write_config(config)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _make_up(model: torch.nn.Module) -> dict[str, tuple[object, ...]]:
    """What decides the logits and is not stored."""
    parts = model.named_modules()
    return {name: (type(part), getattr(part, "eps", None), "forward" in vars(part)) for name, part in parts}


def _check(model: EpisodeModel, weights: Weights) -> None:
    try:
        fits = _make_up(copy := build(weights, model.config, "")).items() <= _make_up(model).items()
        fits = fits and copy.cfg.d_vocab == model.cfg.d_vocab
    except MechiclError:
        fits = False
    if not fits:
        raise MechiclError(
            "This model's layers, shapes or code were changed, and no longer fit its config: edit its weights only."
        )
    for name, value in weights.items():
        if value.isnan().any():
            raise MechiclError(f"{name} holds NaN, so the model would compute nothing: undo the edit that made it.")


def _images(model: EpisodeModel, encoder: Weights) -> StoredImages:
    """The encoder's outputs where they are all at hand, and the pixels where they are not or its run stored them."""
    vectors = model.embed.all_stored()
    characters = model._characters
    sampler = model.sampler
    if vectors is not None:
        vectors = _plain(vectors)
        vectors = vectors.half() if vectors.half().float().equal(vectors) else vectors
        characters = characters if model.config.trains_on_pixels else None
    return StoredImages(
        counts=sampler.counts.cpu(),
        transforms=sampler.layout.transforms,
        fingerprint=model.data_fingerprint,
        encoder=encoder,
        embeddings=vectors,
        characters=characters,
        data_format=model.data_format,
    )
