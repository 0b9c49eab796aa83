"""Telling whether a file still holds the image that strokes were painted on, and finding the one that does."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from maskwright.datasets.layout.listing import is_picture, list_files
from maskwright.errors import FileError
from maskwright.rasters.base import Raster
from maskwright.rasters.composed import open_image
from maskwright.schema.painting import Fingerprint

_CHUNK = 1 << 20
_MAX_CHUNKS = 256
"""A larger file is hashed in so many places, evenly spread, so that a huge scene opens at once."""
_MAX_HASHED_VALUES = 1 << 27


def fingerprint(name: str, files: Sequence[Path], image: Raster) -> Fingerprint:
    size = sum(path.stat().st_size for path in files)
    return Fingerprint(image=name, size=size, files=_hash_of_files(files), pixels=_hash_of_pixels(image))


def _hash_of_files(files: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as stream:
            for start in range(0, size, max(_CHUNK, size // _MAX_CHUNKS)):
                stream.seek(start)
                total.update(stream.read(_CHUNK))
    return total.hexdigest()[:32]


def _hash_of_pixels(image: Raster) -> str | None:
    if image.whole.area * image.bands > _MAX_HASHED_VALUES:
        return None
    pixels = image.read()
    total = hashlib.sha256(str(pixels.shape).encode())
    total.update(pixels.tobytes())
    return total.hexdigest()[:32]


def is_same_image(first: Fingerprint, second: Fingerprint) -> bool:
    return first.files == second.files or (first.pixels is not None and first.pixels == second.pixels)


def is_in(files: Sequence[Path], painted: Fingerprint) -> bool:
    """Whether these files hold that image. They are decoded only if their bytes differ."""
    with suppress(OSError, FileError):
        if _hash_of_files(files) == painted.files:
            return True
        with open_image(files) as image:
            return painted.pixels is not None and _hash_of_pixels(image) == painted.pixels
    return False


class ImageFinder:
    """Finds an image that has got another name in its folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _by_size(self) -> dict[int, list[Path]]:
        found: dict[int, list[Path]] = {}
        for path in filter(is_picture, list_files(self._folder)):
            with suppress(OSError):
                found.setdefault(path.stat().st_size, []).append(path)
        return found

    def name_of(self, painted: Fingerprint) -> str | None:
        found = (path for path in self._by_size.get(painted.size, ()) if _hash_of_files([path]) == painted.files)
        return next((path.relative_to(self._folder).as_posix() for path in found), None)
