"""When glibc's allocator hands freed memory back to the system. Elsewhere these do nothing."""

import ctypes
import sys
from contextlib import suppress

# The numbers of these options in glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIB = 1 << 20


def _call(name: str, *arguments: object) -> None:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            getattr(ctypes.CDLL(None), name)(*arguments)


def keep_freed_memory() -> None:
    """By default large blocks go back at once, and each training step then pays to fault them in again."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 * _MIB)
    _call("mallopt", _M_TRIM_THRESHOLD, 256 * _MIB)


def release_freed_memory() -> None:
    """Small blocks that live long pin the gaps between large freed ones, and those gaps add up over a long job."""
    _call("malloc_trim", ctypes.c_size_t(0))
