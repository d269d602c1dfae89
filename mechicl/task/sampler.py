"""Drawing whole batches of episodes with tensor operations, none of which waits for the device."""

import reprlib
from numbers import Integral

import torch
from jaxtyping import Bool, Int
from torch import Generator, Tensor, nn

from mechicl.config import Config
from mechicl.errors import MechiclError
from mechicl.seeds import large_integers
from mechicl.task.episodes import Episodes, interleave
from mechicl.task.images.pixel_bank import first_ids
from mechicl.task.kinds import KINDS
from mechicl.task.layout import LabelRanks, Layout, Ranks
from mechicl.task.repetition import slot_pattern, spaced_points

MAX_EPISODES = 2_000_000
STEPS_PER_DRAW = 100
"""Training draws the episodes of so many steps at once."""
_BURST = 3
# Integer thresholds keep the Zipf tail exact on devices without float64.
_RESOLUTION = 2**52


def _patterns(pairs: int, burst: int, supports: int) -> dict[str, list[int]]:
    """For each slot before shuffling, with the query last. Slots share a draw when they share a number."""
    bursty = slot_pattern(burst, pairs)
    return {
        "own": list(range(pairs + 1)),
        "bursty_class": bursty,
        "bursty_images": [int(draw > 1) for draw in bursty],
        "bursty_labels": [max(draw - 1, 0) for draw in bursty],
        "exact_class": slot_pattern(supports, pairs),
    }


