"""Decoded pixels and class indices, block by block."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskwright.errors import FileError
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.catalog import Catalog
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window, blocks
from maskwright.support.cache import ArrayCache, cache_key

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
        self._bands = catalog.bands
        self._classes = catalog.classes
        self._cache = cache
        self._reading = cache_key(catalog.bands.model_dump_json(), catalog.classes.model_dump_json())
        self._held: dict[tuple[str, Window], tuple[np.ndarray, np.ndarray]] = {}
        self._room = _IN_MEMORY
        self._stamps = {path: _stamp(path) for sample in catalog.samples for path in sample.sources.files}

    def read(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """Pixels as `read_pixels` gives them, and int16 indices. Both are shared: do not change them."""
        name = (region.sample.digest, region.block.inside(region.sample.window))
        if name in self._held:
            pixels, labels = self._held[name]
        else:
            pixels, labels = self._load(region.sample, region.block)
            if pixels.nbytes + labels.nbytes <= self._room:
                self._room -= pixels.nbytes + labels.nbytes
                self._held[name] = np.array(pixels), np.array(labels)
        return pixels[region.window.slices], labels[region.window.slices]

    def _load(self, sample: Sample, block: Window) -> tuple[np.ndarray, np.ndarray]:
        place = block.inside(sample.window)
        pixels_key = cache_key("pixels", sample.digest, place, self._reading)
        labels_key = cache_key("labels", sample.digest, place, self._reading)
        pixels, labels = self._cache.get(pixels_key), self._cache.get(labels_key)
        if pixels is None or labels is None:
            with SampleReader.of(sample, self._classes, self._bands) as reader:
                pixels, labels = reader.read(block)
            for path in sample.sources.files:
                if _stamp(path) != self._stamps[path]:  # It would be cached under the hash of its old content.
                    raise FileError(path, "changed during the run. Start again with --overwrite.")
            self._cache.put(pixels_key, pixels)
            self._cache.put(labels_key, labels)
        return pixels, labels


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_size
