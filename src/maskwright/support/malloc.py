"""When memory goes back to the system. Where that cannot be steered, these do nothing."""

import ctypes
import mmap
import sys
from contextlib import suppress
from typing import Any

# The numbers of these options in glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIB = 1 << 20


def _call(name: str, *arguments: object) -> None:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            getattr(ctypes.CDLL(None), name)(*arguments)


def keep_freed_memory() -> None:
    """Make malloc keep freed blocks. By default large ones go back at once, and each training step then pays to fault them in again."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 * _MIB)
    _call("mallopt", _M_TRIM_THRESHOLD, 256 * _MIB)


def release_freed_memory() -> None:
    """Trim the heap. Small blocks that live long fragment it, and the gaps add up over a long job."""
    _call("malloc_trim", ctypes.c_size_t(0))


def release_pages(mapped: Any) -> None:
    """Drop the pages of a read-only mapped array. Each that was once read would else count as this process's memory."""
    while mapped is not None and not isinstance(mapped, mmap.mmap):
        mapped = mapped.base
    if mapped is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapped.madvise(mmap.MADV_DONTNEED)
