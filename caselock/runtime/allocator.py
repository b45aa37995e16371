"""Keeping freed memory in the process, for loops that allocate the same large arrays again and again."""

import ctypes
import platform
from functools import cache

# The parameters of glibc's mallopt(3).
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_REUSED_BLOCK_BYTES, _MAX_RETAINED_BYTES = 32 << 20, 64 << 20


@cache
def retain_freed_memory() -> None:
    """Make glibc reuse freed blocks of up to 32 MB. With another C library, this does nothing.

    By default it returns them to the kernel, and the page faults of each new array then take up to a third
    of a transformer's time. These are the limits to which glibc raises its own thresholds at most.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, _MAX_REUSED_BLOCK_BYTES)
        library.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)
