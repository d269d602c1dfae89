"""Independent random streams from one seed."""

import hashlib

import torch


def stream(seed: int, *purpose: object, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that depends on the seed and the purpose alone, so that a resumed run needs no random state."""
    digest = hashlib.sha256(repr((int(seed), *purpose)).encode()).digest()
    # The meta device has no generator of its own, and accepts the CPU's.
    home = "cpu" if torch.device(device).type == "meta" else device
    return torch.Generator(home).manual_seed(int.from_bytes(digest[:8]) >> 1)
