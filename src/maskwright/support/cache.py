"""Arrays on disk, under a hash of all that went into them, so that nothing stale can be served."""

import hashlib
import math
import os
import shutil
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs

from maskwright.errors import MaskwrightError
from maskwright.support.console import say
from maskwright.support.files import atomic, map_array, remove_leftovers

_VERSION = 12
"""Raise it whenever code changes what is cached for the same input."""
_DEFAULT_GB = 10.0
_KEY_LENGTH = 40
_NPY_HEADER_BYTES = 128
_CHECKSUM_BYTES = 4
"""They follow the array in its file, where NumPy does not look."""
_FILL_AFTER_EVICTION = 0.9
"""Of the limit, so that not every later write has to evict."""
_TALLY_UNIT = 4096
_LINES_PER_USED = 3
"""So that a few ways of reading one folder stay warm side by side."""


def cache_key(*parts: object) -> str:
    """The same in every version, so it can seed random choices too."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(f"{part.shape}{part.dtype}".encode())
            total.update(np.ascontiguousarray(part).data)
        else:
            total.update(f"{part!r}\0".encode())
    return total.hexdigest()[:_KEY_LENGTH]


def cache_limit() -> int:
    """The cache's limit, in bytes."""
    try:
        return int(float(os.environ.get("MASKWRIGHT_CACHE_GB", _DEFAULT_GB)) * 1e9)
    except (ValueError, OverflowError):
        raise MaskwrightError("MASKWRIGHT_CACHE_GB must be a number of gigabytes, such as 10.") from None


def cache_folder() -> Path:
    """MASKWRIGHT_CACHE, or else the system's place for a user's caches."""
    return Path(os.environ.get("MASKWRIGHT_CACHE") or platformdirs.user_cache_path("maskwright", appauthor=False))


def _checksum(array: np.ndarray) -> bytes:
    layout = zlib.crc32(f"{array.shape}{array.dtype.str}".encode())
    return zlib.crc32(array.reshape(-1).view(np.uint8).data, layout).to_bytes(_CHECKSUM_BYTES)


def _stored_checksum(path: Path) -> bytes:
    with path.open("rb") as stream:
        stream.seek(-_CHECKSUM_BYTES, os.SEEK_END)
        return stream.read()


class _CachedFile(NamedTuple):
    last_used: float
    size: int
    path: Path


class ArrayCache:
    """An LRU cache of arrays on disk, with a limit in bytes. Any failure of the disk only costs time."""

    def __init__(self) -> None:
        self.folder = cache_folder() / "arrays"
        self._limit = cache_limit()
        self._tally = self.folder.with_suffix(".tally")
        """It has a byte for each `_TALLY_UNIT` bytes in the folder. Processes can append to it without a lock."""
        self._sound: set[str] = set()
        """Keys whose checksums were verified. A block of pixels is read again for each crop."""

    def path_of(self, key: str) -> Path:
        return self.folder / f"{cache_key(_VERSION, key)}.npy"

    def get(self, key: str) -> np.ndarray | None:
        """The array, memory-mapped and read-only. None too if it is damaged."""
        path = self.path_of(key)
        try:
            array = map_array(path)
            if key not in self._sound and _checksum(array) != _stored_checksum(path):
                return None
            self._sound.add(key)
            os.utime(path)
        except (OSError, ValueError, EOFError):
            return None
        return np.asarray(array)

    def put(self, key: str, array: np.ndarray) -> None:
        if array.nbytes > self._limit:
            return
        try:
            self._make_room(array.nbytes + _NPY_HEADER_BYTES + _CHECKSUM_BYTES)
            self._write(self.path_of(key), np.asarray(array, order="C"))
        except OSError as error:
            say(f"Cannot write to the cache {self.folder} ({error.strerror}). MASKWRIGHT_CACHE names another folder.")
            self._limit = 0

    def _write(self, path: Path, array: np.ndarray) -> None:
        try:
            with atomic(path, durable=False) as temporary, temporary.open("wb") as stream:
                np.save(stream, array)
                stream.write(_checksum(array))
        except PermissionError:
            if not path.exists():  # Windows cannot replace a file that is mapped, but that holds this array already.
                raise

    def _make_room(self, needed: int) -> None:
        """The folder is listed only if its tally is missing, or says that it is full."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # It holds the pixels of images that may be private.
        with self._tally.open("ab") as tally:
            used = tally.tell() * _TALLY_UNIT
            if not used or used + needed > self._capacity(used):
                tally.truncate(math.ceil(self._evict(needed) / _TALLY_UNIT))
            tally.write(bytes(math.ceil(needed / _TALLY_UNIT)))

    def _capacity(self, used: int) -> int:
        return min(self._limit, (used + shutil.disk_usage(self.folder).free) // 2)

    def _evict(self, needed: int) -> int:
        """Gives the bytes that stay."""
        remove_leftovers(self.folder)
        files = self._files_oldest_first()
        used = sum(file.size for file in files)
        wanted = _FILL_AFTER_EVICTION * self._capacity(used) - needed
        for file in files:
            if used <= wanted:
                break
            with suppress(PermissionError):  # Windows cannot delete a file that is mapped.
                file.path.unlink(missing_ok=True)
                used -= file.size
        return used

    def _files_oldest_first(self) -> list[_CachedFile]:
        files = []
        for path in self.folder.glob(f"{'[0-9a-f]' * _KEY_LENGTH}.npy"):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append(_CachedFile(status.st_mtime, status.st_size, path))
        return sorted(files)


def common_cache() -> ArrayCache:
    """For callers that come and go, so that a folder that cannot be written is reported once."""
    return _cache_at(cache_folder(), cache_limit())


@cache
def _cache_at(*_settings: object) -> ArrayCache:
    return ArrayCache()


class LineCache:
    """Many short lines of text as one entry of the cache, where a file for each would take longer than making them.

    `shelf` only says where to look. Each line lies under a `cache_key` of its own, so none can be stale.
    """

    def __init__(self, *shelf: object) -> None:
        self._cache, self._key = ArrayCache(), cache_key("lines", *shelf)
        stored = self._cache.get(self._key)
        lines = [] if stored is None else str(stored.data, "utf-8").split("\n")
        self._stored = {line[:_KEY_LENGTH]: line[_KEY_LENGTH:] for line in lines}
        self._used: dict[str, str] = {}

    def get(self, key: str) -> str | None:
        return self._stored.get(key)

    def put(self, key: str, line: str) -> None:
        """Also for a line that `get` gave, which then counts as used."""
        self._used[key] = line

    def save(self) -> None:
        """The lines that were not used for longest make room."""
        if self._used.items() <= self._stored.items():
            return
        unused = [item for item in self._stored.items() if item[0] not in self._used]
        kept = [*self._used.items(), *unused][: max(len(self._stored), _LINES_PER_USED * len(self._used))]
        self._cache.put(self._key, np.frombuffer("\n".join(key + line for key, line in kept).encode(), np.uint8))