class Sampler(nn.Module):
    """Episodes over one layout of classes, made on the device that this module is on."""

    counts: Tensor
    starts: Tensor
    thresholds: Tensor
    own: Tensor
    bursty_class: Tensor
    bursty_images: Tensor
    bursty_labels: Tensor
    exact_class: Tensor

    def __init__(self, layout: Layout, counts: Int[Tensor, " class"], config: Config) -> None:
        super().__init__()
        self.layout = layout
        self.config = config
        self.max_images = int(counts.max())
        mass = (torch.arange(layout.trained, 0, -1, dtype=torch.float64) ** -config.alpha).cumsum(0)
        thresholds = (mass[:-1] / mass[-1] * _RESOLUTION).long()
        buffers = {"counts": counts, "starts": first_ids(counts) + layout.labels, "thresholds": thresholds}
        self.pairs = config.pairs
        self.burst = min(_BURST, config.pairs // 2)
        patterns = _patterns(self.pairs, self.burst, config.supports)
        self.longest_arc = int(_RESOLUTION / mass[-1]) + _RESOLUTION // 10**9
        for name, value in (buffers | {name: torch.tensor(slots) for name, slots in patterns.items()}).items():
            self.register_buffer(name, value, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.counts.device

    @staticmethod
    def check_count(n: int) -> None:
        if not isinstance(n, Integral) or not 1 <= n <= MAX_EPISODES:
            raise MechiclError(
                f"Cannot sample {reprlib.repr(n)} episodes: ask for 1 or more, and at most {MAX_EPISODES:,}."
            )

    def sample(
        self,
        kind: str,
        n: int,
        rng: Generator,
        label_ranks: LabelRanks | None = None,
        class_ranks: Ranks | None = None,
        ways: int | None = None,
        examples: int | None = None,
    ) -> Episodes:
        """See ``mechicl.sample_episodes``."""
        if kind not in KINDS:
            raise MechiclError(f"There is no episode kind {kind!r}: use one of {', '.join(KINDS)}.")
        self.check_count(n)
        if label_ranks is not None and kind not in ("icl", "icl_trained"):
            raise MechiclError(f"{kind!r} episodes keep their trained labels: label_ranks is for icl and icl_trained.")
        if class_ranks is not None and kind in ("bursty", "non_bursty", "icl"):
            raise MechiclError(f"{kind!r} episodes choose their own classes: leave class_ranks out.")
        if (ways, examples) != (None, None) and kind not in ("icl", "icl_trained"):
            raise MechiclError(
                f"{kind!r} episodes have a fixed form: classes and examples are for icl and icl_trained."
            )
        if kind in ("bursty", "non_bursty"):
            return self.mixture(n, rng, p_bursty=float(kind == "bursty"))
        classes = range(self.layout.trained) if class_ranks is None else self.layout.classes_at(class_ranks)
        if kind == "iwl":
            return self.iwl(n, rng, classes)
        if kind in ("flipped", "label_only"):
            return self.own_labels(n, rng, classes if class_ranks else None, flipped=kind == "flipped")
        ways, pairs = self._icl_size(ways, examples)
        rarest = range(min(ways, self.layout.labels))
        labels = rarest if label_ranks is None else self.layout.labels_at(label_ranks)
        return self.icl(n, rng, self.layout.heldout if kind == "icl" else classes, labels, ways, pairs)

    def _icl_size(self, ways: int | None, examples: int | None) -> tuple[int, int]:
        """The number of classes and of pairs. What is not given fills the context."""
        for name, value, least in (("classes", ways, 2), ("examples", examples, 1)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < least):
                raise MechiclError(f"An ICL episode cannot have {name}={value!r}: give a whole number from {least}.")
        ways = int(ways or (max(2, self.pairs // examples) if examples else 2))
        if (needed := ways * int(examples or 1)) > self.pairs:
            raise MechiclError(
                f"{ways} classes of {examples or 1} each make {needed} pairs, and this model takes {self.pairs}: ask "
                "for fewer, or train with more --pairs."
            )
        return ways, needed if examples else self.pairs

    def classes_of(self, images: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        """From the tokens of the data set's images."""
        return torch.searchsorted(self.starts, images.contiguous(), right=True) - 1

    def mixture(
        self,
        n: int,
        rng: Generator,
        p_bursty: float,
        p_repeat: float = 0.0,
        p_relabel: float = 0.0,
        shift: Int[Tensor, "n 1"] | None = None,
    ) -> Episodes:
        """Training episodes. Classes come from the Zipf law with replacement, so the bursty two can coincide.

        Under ``config.supports`` those of a bursty episode all differ. ``shift`` moves the classes along the ranks.
        """
        draws = self._zipf((n, self.pairs + 1), rng)
        bursty = self._coin(p_bursty, n, rng)
        pattern = self.bursty_class
        source = draws
        if supports := self.config.supports:
            different = max(slot_pattern(supports, self.pairs)) + 1
            points = spaced_points(n, different, self.longest_arc, _RESOLUTION, rng, self.device)
            pattern = self.exact_class
            source = torch.searchsorted(self.thresholds, points, right=True)
        classes = torch.where(bursty, source[:, pattern], draws)
        if shift is not None:
            classes = (classes + shift) % self.layout.trained
        images = self.images(classes, rng, torch.where(bursty, 0 if supports else self.bursty_images, self.own))
        repeat = bursty & self._coin(p_repeat, n, rng) & (pattern < 2)
        images = torch.where(repeat, images[:, pattern.clamp(max=1) * (supports or self.burst)], images)
        labels = self._labels(classes, rng, None if supports else torch.where(bursty, self.bursty_labels, 0))
        if p_relabel:
            relabel = bursty & self._coin(p_relabel, n, rng) & (pattern < 2)
            labels = torch.where(relabel, self._random_labels(classes, rng), labels)
        return self.shuffled(images, classes, labels, rng)

    def icl(self, n: int, rng: Generator, classes: range, labels: range, ways: int, pairs: int) -> Episodes:
        """Different classes under different labels."""
        drawn = self.some_of(classes, n, ways, rng, "classes"), self.some_of(labels, n, ways, rng, "labels")
        slots = self._shared_out(n, ways, pairs, rng)
        shown, named = (part.gather(1, slots) for part in drawn)
        return self.shuffled(self.images(shown, rng), shown, named, rng)

    def _shared_out(self, n: int, ways: int, pairs: int, rng: Generator) -> Int[Tensor, "n slot"]:
        """Which class each slot shows, with the query's as 0. Slots left over go to any, so counts give no hint."""
        each, spare = divmod(pairs, ways)
        slots = [(torch.arange(ways * each, device=self.device) // each).expand(n, -1)]
        if spare:
            slots.append(torch.rand(n, ways, generator=rng, device=self.device).argsort(dim=1)[:, :spare])
        return torch.cat([*slots, slots[0][:, :1]], dim=1)

    def iwl(self, n: int, rng: Generator, classes: range) -> Episodes:
        """The context comes evenly from the band's other classes, or from all others if the band has just one."""
        query = self._integers(classes, (n, 1), rng)
        others = classes if len(classes) > 1 else range(self.layout.trained)
        shown = torch.cat([self.other_than(query, others, self.pairs, rng), query], dim=1)
        return self.shuffled(self.images(shown, rng), shown, self._labels(shown, rng), rng)

    def iwl_twins(self, n: int, rng: Generator, classes: range) -> tuple[Episodes, Episodes]:
        """One context under two queries of different classes, neither of which it shows."""
        self.check_count(n)
        if len(classes) < 2 or self.layout.trained < 3:
            raise MechiclError("swap-class needs two classes for its queries and a third: give a wider band of ranks.")
        queries = self.two_of(classes, n, rng, "classes")
        others = classes if len(classes) > 2 else range(self.layout.trained)
        shown = torch.cat([self.other_than(queries, others, self.pairs, rng), queries], dim=1)
        parts = self.images(shown, rng), shown, self._labels(shown, rng)
        first, second = ([part[:, [*range(self.pairs), query]] for part in parts] for query in (-2, -1))
        return Episodes(interleave(*first[::2]), *first[1:]), Episodes(interleave(*second[::2]), *second[1:])

    def own_labels(self, n: int, rng: Generator, classes: range | None, flipped: bool) -> Episodes:
        """Two training classes' labels, on each other's images or on those of two further classes.

        The two come evenly from ``classes``, or else by the Zipf law. Either is as likely to be the query's.
        """
        trained = range(self.layout.trained)
        if classes is None:
            first, second = self._zipf((n, 2), rng).split(1, dim=1)
            pair = torch.cat([first, second.where(second != first, self.other_than(first, trained, 1, rng))], dim=1)
            pair = torch.where(self._coin(0.5, n, rng), pair, pair.flip(1))
        else:
            pair = self.two_of(classes, n, rng, "classes")
        slots = self._shared_out(n, 2, self.pairs, rng)
        shown = pair.gather(1, slots)
        named = self._labels(pair.flip(1) if flipped else pair, rng).gather(1, slots)
        if not flipped:
            if len(trained) < 4:
                raise MechiclError("A label_only episode needs four training classes: train with more --classes.")
            for _ in range(2):
                pair = torch.cat([pair, self.other_than(pair, trained, 1, rng)], dim=1)
            shown = torch.where(self.own == self.pairs, shown, pair.gather(1, 2 + slots))
        return self.shuffled(self.images(shown, rng), shown, named, rng)

    def under_own_labels(self, pair: Int[Tensor, "n 2"], rng: Generator) -> Episodes:
        """ICL episodes of two training classes, which memory answers too. The query is of the first."""
        slots = self._shared_out(len(pair), 2, self.pairs, rng)
        shown = pair.gather(1, slots)
        return self.shuffled(self.images(shown, rng), shown, self._labels(pair, rng).gather(1, slots), rng)

    def two_of(self, ids: range, n: int, rng: Generator, noun: str) -> Int[Tensor, "n 2"]:
        return self.some_of(ids, n, 2, rng, noun)

    def some_of(self, ids: range, n: int, count: int, rng: Generator, noun: str) -> Int[Tensor, "n count"]:
        """Even draws without replacement."""
        if len(ids) < count:
            many = "two" if count == 2 else count
            fix = f"give a band of at least {many} ranks"
            if noun == "classes" and ids == self.layout.heldout:
                fix = f"ask for {len(ids)} at most, which is how many are held out"
            raise MechiclError(f"An ICL episode needs {many} different {noun}: {fix}.")
        drawn = self._integers(ids, (n, 1), rng)
        for _ in range(count - 1):
            drawn = torch.cat([drawn, self.other_than(drawn, ids, 1, rng)], dim=1)
        return drawn

    def other_than(self, taken: Int[Tensor, "n k"], ids: range, draws: int, rng: Generator) -> Int[Tensor, "n draws"]:
        """Even draws from ``ids``, less each row's ``taken``, which must be distinct members of it."""
        drawn = self._integers(ids[: -taken.shape[1]], (len(taken), draws), rng)
        for skipped in taken.sort(dim=1).values.split(1, dim=1):
            drawn = drawn + (drawn >= skipped)
        return drawn

    def images(
        self, classes: Int[Tensor, "n slot"], rng: Generator, groups: Int[Tensor, "n slot"] | None = None
    ) -> Int[Tensor, "n slot"]:
        """An image token for each slot, without replacement among the slots of one class and group."""
        together = _together(classes, groups)
        counts = self.counts[classes]
        keys = torch.rand(*classes.shape, self.max_images, generator=rng, device=self.device)
        absent = torch.arange(self.max_images, device=self.device) >= counts[..., None]
        decks = keys.masked_fill(absent, 2).argsort(dim=-1).flatten(1)
        dealt = (together.tril().sum(dim=-1) - 1) % counts
        return self.starts[classes] + decks.gather(1, together.int().argmax(dim=-1) * self.max_images + dealt)

    def _labels(
        self, classes: Int[Tensor, "n slot"], rng: Generator, groups: Int[Tensor, "n slot"] | None = None
    ) -> Int[Tensor, "n slot"]:
        choices = self._integers(range(self.layout.labels_per_class), tuple(classes.shape), rng)
        leader = _together(classes, groups).int().argmax(dim=-1)
        return classes * self.layout.labels_per_class + choices.gather(1, leader)

    def _random_labels(self, classes: Int[Tensor, "n slot"], rng: Generator) -> Int[Tensor, "n slot"]:
        """A label for each class, by the Zipf law or evenly at the toss of a coin, so that both ends get practice."""
        shape = tuple(classes.shape)
        evenly = self._integers(range(self.layout.trained), shape, rng)
        owners = torch.where(self._coin(0.5, len(classes), rng), self._zipf(shape, rng), evenly)
        return self._labels(owners, rng).gather(1, _together(classes, None).int().argmax(dim=-1))

    def _zipf(self, shape: tuple[int, ...], rng: Generator) -> Tensor:
        return torch.searchsorted(self.thresholds, large_integers(_RESOLUTION, shape, rng, self.device), right=True)

    def shuffled(self, images: Tensor, classes: Tensor, labels: Tensor, rng: Generator) -> Episodes:
        keys = torch.rand(images.shape, generator=rng, device=self.device)
        keys[:, -1] = 2
        order = keys.argsort(dim=1)
        images, classes, labels = (part.gather(1, order) for part in (images, classes, labels))
        return Episodes(interleave(images, labels), classes, labels)

    def _integers(self, ids: range, shape: tuple[int, ...], rng: Generator) -> Tensor:
        return torch.randint(ids.start, ids.stop, shape, generator=rng, device=self.device)

    def _coin(self, p: float, n: int, rng: Generator) -> Bool[Tensor, "n 1"]:
        return torch.rand(n, 1, generator=rng, device=self.device) < p


def _together(classes: Int[Tensor, "n slot"], groups: Int[Tensor, "n slot"] | None) -> Bool[Tensor, "n slot slot"]:
    same = classes[:, :, None] == classes[:, None]
    return same if groups is None else same & (groups[:, :, None] == groups[:, None])
