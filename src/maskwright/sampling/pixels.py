"""Decoded pixels and class indices, block by block."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.objects.depths import depths_of
from maskwright.rasters.sample_reader import SampleReader
from maskwright.sampling.custom import CustomAugment
from maskwright.sampling.keeping import Arrays, InMemory, OnDisk
from maskwright.sampling.volumes import Prepared, VolumeStore
from maskwright.schema.catalog import Catalog
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window, block_side, blocks
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.volumes.preparing import with_neighbours

_IN_MEMORY = 384 << 20


@dataclass(frozen=True, slots=True)
class Region:
    """A window of a block of a sample. Most images are one block."""

    sample: Sample
    block: Window
    window: Window
    variant: int = 0
    """From 1 on, the window as a user's own augmentation has changed it."""
    labels: np.ndarray | None = field(default=None, compare=False)
    """In place of the sample's own."""


def whole_blocks(samples: Sequence[Sample]) -> list[Region]:
    return [
        Region(sample, block, Window(0, 0, block.height, block.width))
        for sample in samples
        for block in blocks(sample.height, sample.width, block_side(sample.bands))
    ]


class PixelStore:
    """Decodes each block once. A fixed amount stays in memory, and all of it goes to the disk cache."""

    def __init__(self, catalog: Catalog, cache: ArrayCache, custom: CustomAugment | None = None, seed: int = 0) -> None:
        """`custom` and `seed` make the variants of regions."""
        self.custom = custom
        self._seed = seed
        self._variant_keys: dict[object, str] = {}
        self._bands = catalog.bands
        self._classes = catalog.classes
        self._has_objects = catalog.objects is not None
        self._reading = cache_key(catalog.bands.model_dump_json(), catalog.classes.model_dump_json())
        self._in_memory, self._on_disk = InMemory(_IN_MEMORY), OnDisk(cache, catalog.samples)
        self._volumes = VolumeStore(catalog, self._on_disk) if catalog.prepared else None

    def volume(self, sample: Sample) -> Prepared:
        assert self._volumes is not None
        return self._volumes.read(sample)

    def read(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """Pixels as `read_pixels` gives them, and int16 indices. Both are shared: do not change them."""
        pixels, labels, *_ = self._arrays(region)
        return pixels, labels if region.labels is None else region.labels

    def depths(self, region: Region) -> np.ndarray:
        """Of each pixel in its object. All are 0 if the labels are no objects."""
        _, labels, *depths = self._arrays(region)
        return depths[0] if depths else np.zeros(labels.shape, np.uint8)

    def _arrays(self, region: Region) -> Arrays:
        """Pixels, labels and, if those are objects, depths."""
        sample = region.sample
        name: tuple[object, ...] = (sample.digest, region.block.inside(sample.window))
        if sample.plane is not None:
            name += (sample.plane,)
        if region.variant:
            variant = (*name, region.window, region.variant)
            return self._in_memory.get(variant, lambda: self._vary(region, variant))
        arrays = self._in_memory.get(name, lambda: self._load(sample, region.block))
        return tuple(array[region.window.slices] for array in arrays)

    def _vary(self, region: Region, name: object) -> tuple[np.ndarray, np.ndarray]:
        """A variant's tokens and its labels come from separate reads, so each read must give the same."""
        assert self.custom is not None
        rng = np.random.default_rng([self._seed, int(cache_key(name), 16)])
        varied = self.custom(*self.read(replace(region, variant=0)), rng)
        key = cache_key(*varied)
        if self._variant_keys.setdefault(name, key) != key:
            raise MaskwrightError(
                "Your augment function gave two results for the same input and generator. "
                "Draw all of its random numbers from the generator that it is given."
            )
        return varied

    def _load(self, sample: Sample, block: Window) -> Arrays:
        if sample.plane is not None:
            volume = self.volume(sample)
            planes = [with_neighbours(volume.voxels, sample.plane), volume.labels[sample.plane]]
            if self._has_objects:
                planes.append(volume.depths[sample.plane])
            return tuple(plane[block.slices] for plane in planes)

        names = ["pixels", "labels", "depths"] if self._has_objects else ["pixels", "labels"]
        keys = [cache_key(name, sample.digest, block.inside(sample.window), self._reading) for name in names]
        return self._on_disk.get(keys, sample, lambda: self._decode(sample, block))

    def _decode(self, sample: Sample, block: Window) -> Arrays:
        with SampleReader.of(sample, self._classes, self._bands) as reader:
            pixels, labels = reader.read(block)
            return (pixels, labels, depths_of(reader.numbers(block, labels))) if self._has_objects else (pixels, labels)
