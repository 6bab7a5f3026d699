"""glibc hands each batch's activations back to the system, which then has to fault them in again for the next."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_KEPT_BYTES, _LARGEST_BLOCK = 2**29, 2**25


@cache
def keep_freed_memory() -> None:
    """For the rest of the process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
