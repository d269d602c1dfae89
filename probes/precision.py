"""Float32 products that really are float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 off for a while. It keeps 10 bits, so under it two right ways to one result differ by 1e-3.

    PyTorch 2.9 added a second switch, and refuses to read the first while the two disagree. So both are set.
    """
    switches: list[Any] = []
    if hasattr(torch.backends, "fp32_precision"):
        switches = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    values = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, value in zip(switches, values, strict=True):
            # A switch that followed the global one goes on following it.
            switch.fp32_precision = "none"
            if switch.fp32_precision != value:
                switch.fp32_precision = value
