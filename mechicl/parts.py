"""The names in ``--freeze``, ``--decay-on`` and ``--clamp``, apart from torch so that flags can be checked quickly."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from mechicl.errors import MechiclError, nearest

CLAMPS = ("previous-token", "match", "copy")

_WHOLE = {
    "W_E": "embed.W_E",
    "W_U": "unembed.W_U",
    "b_U": "unembed.b_U",
    "ln_final": "ln_final.*",
    "encoder": "encoder.*",
}
_IN_HEADS = ("W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V")
_INSIDE = {"": (), "H": _IN_HEADS, "ATTN": (*_IN_HEADS, "b_O"), "MLP": ("W_in", "W_out", "b_in", "b_out")}
_INSIDE[""] = _INSIDE["ATTN"] + _INSIDE["MLP"]
_PART = re.compile(r"(?:L(\d{1,9})(?:(H)(\d{1,9})|(ATTN|MLP))?|(ATTN|MLP))(?:\.(\w+))?", re.I | re.A)
_HEAD = re.compile(r"L(\d{1,9})H(\d{1,9})", re.I | re.A)


class Shape(Protocol):
    """What decides which parts a model has."""

    @property
    def architecture(self) -> str: ...
    @property
    def layers(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def mlp_width(self) -> int: ...


@dataclass(frozen=True)
class Part:
    """``kind`` is a key of ``_WHOLE`` or of ``_INSIDE``. Without a ``layer``, it is that kind in every layer."""

    kind: str
    layer: int | None = None
    head: int | None = None
    weight: str = ""

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"L{self.layer}"
        head = "" if self.head is None else self.head
        return f"{layer}{self.kind}{head}.{self.weight}".removesuffix(".")

    def includes(self, other: "Part") -> bool:
        if self.kind in _WHOLE or other.kind in _WHOLE:
            return self == other
        kinds = {"": tuple(_INSIDE), "ATTN": ("ATTN", "H")}.get(self.kind, (self.kind,))
        placed = self.layer in (None, other.layer) and self.head in (None, other.head)
        return placed and other.kind in kinds and self.weight in ("", other.weight)

    def covers(self, name: str) -> bool:
        """Whether the stored weight of this name belongs to the part, or for a head, one slice of it does."""
        if self.kind in _WHOLE:
            return fnmatchcase(name, _WHOLE[self.kind])
        block = f"blocks.{'*' if self.layer is None else self.layer}."
        if not (self.kind or self.weight):
            return name.startswith(block) or fnmatchcase(name, f"cells.*_l{self.layer}")
        chosen = (self.weight,) if self.weight else _INSIDE[self.kind]
        return fnmatchcase(name, f"{block}*") and name.rpartition(".")[2] in chosen


class Clamp(NamedTuple):
    """One of ``CLAMPS``, on one head."""

    kind: str
    layer: int
    head: int


def names_in(flag: str, value: object) -> list[str]:
    """From text with commas, spaces or plus signs between the names, or from a list of such texts."""
    texts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value or ""]
    if not all(isinstance(text, str) for text in texts):
        raise MechiclError(f"{flag} {value!r} has the wrong type: give names, as text or as a list.")
    words = re.split(r"[\s,+]+", re.sub(r"\s*:\s*", ":", ",".join(map(str, texts))))
    return [word for word in words if word.lower() not in ("", "none")]


def parts_in(flag: str, value: object) -> list[Part]:
    """Each once and in a fixed order, so that two ways of writing a list make the same run."""

    def order(part: Part) -> tuple[int, int, str, int, str]:
        whole = [*_WHOLE, part.kind].index(part.kind)
        return whole, -1 if part.layer is None else part.layer, part.kind, part.head or 0, part.weight

    return sorted({_part(flag, name) for name in names_in(flag, value)}, key=order)


def _part(flag: str, name: str) -> Part:
    if whole := _spelled(name, _WHOLE):
        return Part(whole)
    if (found := _PART.fullmatch(name)) is None:
        raise MechiclError(
            f"{flag} {name} names no part: use W_E, W_U, b_U, ln_final, a layer as L0, a head as L1H3, L0MLP, L0ATTN, "
            "MLP or ATTN for those of all layers, or one weight as L1H3.W_O."
        )
    layer, _, head, *_, weight = found.groups()
    kind = (found[2] or found[4] or found[5] or "").upper()
    if weight and not (weight := _spelled(weight, _INSIDE[kind])):
        raise MechiclError(f"{flag} {name} names no weight of that part: use one of {', '.join(_INSIDE[kind])}.")
    return Part(kind, int(layer) if layer else None, int(head) if head else None, weight or "")


def _spelled(word: str, known: Iterable[str]) -> str:
    return next((name for name in known if name.lower() == word.lower()), "")


def check_part(flag: str, part: Part, shape: Shape) -> None:
    """Refuses a part that a model of this shape lacks."""
    if shape.architecture != "transformer" and part.kind not in _WHOLE and (part.kind or part.weight):
        raise MechiclError(f"{flag} {part} needs a Transformer: name a whole layer of the {shape.architecture}, as L0.")
    if not shape.mlp_width and (part.kind == "MLP" or part.weight in _INSIDE["MLP"]):
        raise MechiclError(f"{flag} {part} needs an MLP, and --mlp-width 0 leaves none: change one of the two.")
    _check_place(f"{flag} {part}", part.layer or 0, part.head or 0, shape)


def _check_place(typed: str, layer: int, head: int, shape: Shape) -> None:
    for noun, index, count in (("layer", layer, shape.layers), ("head", head, shape.heads)):
        if index >= count:
            raise MechiclError(
                f"{typed} needs {noun} {index}, counting from 0, and this model has {count}: raise --{noun}s, or name "
                f"a {noun} that it has."
            )


def clamp_names(value: object) -> list[str]:
    """Each once and in a fixed order, as ``KIND`` or ``KIND:L1H3``."""
    found = set()
    for name in names_in("--clamp", value):
        word, colon, place = name.partition(":")
        if (kind := word.lower().replace("_", "-")) not in CLAMPS:
            raise MechiclError(
                f"--clamp {word} is unknown: the nearest is {nearest(kind, CLAMPS)}. Use {', '.join(CLAMPS)} or none."
            )
        if colon and not _HEAD.fullmatch(place):
            raise MechiclError(f"--clamp {name} names no head: write one as in {kind}:L1H3.")
        found.add((CLAMPS.index(kind), f"{kind}:{_part('--clamp', place)}" if colon else kind))
    return [name for _, name in sorted(found)]


def clamps_in(value: object, shape: Shape) -> tuple[Clamp, ...]:
    """Unless named, the head is the first of the first layer for ``previous-token``, and else of the last layer."""
    clamps = []
    for name in clamp_names(value):
        if shape.architecture != "transformer":
            raise MechiclError(f"--clamp {name} holds attention, which an {shape.architecture} lacks: leave it out.")
        kind, _, place = name.partition(":")
        # The match and the copy come after a previous-token layer.
        layer = 0 if kind == "previous-token" else max(1, shape.layers - 1)
        head = 0
        if named := _HEAD.fullmatch(place):
            layer, head = map(int, named.groups())
        _check_place(f"--clamp {name}", layer, head, shape)
        clamps.append(Clamp(kind, layer, head))
    clamps = list(dict.fromkeys(clamps))
    held = [clamp[1:] for clamp in clamps if clamp.kind != "copy"]
    if len(set(held)) < len(held):
        raise MechiclError("--clamp holds one head to two patterns: give previous-token and match different heads.")
    if len(clamps) - len(held) > 1:
        raise MechiclError("--clamp has two copy clamps, and the logits can follow one head only: leave one out.")
    return tuple(clamps)
