"""Keeping freed memory for the next step."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, and every training step then faults them in again.

    This changes the whole process, so commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # The paper's images need the larger size, which glibc before 2.35 refuses.
        for megabytes in (32, 64):
            mallopt(_M_MMAP_THRESHOLD, megabytes << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
