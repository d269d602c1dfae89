"""Training as a call that returns the model."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from mechicl.config import Config, plain_number
from mechicl.devices import resolve_device
from mechicl.errors import MechiclError, check_function
from mechicl.model.hooked import HookedModel
from mechicl.progress import say
from mechicl.runs.checkpoint import Checkpoint
from mechicl.runs.folder import RunFolder
from mechicl.runs.loading import model_of
from mechicl.system import as_path
from mechicl.task.images.sources import ADAPTABLE
from mechicl.training import run
from mechicl.training.callbacks import Callbacks, Loss, OnStep
from mechicl.training.episode_source import MIXTURE, EpisodeSource
from mechicl.training.function_clamps import FunctionClamps, HookedRunner
from mechicl.training.monitor import is_built_in
from mechicl.training.options import Options
from mechicl.training.settings import configured, schedule_of
from mechicl.training.user_evaluations import Evaluations, clamped, evaluate
from mechicl.training.user_functions import UserFunctions
from probes import exact


@exact
def train_model(
    out: str | os.PathLike[str],
    preset: str | None = None,
    *,
    evaluations: Evaluations | None = None,
    episodes: EpisodeSource | None = None,
    loss: Loss | None = None,
    on_step: OnStep | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    save_every: int = Options.save_every,
    compile: bool = False,
    tensorboard: bool = False,
    max_minutes: float | None = None,
    **settings: Any,
) -> HookedModel:
    """Trains a model into a new folder, as ``python -m mechicl.train`` does.

    Args:
        out: The run's folder.
        preset: The settings to start from. By default ``quick``, or with ``init_from`` the checkpoint's.
        evaluations: Functions of the model, by name. Each is called on a copy for every row of metrics. It gives a
            number, or a dictionary of numbers that are stored as ``NAME_KEY``.
        episodes: A function of ``(step, sample)`` that gives each update's `Episodes`, ``batch_size`` of them, in place
            of the usual mixture. ``sample(kind, n, ...)`` is `sample_episodes` without the model and the seed. Its
            draws follow the run's seed and the step, which counts from 1.
        loss: A function of ``(logits, batch)`` that replaces the cross-entropy. It gets the query's logits ``[episode,
            output]`` and the `Episodes`, and gives a scalar.
        on_step: A function of ``(step, parameters)`` that is called after each update, without gradients.
            ``parameters`` maps ``W_E``, ``W_U``, ``b_U`` and names such as ``blocks.0.attn.W_Q`` to the live tensors,
            which it may edit in place. It must not return new ones.
        resume: Continue the run in ``out`` if there is one, or only load it if it has finished. It needs the same
            functions again.
        device: Where to train.
        save_every: Steps between saves of the state.
        compile: Compile the step. That rules out ``loss``, and functions as clamps.
        tensorboard: Also log the metrics for TensorBoard.
        max_minutes: Save and return after this long.
        **settings: The command's flags, with underscores. ``clamp`` also takes ``{hook point: function(activation,
            hook)}``, or a list of names and such pairs. Those functions hold in training, in its metrics and on the
            model returned.

    Returns:
        The trained `HookedModel`. It is on the CPU, unless ``device`` is named.

    Examples:
        >>> def no_bias(step, parameters):
        ...     parameters["b_U"].zero_()
        >>> trained = mechicl.train_model("runs/no-bias", "smoke", steps=2, tie_output=True, on_step=no_bias)
        >>> bool(trained.b_U.any())
        False
    """
    folder = RunFolder(as_path(out))
    for name in MIXTURE:
        if episodes is not None and name in settings:
            raise MechiclError(f"{name} shapes the usual episodes, which episodes= replaces: leave one of them out.")
    named, clamps = _split_clamps(settings.get("clamp"))
    if clamps and not named:
        del settings["clamp"]
    elif "clamp" in settings:
        settings["clamp"] = named
    minutes = plain_number(max_minutes)
    options = Options(str(device), plain_number(save_every, whole=True), compile, tensorboard, minutes)
    resuming = resume and folder.config_file.is_file()
    config = _stored_config(folder, preset, settings) if resuming else configured(preset, settings)
    functions = _user_functions(config, clamps, evaluations or {}, Callbacks(loss, on_step, episodes), options)
    try:
        with torch.enable_grad():
            if resuming:
                run.resume(folder.path, options, functions=functions)
            else:
                folder.require_unused("folder", "resume=True")
                run.start(config, folder.path, options, settings, functions=functions)
    except run.Paused as paused:
        say(f"{paused}, as max_minutes have passed. To continue, call train_model again with resume=True.")
    model = clamped(model_of(Checkpoint.read(folder.path, None), str(out)), clamps)
    return model if device == "auto" else model.to(resolve_device(device))


def _split_clamps(clamp: Any) -> tuple[list[Any], list[tuple[str, Callable[..., Any]]]]:
    """The names, and the functions with their hook points."""

    def is_pair(entry: Any) -> bool:
        return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], str) and callable(entry[1])

    if clamp is None or isinstance(clamp, str | Mapping) or is_pair(clamp) or not isinstance(clamp, Collection):
        clamp = [] if clamp is None else [clamp]
    entries = [each for entry in clamp for each in (entry.items() if isinstance(entry, Mapping) else [entry])]
    if not all(isinstance(entry, str) or is_pair(entry) for entry in entries):
        raise MechiclError('A clamp is a name, or a function with its hook point: {"blocks.0.attn.hook_z": function}.')
    return [name for name in entries if isinstance(name, str)], [
        (pair[0], pair[1]) for pair in entries if is_pair(pair)
    ]


def _stored_config(folder: RunFolder, preset: str | None, settings: dict[str, Any]) -> Config:
    """Checked against what the caller asks for. Sizes that the caller leaves open may have shrunk to fit the data."""
    stored = folder.read_config()
    afresh = preset and not stored.init_from
    asked = configured(preset, settings) if afresh else stored.override(schedule_of(preset) | settings)
    for name, value in asdict(asked.anchored()).items():
        if value != getattr(stored, name) and (name in settings or name not in ADAPTABLE):
            raise MechiclError(
                f"{folder.path} has {name}={getattr(stored, name)!r}, and cannot resume with {value!r}: put that back, "
                "or train into a new folder with init_from."
            )
    return stored


def _user_functions(
    config: Config, clamps: FunctionClamps, evaluations: Evaluations, callbacks: Callbacks, options: Options
) -> UserFunctions:
    if not isinstance(evaluations, Mapping) or not all(
        isinstance(k, str) and callable(v) for k, v in evaluations.items()
    ):
        raise MechiclError('evaluations maps names to functions of the model: write {"name": function}.')
    for name in filter(is_built_in, evaluations):
        raise MechiclError(f"A row of metrics has {name!r} already: give your evaluation another name.")
    for name, evaluation in evaluations.items():
        check_function(f"The evaluation {name}", evaluation, "model")
    if callbacks.loss is not None:
        check_function("loss", callbacks.loss, "logits", "batch")
    if callbacks.on_step is not None:
        check_function("on_step", callbacks.on_step, "step", "parameters")
    if callbacks.episodes is not None:
        check_function("episodes", callbacks.episodes, "step", "sample")
    if clamps and config.architecture != "transformer":
        raise MechiclError(f"An {config.architecture} has no hook points to clamp: leave clamp out.")
    if (clamps or callbacks.loss is not None) and options.compile:
        raise MechiclError("A step with loss= or with functions as clamps cannot be compiled: leave compile out.")
    runner = HookedRunner(config, clamps, resolve_device(options.device)) if clamps else None
    row = partial(evaluate, evaluations, clamps) if evaluations else None
    return UserFunctions(tuple(name for name, _ in clamps), runner, tuple(evaluations), row, callbacks)
