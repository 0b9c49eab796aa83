"""Keeping memory bounded: the limit on what an upload decodes to, and when freed memory goes back to the system."""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from maskwright.errors import TooLarge

MAX_UPLOAD_PIXELS = 64_000_000
_BANDS_AT_MAX = 8
_is_upload = ContextVar("is_upload", default=False)
# The numbers of these options in glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MIB = 1 << 20
_COLLECTIONS_BETWEEN_FULL_ONES = 1000
"""With Python's 10, full garbage collections are an eighth of the time that importing torch takes."""


@contextmanager
def upload_limits() -> Iterator[None]:
    """For what this thread opens in the block."""
    token = _is_upload.set(True)
    try:
        yield
    finally:
        _is_upload.reset(token)


def is_upload() -> bool:
    return _is_upload.get()


def check_upload_size(path: Path, pixels: int, bands: int, unit: str = "pixels") -> None:
    max_values = _BANDS_AT_MAX * MAX_UPLOAD_PIXELS
    if is_upload() and (pixels > MAX_UPLOAD_PIXELS or pixels * bands > max_values):
        limit = f"{MAX_UPLOAD_PIXELS:,}, or {max_values:,} values in all bands"
        raise TooLarge(path, f"has {pixels:,} {unit}, and the limit is {limit}. Cut it, or use `maskwright predict`.")


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """For a block that makes many objects. Each full garbage collection goes through all that was imported."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], _COLLECTIONS_BETWEEN_FULL_ONES)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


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
