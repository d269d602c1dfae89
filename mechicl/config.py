"""Everything that decides a training run's result, and the presets."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from mechicl.errors import MechiclError, nearest
from mechicl.parts import Clamp, Part, check_part, clamp_names, clamps_in, parts_in
from mechicl.shipped import shipped_names

MIN_IMAGES = 7
"""A bursty episode whose two classes coincide shows seven different images of one class."""

NAMED_SOURCES = ("glyphs", "omniglot")
LISTS = ("freeze", "decay_on", "clamp")
"""The settings that list names. Each is stored as one text, with commas between them."""
CHECKPOINTS = ("encoder", "init_from")
"""The settings that name a checkpoint."""
INKS = ("auto", "dark", "light")
MAX_SEED = 2**32 - 1
_MANY = 1_000_000
_LONG = 10**12
_MAX_LABELS = 10_000_000
_MAX_SNAPSHOTS = 100_000
_MAX_WIDTH = 2048
_MAX_PAIRS = 128


def _setting(
    default: Any, help: str, low: float | None = None, high: float | None = None, choices: tuple[str, ...] = ()
) -> Any:
    return field(default=default, metadata={"help": help, "low": low, "high": high, "choices": choices})


@dataclass(frozen=True)
class Config:
    """A training run. The defaults are the ``quick`` preset."""

    data: str = _setting("glyphs", "glyphs, omniglot, or a folder or zip with one folder of images for each class")
    ink: str = _setting("auto", "of image files; auto inverts those that are light on dark", choices=INKS)
    glyphs: int = _setting(1623, "synthetic characters that --data glyphs has; Omniglot has as many", 4, 100_000)
    classes: int = _setting(12_800, "training classes; past the characters, rotations and flips count", 2, _MANY)
    heldout_characters: int = _setting(23, "characters kept out of all training, for the ICL evaluation", 2, _MANY)
    p_bursty: float = _setting(0.9, "share of training episodes that are bursty", 0, 1)
    alpha: float = _setting(1.0, "Zipf exponent: the class of rank r is drawn in proportion to r^-alpha", 0, 10)
    ranking_seed: int = _setting(0, "shuffles which training characters are common; 0 keeps their order", 0, MAX_SEED)
    labels_per_class: int = _setting(1, "labels that each class can take", 1, 100)
    exemplars: int = _setting(20, f"images used of each class: 1, or at least {MIN_IMAGES}", 1, 1000)
    noise: float = _setting(0.0, "standard deviation of Gaussian pixel noise", 0, 10)
    noise_draws: int = _setting(0, "embed this many noisy copies of each image once; 0 draws noise every step", 0, 1000)
    pairs: int = _setting(8, "image-label pairs before the query", 2, _MAX_PAIRS)
    supports: int = _setting(0, "exact matches of the query in a bursty episode; 0 draws as the paper does", 0)
    cycle_ranks: bool = _setting(False, "move every class through every rank, so that all are seen equally often")
    p_repeat: float = _setting(0.0, "share of bursty episodes whose query is an exact repeat of its supports", 0, 1)
    p_relabel: float = _setting(0.0, "share of bursty episodes whose two bursty classes take random labels", 0, 1)

    architecture: str = _setting("transformer", "the sequence model", choices=("transformer", "lstm", "rnn"))
    match_parameters: bool = _setting(False, "widen an LSTM or RNN to the Transformer's parameter count")
    layers: int = _setting(4, "Transformer blocks, or recurrent layers", 1, 96)
    d_model: int = _setting(64, "width of the residual stream, and of the encoder's output", 4, _MAX_WIDTH)
    heads: int = _setting(8, "attention heads of each block; they share the width evenly", 1, _MAX_WIDTH)
    mlp_width: int = _setting(256, "neurons of each block's MLP; 0 gives attention only", 0, 8 * _MAX_WIDTH)
    image_size: int = _setting(28, "side of the images in pixels", 16, 224)
    invert: bool = _setting(True, "show the encoder ink as 1 and paper as 0; for light-on-dark files, see --ink")
    encoder: str = _setting("", "a checkpoint whose frozen encoder to reuse, in place of pre-training one")
    encoder_steps: int = _setting(500, "steps of contrastive pre-training for the encoder", 0, _LONG)
    encoder_channels: int = _setting(12, "output channels that pre-training uses; the rest stay at 0", 2, _MAX_WIDTH)
    joint: bool = _setting(False, "train the encoder together with the Transformer")
    norm_episodes: int = _setting(0, "with --joint, episodes that share batch norm's statistics; 0 is all", 0, 4096)
    init: str = _setting("quick", "scales of the initial weights", choices=("quick", "paper"))
    label_scale: float = _setting(1.0, "factor on the initial label embeddings", 1e-6, 1e6)
    final_gain: float = _setting(1.0, "initial gain of the last LayerNorm, which scales the logits", 1e-6, 1e6)
    copy_output: bool = _setting(True, "start the output weights as a copy of the label embeddings")
    tie_output: bool = _setting(False, "make the output weights and the label embeddings one parameter")
    init_from: str = _setting("", "a checkpoint whose weights and settings to start from")
    init_step: int = _setting(-1, "with --init-from, the step of a snapshot; -1 is the last weights", -1, _LONG)

    freeze: str = _setting("", "parts that do not train, as in W_E,W_U,L0,L1H3,L0MLP")
    weight_decay: float = _setting(0.0, "strength of decoupled weight decay, as in AdamW", 0, 1e6)
    decay_on: str = _setting("", "parts whose matrices decay, named as for --freeze; by default all")
    reset_labels_every: int = _setting(0, "draw the label embeddings and output weights afresh at this interval", 0)
    reset_labels_share: float = _setting(0.5, "the share of the steps, from the first, that has those resets", 0, 1)
    clamp: str = _setting("", "previous-token, match or copy, held at its ideal; match:L1H3 names the head")

    steps: int = _setting(4500, "training steps", 1, _LONG)
    batch_size: int = _setting(32, "episodes a step", 1, 4096)
    learning_rate: float = _setting(1.5e-3, "Adam's peak rate", 1e-12, 1e12)
    label_rate_scale: float = _setting(1.0, "factor on the rate of the label embeddings and output weights", 0, 1000)
    adam_epsilon: float = _setting(1e-8, "added to Adam's denominator; a larger one damps tiny gradients", 1e-30, 1)
    warmup_steps: int = _setting(500, "steps of linear warm-up", 1, _LONG)
    schedule: str = _setting(
        "linear-tail",
        "after warm-up: constant with linear decay over the last quarter, inverse square root, or constant",
        choices=("linear-tail", "inverse-sqrt", "constant"),
    )
    precision: str = _setting("auto", "auto is bf16 on a GPU that has it, else fp32", choices=("auto", "fp32", "bf16"))
    seed: int = _setting(0, "seed of the initial weights and the episodes", 0, MAX_SEED)

    eval_every: int = _setting(500, "steps between rows of metrics", 1)
    eval_episodes: int = _setting(512, "episodes of each evaluation in a row of metrics", 1, 100_000)
    snapshots: int = _setting(8, "evenly spaced snapshots to keep, beside that of step 0", 0)

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, plain_value(setting.name, getattr(self, setting.name)))
            _check(setting, getattr(self, setting.name))
        if 1 < self.exemplars < MIN_IMAGES:
            raise MechiclError(
                f"--exemplars {self.exemplars} is too few for a bursty episode: use 1, or at least {MIN_IMAGES}."
            )
        if self.match_parameters and self.architecture == "transformer":
            raise MechiclError("--match-parameters widens a recurrent model: add --architecture lstm or rnn.")
        if self.noise_draws and self.joint:
            raise MechiclError("--noise-draws stores a frozen encoder's outputs: leave it out with --joint.")
        if (self.classes + self.heldout_characters) * self.labels_per_class > _MAX_LABELS:
            raise MechiclError(f"The limit is {_MAX_LABELS:,} labels: lower --classes or --labels-per-class.")
        check_range("--snapshots", min(self.snapshots, self.steps), 0, _MAX_SNAPSHOTS)
        if self.supports:
            _check_supports(self)
        _check_model(self)

    @property
    def positions(self) -> int:
        return 2 * self.pairs + 1

    @property
    def clamps(self) -> tuple[Clamp, ...]:
        return clamps_in(self.clamp, self)

    def parts(self, setting: str) -> list[Part]:
        """Of ``freeze`` or ``decay_on``."""
        return parts_in(flag_of(setting), getattr(self, setting))

    @property
    def trains_on_pixels(self) -> bool:
        """Whether every step must run the encoder, as opposed to looking its outputs up."""
        return self.joint or (self.noise > 0 and not self.noise_draws)

    def ignored(self, given: Collection[str]) -> list[str]:
        """A notice for each ``given`` setting that the others leave without effect."""
        lender = "--init-from" if self.init_from else "--encoder" if self.encoder else ""
        pretrains = not lender and (self.encoder_steps or not self.joint)
        blocks = self.architecture == "transformer", "on a recurrent model"
        needs = {
            "ink": (self.data != "glyphs", "with --data glyphs"),
            "glyphs": (self.data == "glyphs", "without --data glyphs"),
            "noise_draws": (self.noise, "without --noise"),
            "norm_episodes": (self.joint, "without --joint"),
            "encoder_steps": (not lender, f"with {lender}"),
            "encoder_channels": (pretrains, "without pre-training"),
            "heads": blocks,
            "mlp_width": (blocks[0] or self.match_parameters, blocks[1]),
            **dict.fromkeys(("init", "label_scale", "final_gain"), (not self.init_from, "with --init-from")),
            "copy_output": (
                not (self.init_from or self.tie_output),
                f"with {'--init-from' if self.init_from else '--tie-output'}",
            ),
            "reset_labels_share": (self.reset_labels_every, "without --reset-labels-every"),
            "init_step": (self.init_from, "without --init-from"),
            "decay_on": (self.weight_decay, "without --weight-decay"),
        }
        changed = {name for name in needs.keys() & set(given) if getattr(self, name) != getattr(Config, name)}
        return [f"{flag_of(name)} has no effect {needs[name][1]}." for name in sorted(changed) if not needs[name][0]]

    def override(self, values: Mapping[str, Any]) -> "Config":
        """A copy with these settings changed."""
        for name in values:
            _field(name)
        return replace(self, **values)

    def anchored(self) -> "Config":
        """With absolute paths, so that a run resumes from any working directory."""
        paths = {"data": self.data} if self.data not in NAMED_SOURCES else {}
        paths |= {name: path for name in CHECKPOINTS if (path := getattr(self, name)) not in shipped_names()}
        return self.override({name: str(Path(path).expanduser().resolve()) for name, path in paths.items() if path})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_setting(name: str, text: str) -> Any:
    """A setting's value from its text."""
    kind: type = type(_field(name).default)
    try:
        return {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError) as error:
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise MechiclError(f"{text!r} is not a value of {name}: give {wanted}.") from error


