"""What the commands that study a checkpoint share."""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechicl.cli.command import Parser
from mechicl.config import MAX_SEED
from mechicl.errors import MechiclError
from mechicl.shipped import shipped_names
from mechicl.system import check_writable
from mechicl.task.kinds import COUNTERFACTUALS, OF_TRAINING_CLASSES

if TYPE_CHECKING:
    from mechicl.model.hooked import HookedModel

DEFAULT_CHECKPOINT = "omniglot-zipf"
_MAX_EPISODES = 100_000


class CheckpointParser(Parser):
    """With ``episodes``, it has ``--episodes`` and ``--seed``. With ``figure``, it has ``--out`` for one."""

    def __init__(self, command: str, description: str | None, episodes: int = 0, figure: bool = False) -> None:
        super().__init__(command, description)
        help = f"{', '.join(shipped_names())} or a run folder (default: %(default)s)"
        self.add_argument("--checkpoint", default=DEFAULT_CHECKPOINT, help=help)
        self.add_argument("--step", type=int, help="open the run's snapshot of this step")
        self.add_argument("--no-clamps", action="store_true", help="lift the clamps that the run trained with")
        if episodes:
            self.add_number("--episodes", episodes, 2, _MAX_EPISODES, "episodes behind each figure")
            self.add_number("--seed", 0, 0, MAX_SEED, "seed of the episodes")
        if figure:
            help = "the figure's file, ending in .png, .svg or .pdf (default: %(default)s)"
            self.add_argument("--out", type=figure_path, default=f"{command}.png", metavar="FILE", help=help)

    def add_label_ranks(self) -> None:
        help = "frequency ranks of the episodes' labels; 1 is the commonest (default: 800 1200, if the model has them)"
        add = self.add_mutually_exclusive_group().add_argument
        add("--label-ranks", type=int, nargs=2, metavar=("FIRST", "LAST"), help=help)
        add("--untrained-labels", action="store_true", help="instead, the labels that training never shows")

    def add_data(self, purpose: str) -> None:
        help = f"the checkpoint's data, {purpose}; omniglot downloads it (default: that data, if this machine has it)"
        self.add_argument("--data", help=help)

    def add_counterfactual(self, choices: Iterable[str] = COUNTERFACTUALS) -> None:
        help = "what differs from the clean episode; swap-class and conflict show the training classes that own "
        help += "--label-ranks, by default 1 to 10 (default: %(default)s)"
        self.add_argument("--counterfactual", choices=list(choices), default="swap-labels", help=help)


def figure_path(text: str) -> Path:
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a figure's file: give a name that ends in .png, .svg or .pdf")
    try:
        check_writable(path)
    except MechiclError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from error
    return path


@contextmanager
def opened(args: argparse.Namespace, probing: bool = True) -> Iterator["HookedModel"]:
    """Yields the model, and fills in the flags whose defaults depend on it. A probe's refusal becomes the command's."""
    from mechicl.devices import configure
    from mechicl.model.recurrent import RecurrentModel
    from mechicl.progress import say
    from mechicl.runs.loading import load
    from mechicl.task.layout import UNTRAINED
    from probes import ProbeError

    data = getattr(args, "data", None)
    model = load(args.checkpoint, step=args.step, device=args.device, data=data, clamps=not args.no_clamps)
    if model.config.clamp:
        say(f"{args.checkpoint} holds the clamps that it trained with ({model.config.clamp}); --no-clamps lifts them.")
    if probing and isinstance(model, RecurrentModel):
        model.refuse_probing()
    configure(model.embed.W_E.device)
    args.device = model.cfg.device
    if "label_ranks" in args:
        layout = model.sampler.layout
        recall = getattr(args, "counterfactual", None) in OF_TRAINING_CLASSES
        args.label_ranks = tuple(args.label_ranks or (layout.commonest_ranks() if recall else layout.middle_ranks()))
        if args.untrained_labels:
            args.label_ranks = UNTRAINED
    try:
        yield model
    except ProbeError as error:
        hint = " A clamp is no part of the weights, and --no-clamps lifts it." if model.config.clamp else ""
        raise MechiclError(f"{error}{hint}") from error


def with_pictures(model: "HookedModel", args: argparse.Namespace) -> tuple["HookedModel", str]:
    """The model with the data that it was trained on, if that is on this machine, and if not, why not."""
    from mechicl.runs.loading import load
    from mechicl.task.images.sources import is_at_hand

    data = model.config.data
    if model.has_pixels:
        return model, ""
    if not model.has_classes or not is_at_hand(data):
        return model, "They are not on this machine."
    try:
        return load(args.checkpoint, step=args.step, device=args.device, data=data, clamps=not args.no_clamps), ""
    except MechiclError as error:
        return model, str(error)


def provenance(args: argparse.Namespace, *flags: str) -> dict[str, Any]:
    """The flags that a JSON result records."""
    lifted = ["no_clamps"] if args.no_clamps else []
    return {flag: getattr(args, flag) for flag in ("checkpoint", "step", *lifted, "episodes", "seed", "device", *flags)}
