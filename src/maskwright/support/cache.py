"""Arrays on disk, under a hash of all that went into them, so that nothing stale can be served."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.support.console import say
from maskwright.support.files import atomic, map_array

_VERSION = 3
"""Raise it whenever code changes what is cached for the same input."""
_DEFAULT_GB = 10.0


def cache_key(*parts: object) -> str:
    total = hashlib.sha256(str(_VERSION).encode())
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(f"{part.shape}{part.dtype}".encode())
            total.update(np.ascontiguousarray(part).data)
        else:
            total.update(f"{part!r}\0".encode())
    return total.hexdigest()[:40]


def cache_limit() -> int:
    """In bytes."""
    try:
        return int(float(os.environ.get("MASKWRIGHT_CACHE_GB", _DEFAULT_GB)) * 1e9)
    except (ValueError, OverflowError):
        raise MaskwrightError("MASKWRIGHT_CACHE_GB must be a number of gigabytes, such as 10.") from None


class ArrayCache:
    """Past its limit it drops what was used longest ago. Any failure of the disk only costs time."""

    def __init__(self) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = Path(os.environ.get("MASKWRIGHT_CACHE") or home / "maskwright") / "arrays"
        self._limit = cache_limit()
        self._room = -1

    def get(self, key: str) -> np.ndarray | None:
        """The array, memory-mapped and read-only."""
        path = self.folder / f"{key}.npy"
        try:
            array = map_array(path)
            os.utime(path)
        except (OSError, ValueError, EOFError):
            return None
        return np.asarray(array)

    def put(self, key: str, array: np.ndarray) -> None:
        if array.nbytes > self._limit:
            return
        try:
            if self._room < array.nbytes:
                self._make_room(array.nbytes)
            with atomic(self.folder / f"{key}.npy", durable=False) as temporary:
                np.save(temporary, array)
            self._room -= array.nbytes + 128
        except OSError as error:
            say(f"Cannot write to the cache {self.folder} ({error.strerror}). MASKWRIGHT_CACHE names another folder.")
            self._limit = 0

    def _make_room(self, needed: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        files = []
        for path in self.folder.glob("*.npy"):
            with suppress(FileNotFoundError):
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        used = sum(size for _, size, _ in files)
        limit = min(self._limit, (used + shutil.disk_usage(self.folder).free) // 2)
        for _, size, path in sorted(files):
            if used + needed <= 0.9 * limit:
                break
            path.unlink(missing_ok=True)
            used -= size
        self._room = min(limit - used, max(limit // 10, needed))  # Other processes write too, so look again soon.