def plain_value(name: str, value: Any) -> Any:
    """A setting's value as it is stored, from a list of names, a path, one of NumPy's numbers, or 1e4 for a count."""
    if name == "decay_on" and isinstance(value, str) and value.strip().lower() == "none":
        raise MechiclError("--decay-on none would leave nothing to decay: give --weight-decay 0 instead.")
    if name == "decay_on" and isinstance(value, str) and value.strip().lower() == "all":
        return ""
    if name in LISTS:
        return ",".join(clamp_names(value) if name == "clamp" else map(str, parts_in(flag_of(name), value)))
    if isinstance(value, os.PathLike):
        # As text, it might be taken for the name of a data set or of a shipped checkpoint.
        return os.path.abspath(os.path.expanduser(value))
    return plain_number(value, whole=type(_field(name).default) is int)


def plain_number(value: Any, whole: bool = False) -> Any:
    """Anything that is not a number comes back as it is."""
    if isinstance(value, Real) and not isinstance(value, Integral):
        # By way of its digits, so that a float32 0.1 is 0.1.
        value = float(str(value)) if hasattr(value, "dtype") else float(value)
    elif getattr(value, "shape", None) == ():
        value = value.item()
    return int(value) if whole and type(value) is float and value.is_integer() else value


def _field(name: str) -> Field[Any]:
    known = {setting.name: setting for setting in fields(Config)}
    if name not in known:
        raise MechiclError(f"There is no setting {name!r}: the nearest is {nearest(name, known)!r}.")
    return known[name]


