"""Independent random streams from one seed."""

import hashlib
from numbers import Integral

import torch

from mechicl.errors import MechiclError


def stream(seed: int, *purpose: object, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that depends on the seed and the purpose alone, so that a resumed run needs no random state."""
    if not isinstance(seed, Integral):
        raise MechiclError(f"The seed {seed!r} is not a whole number: give one, such as 0.")
    digest = hashlib.sha256(repr((int(seed), *purpose)).encode()).digest()
    # The meta device has no generator of its own, and accepts the CPU's.
    home = "cpu" if torch.device(device).type == "meta" else device
    return torch.Generator(home).manual_seed(int.from_bytes(digest[:8]) >> 1)
