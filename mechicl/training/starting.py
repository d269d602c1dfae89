"""``--init-from``: the checkpoint that a run starts from, checked against the run's data."""

import torch

from mechicl.config import Config, flag_of
from mechicl.errors import MechiclError
from mechicl.model.architecture import sinusoids
from mechicl.runs.checkpoint import POSITION_CODE, Checkpoint
from mechicl.runs.folder import RunFolder
from mechicl.task.images.characters import Characters
from mechicl.task.layout import Layout


def read_start(config: Config) -> Checkpoint:
    start = Checkpoint.read(config.init_from, None if config.init_step < 0 else config.init_step)
    if POSITION_CODE in start.weights:
        # LayerNorm cannot see the centring that weight processing does.
        change = start.weights[POSITION_CODE] - sinusoids(config.positions, config.d_model)
        if not torch.allclose(change, change[:, :1], atol=1e-5):
            raise MechiclError(
                f"--init-from {config.init_from} has an edited W_pos, and training's is fixed: undo that."
            )
    return start


def require_choice_of_clamps(config: Config, chosen: bool) -> None:
    """Named clamps carry over. Functions cannot, so the user must say what takes their place."""
    if config.init_from and not chosen and (points := RunFolder.find(config.init_from).functions()["clamps"]):
        raise MechiclError(
            f"--init-from {config.init_from} trained with functions as clamps on {', '.join(points)}, and is another "
            "model without them: give them again as clamp= in mechicl.train_model, or lift them with --clamp none."
        )


def check_start(start: Checkpoint, config: Config, layout: Layout) -> None:
    if (labels := len(start.weights["embed.W_E"])) != layout.labels:
        kept = (f"{flag_of(name)} {getattr(start.config, name)}" for name in ("classes", "heldout_characters"))
        raise MechiclError(
            f"--init-from {config.init_from} has {labels:,} outputs, and this data needs {layout.labels:,}: it had "
            f"{', '.join(kept)} and --labels-per-class {start.config.labels_per_class}, so use those."
        )
    if config.tie_output and not start.weights["unembed.W_U"].equal(start.weights["embed.W_E"].T):
        raise MechiclError(
            f"--tie-output needs output weights that equal the label embeddings, and those of {config.init_from} "
            "differ: give --no-tie-output, or set model.W_U to model.W_E.T and save the model first."
        )


def start_notices(start: Checkpoint, config: Config, layout: Layout, characters: Characters) -> list[str]:
    """What a user who gave only ``--init-from`` might not expect."""
    notices = [f"Starting from {config.init_from}, after its {start.steps:,} steps, with a new optimiser and warm-up."]
    for name, off in (("freeze", "none"), ("weight_decay", 0), ("clamp", "none"), ("reset_labels_every", 0)):
        if (value := getattr(config, name)) and value == getattr(start.config, name):
            notices.append(f"It keeps {flag_of(name)} {value}; {off} would lift that.")
    if callbacks := start.folder.functions()["callbacks"]:
        notices.append(f"It trained with {' and '.join(callbacks)}, which apply only if given again.")
    for name in ("image_size", "invert"):
        if getattr(config, name) != getattr(start.config, name):
            notices.append(f"Its encoder learned under another {flag_of(name)}, and may see these images badly.")
    if characters.fingerprint != start.images.fingerprint or layout != start.images.layout(start.config):
        notices.append("Its classes were others, so its labels change meaning, and it may know the held-out ones.")
    return notices
