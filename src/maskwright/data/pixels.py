"""Decoded pixels and class indices, block by block."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskwright.cache import ArrayCache, cache_key
from maskwright.errors import FileError
from maskwright.rasters.images import missing_in, read_pixels
from maskwright.rasters.labels import open_label
from maskwright.rasters.raster import open_raster
from maskwright.schema.catalog import Catalog, Sample
from maskwright.schema.classes import IGNORE
from maskwright.schema.window import Window, blocks

_IN_MEMORY = 384 << 20


@dataclass(frozen=True, slots=True)
class Region:
    """A window of a block of a sample. Most images are one block."""

    sample: Sample
    block: Window
    window: Window


def whole_blocks(samples: Sequence[Sample]) -> list[Region]:
    return [
        Region(sample, block, Window(0, 0, block.height, block.width))
        for sample in samples
        for block in blocks(sample.height, sample.width)
    ]


class PixelStore:
    """Decodes each block once. A fixed amount stays in memory, and all of it goes to the disk cache."""

    def __init__(self, catalog: Catalog, cache: ArrayCache) -> None:
        self._bands, self._classes, self._cache = catalog.bands, catalog.classes, cache
        self._reading = cache_key(catalog.bands.model_dump_json(), catalog.classes.model_dump_json())
        self._held: dict[tuple[str, Window], tuple[np.ndarray, np.ndarray]] = {}
        self._room = _IN_MEMORY
        self._stamps = {path: _stamp(path) for s in catalog.samples for path in (s.image, s.label.path)}

    def read(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """Pixels as `read_pixels` gives them, and int16 indices. Both are shared: do not change them."""
        name = (region.sample.digest, region.block)
        if name in self._held:
            pixels, labels = self._held[name]
        else:
            pixels, labels = self._load(region.sample, region.block)
            if pixels.nbytes + labels.nbytes <= self._room:
                self._room -= pixels.nbytes + labels.nbytes
                self._held[name] = np.array(pixels), np.array(labels)
        return pixels[region.window.slices], labels[region.window.slices]

    def _load(self, sample: Sample, block: Window) -> tuple[np.ndarray, np.ndarray]:
        keys = [cache_key(part, sample.digest, block, self._reading) for part in ("pixels", "labels")]
        pixels, labels = map(self._cache.get, keys)
        if pixels is None or labels is None:
            with open_raster(sample.image) as image, open_label(sample.label, image, self._classes) as read:
                pixels, labels = read_pixels(image, self._bands, block), read(block)
            for path in (sample.image, sample.label.path):
                if _stamp(path) != self._stamps[path]:  # It would be cached under the hash of its old content.
                    raise FileError(path, "changed during the run. Start again with --overwrite.")
            if (missing := missing_in(pixels)) is not None:
                labels[missing] = IGNORE
            self._cache.put(keys[0], pixels)
            self._cache.put(keys[1], labels)
        return pixels, labels


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
