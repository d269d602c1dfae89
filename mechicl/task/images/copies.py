"""Images that stand in more than one class. A model could then be tested on what it was trained on."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from mechicl.errors import MechiclError
from mechicl.progress import say
from mechicl.task.images.characters import Characters


def without_copies(characters: Characters, contents: Sequence[Hashable], min_images: int, drop: bool) -> Characters:
    """Leaves each image in the first class that has it. ``contents`` identifies each.

    A folder that shares half of its images with an earlier one, or half of that one's, is the same class and joins it.
    Without ``drop``, the copies are only reported: a stored run must keep the classes that it has.
    """
    classes: dict[str, list[int]] = {}
    owners: dict[Hashable, str] = {}
    example = ""
    copies = 0
    dropped = []
    for name, rows in zip(characters.names, torch.arange(len(contents)).split(characters.counts.tolist()), strict=True):
        new = [row for row in rows.tolist() if contents[row] not in owners]
        shared = Counter(owners[contents[row]] for row in rows.tolist() if contents[row] in owners)
        for other, count in shared.most_common(1):
            example = example or f"{name} and {other}"
            copies = copies + len(rows) - len(new)
            name = other if 2 * count >= min(len(rows), len(classes[other])) else name
        if name in classes or len(new) >= min_images:
            classes.setdefault(name, []).extend(new)
            owners |= dict.fromkeys((contents[row] for row in new), name)
        else:
            dropped.append(name)
    if not copies:
        return characters
    found = f"{copies:,} images are identical to images of another class, as in {example}."
    if not drop:
        say(f"Warning: {found} A stored run read them so, and may have held out what it trained on.")
        return characters
    if len(classes) < 2:
        raise MechiclError(f"{found} That leaves one class: give each class images of its own.")
    say(f"{found} Each now counts once, which leaves {len(classes):,} classes of {len(characters.names):,} folders.")
    if dropped:
        say(f"That left too few images in {len(dropped):,} folders, which are not used: {', '.join(dropped[:20])}.")
    return replace(
        characters,
        pixels=characters.pixels[[row for rows in classes.values() for row in rows]],
        counts=torch.tensor([len(rows) for rows in classes.values()]),
        fingerprint=hashlib.sha256(f"{characters.fingerprint} without copies".encode()).hexdigest(),
        names=tuple(classes),
    )