def check_range(flag: str, value: float, low: float, high: float | None = None) -> None:
    if not (low <= value < math.inf and (high is None or value <= high)):
        allowed = f"{low} or more" if high is None else f"{low} to {high}"
        raise MechiclError(f"{flag} {value} is out of range: use {allowed}.")


def _check(setting: Field[Any], value: Any) -> None:
    flag = flag_of(setting.name)
    rules = setting.metadata
    kind: Any = type(setting.default)
    if type(value) not in ((int, float) if kind is float else (kind,)):
        raise MechiclError(f"{flag} {value!r} has the wrong type: give a value of type {kind.__name__}.")
    if rules["choices"] and value not in rules["choices"]:
        raise MechiclError(f"{flag} {value} is unknown: use one of {', '.join(rules['choices'])}.")
    if rules["low"] is not None:
        check_range(flag, value, rules["low"], rules["high"])


def _check_supports(config: Config) -> None:
    """A class cannot be drawn more often than an episode of different classes has room for."""
    check_range("--supports", config.supports, 0, config.pairs // 2)
    different = config.pairs + 2 - 2 * config.supports
    commonest = 1 / sum(rank**-config.alpha for rank in range(1, config.classes + 1))
    if different * commonest > 0.999:
        raise MechiclError(
            f"--supports {config.supports} shows {different} different classes an episode, so none can be "
            f"{commonest:.0%} of the draws, as the commonest is here: lower --alpha, or raise --classes or --supports."
        )


def _check_model(config: Config) -> None:
    if config.architecture == "transformer" and config.d_model % config.heads:
        fitting = ", ".join(str(count) for count in range(1, config.d_model + 1) if config.d_model % count == 0)
        raise MechiclError(f"--heads {config.heads} does not divide --d-model {config.d_model}: use one of {fitting}.")
    if config.encoder and config.init_from:
        raise MechiclError("--init-from brings its own encoder: leave --encoder out.")
    clamps_in(config.clamp, config)
    frozen = config.parts("freeze")
    decaying = config.parts("decay_on")
    for flag, parts in (("--freeze", frozen), ("--decay-on", decaying)):
        for part in parts:
            check_part(flag, part, config)
    if config.tie_output and config.architecture != "transformer":
        raise MechiclError(f"--tie-output is for Transformers: leave it out for an {config.architecture}.")
    if config.tie_output and {Part("W_E"), Part("W_U")} & {*frozen}:
        frozen += [Part("W_E"), Part("W_U")]
    if config.reset_labels_every and {Part("W_E"), Part("W_U")} & {*frozen}:
        raise MechiclError("--reset-labels-every changes W_E and W_U: leave them out of --freeze.")
    if config.joint and Part("encoder") in frozen:
        raise MechiclError("--freeze encoder contradicts --joint, which trains it: give --no-joint instead.")
    for part in decaying if config.weight_decay else ():
        if any(whole.includes(part) for whole in frozen) or (part == Part("encoder") and not config.joint):
            raise MechiclError(f"--decay-on {part} names a part that is frozen: let it train, or name another.")
    if (share := config.weight_decay * config.learning_rate * max(1, config.label_rate_scale)) >= 1:
        raise MechiclError(f"A step would take {share:.0%} off each weight: lower --weight-decay or --learning-rate.")


_PAPER = Config(
    data="omniglot",
    heldout_characters=10,
    layers=12,
    image_size=105,
    invert=False,
    encoder_steps=0,
    encoder_channels=64,
    joint=True,
    norm_episodes=2,
    init="paper",
    copy_output=False,
    steps=500_000,
    learning_rate=3e-4,
    warmup_steps=4000,
    schedule="inverse-sqrt",
    precision="fp32",
    eval_every=2500,
    snapshots=20,
)

PRESETS = {
    "quick": Config(),
    "paper": _PAPER,
    "paper-28": replace(_PAPER, image_size=28),
    "smoke": Config(
        classes=64,
        heldout_characters=6,
        layers=2,
        encoder_steps=5,
        steps=40,
        warmup_steps=10,
        eval_every=20,
        eval_episodes=64,
        snapshots=2,
    ),
}
