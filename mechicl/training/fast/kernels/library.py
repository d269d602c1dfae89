"""Compiling the kernels for this processor, and calling them."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from torch import Tensor

_NATIVE = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"


class Kernels:
    """``lanes`` is the number of float32 values in a vector register."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self.lanes = int(library.lanes())

    def __call__(self, name: str, *arguments: Tensor | int | None) -> None:
        """Tensors must be contiguous, and aligned as PyTorch allocates them. Nothing checks their sizes."""
        getattr(self._library, name)(
            *(ctypes.c_void_p(each.data_ptr() if isinstance(each, Tensor) else each) for each in arguments)
        )


@cache
def compile_kernels(d_head: int, target: str = _NATIVE) -> Kernels:
    """With the command in ``CXX``, or else ``c++``. It takes a few seconds, so nothing is kept on disk."""
    compiler = shlex.split(os.environ.get("CXX") or "c++", posix=os.name == "posix")
    flags = ["-std=c++17", "-O3", target, "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"]
    sources = sorted(Path(__file__).parent.glob("*.cpp"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = os.path.join(folder, "kernels.so")
        argv = [*compiler, *flags, f"-DD_HEAD={d_head}", *map(str, sources), "-o", library]
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{argv[0]} failed: {done.stderr}")
        return Kernels(ctypes.CDLL(library))
