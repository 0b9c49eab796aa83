"""The pixels and labels that training reads, decoded once and cached: images block by block, and volumes whole."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.errors import FileError, MaskwrightError
from maskwright.io.opening import files_of
from maskwright.io.preprocessing import check_resampled_size, prepare, prepare_labels, with_neighbours
from maskwright.io.sample_reader import SampleReader
from maskwright.io.volume import VolumeRaster
from maskwright.models.targets import target_for
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import Classes
from maskwright.schema.sample import Sample
from maskwright.schema.volume import VolumeSpec
from maskwright.schema.window import Window, block_side, blocks, tiles
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.codecs import histogram
from maskwright.support.threads import in_threads, raising
from maskwright.training.augmentation import CustomAugment

_IN_MEMORY = 384 << 20
_VOLUMES_IN_MEMORY = 768 << 20
_MAX_POINTS = 256
_PIXELS_PER_POINT = 64
"""For each class. The points of a small image must not outweigh its pixels."""


class Decoded(NamedTuple):
    """The arrays of a region, of two or three axes. They are shared: do not change them."""

    pixels: np.ndarray
    """[*axes, bands], as `read_pixels` gives an image's, or `prepare` a volume's."""
    labels: np.ndarray
    """int16 label indices."""
    extra: np.ndarray | None = None
    """uint8, the extra map of the labels' target, if that has one. Crops interpolate it."""
    points: np.ndarray | None = None
    """Of a volume, which is too large to search whenever it is loaded: what `points_in` gives."""
    instances: np.ndarray | None = None
    """Of a validation sample whose labels are objects: the number of each pixel's."""

    @property
    def extent(self) -> np.ndarray:
        return np.array(self.labels.shape)

    def part(self, index: int | tuple[slice, ...]) -> "Decoded":
        extra, instances = (None if one is None else one[index] for one in (self.extra, self.instances))
        return Decoded(self.pixels[index], self.labels[index], extra, instances=instances)


@dataclass(frozen=True, slots=True)
class Region:
    """A window of a block of a sample. Most images are one block, and so is every volume."""

    sample: Sample
    block: Window
    window: Window
    variant: int = 0
    """From 1 on, the window as a user's own augmentation has changed it."""
    labels: np.ndarray | None = field(default=None, compare=False)
    """In place of the sample's own."""
    box: tuple[tuple[int, int], ...] = ()
    """For a part of a volume, which no window can give: the start and the stop along each axis."""

    @property
    def area(self) -> int:
        return math.prod(stop - start for start, stop in self.box) if self.box else self.window.area


def _is_volume(sample: Sample) -> bool:
    """One slice of a volume is an image."""
    return sample.scan is not None and sample.plane is None


def counted_area(sample: Sample) -> int:
    """The pixels that `sample.pixels` counts among. A volume's are counted before it is resampled."""
    return math.prod(sample.scan.shape) if sample.scan and _is_volume(sample) else sample.window.area


def whole_blocks(samples: Sequence[Sample]) -> list[Region]:
    regions = []
    for sample in samples:
        side = max(sample.height, sample.width) if _is_volume(sample) else block_side(sample.bands)
        for block in blocks(sample.height, sample.width, side):
            regions.append(Region(sample, block, Window(0, 0, block.height, block.width)))
    return regions


def in_tiles(regions: Iterable[Region], side: int, overlap: int = 0) -> list[Region]:
    """Whole blocks, cut as prediction cuts them."""
    return [
        replace(block, window=window)
        for block in regions
        for window in tiles(block.window.height, block.window.width, side, overlap)
    ]


class _MemoryCache:
    """Keeps what comes first, until `room` bytes are taken."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: dict[object, Decoded] = {}

    def get(self, name: object, make: Callable[[], Decoded], *, keep: bool = True) -> Decoded:
        if name in self._kept:
            return self._kept[name]
        arrays = make()
        size = sum(array.nbytes for array in arrays if array is not None)
        if keep and size <= self._room:
            self._room -= size
            self._kept[name] = Decoded._make(None if array is None else np.array(array) for array in arrays)
        return arrays


class _DiskCache:
    """Refuses a file that has changed during the run, which would be cached under the hash of its old content."""

    def __init__(self, cache: ArrayCache, samples: Sequence[Sample]) -> None:
        self._cache = cache
        paths = {path for sample in samples for path in sample.sources.files}
        self._states = {path: _times_and_sizes(path) for path in paths}

    def get(self, keys: dict[str, str], sample: Sample, make: Callable[[], Decoded]) -> Decoded:
        """`keys` has one for each field that `make` fills."""
        cached = {name: array for name, key in keys.items() if (array := self._cache.get(key)) is not None}
        if len(cached) == len(keys):
            return Decoded(**cached)
        arrays = make()
        for path in sample.sources.files:
            if _times_and_sizes(path) != self._states[path]:
                raise FileError(path, "changed during the run. Start again with --overwrite.")
        for name, key in keys.items():
            self._cache.put(key, getattr(arrays, name))
        return arrays


def _times_and_sizes(path: Path) -> list[tuple[int, int]]:
    return [(status.st_mtime_ns, status.st_size) for status in map(Path.stat, files_of(path))]


class PixelStore:
    """Decodes each block once. A fixed amount stays in memory, and all of it goes to the disk cache."""

    def __init__(self, catalog: Catalog, cache: ArrayCache, custom: CustomAugment | None = None, seed: int = 0) -> None:
        """`custom` and `seed` make the variants of regions."""
        self.custom = custom
        self._seed = seed
        self._variant_keys: dict[object, str] = {}
        self._bands, self.classes, self._spec = catalog.bands, catalog.classes, catalog.prepared
        self._target = target_for(catalog.classes, instances=catalog.objects is not None)
        self._fields = ["pixels", "labels", *["extra"] * self._target.has_extra_map, *["points"] * bool(self._spec)]
        resampling = self._spec and self._spec.model_dump_json(exclude={"depth"})
        self._reading = cache_key(catalog.bands.model_dump_json(), catalog.classes.model_dump_json(), resampling)
        self._blocks, self._volumes = _MemoryCache(_IN_MEMORY), _MemoryCache(_VOLUMES_IN_MEMORY)
        self._cache, self._on_disk = cache, _DiskCache(cache, catalog.samples)
        self._last_volume: tuple[object, Decoded] | None = None

    def read(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """Pixels and labels, as in `Decoded`."""
        arrays = self.arrays(region)
        return arrays.pixels, arrays.labels

    def arrays(self, region: Region, *, keep: bool = True) -> Decoded:
        """Without `keep` they take no room in memory here, for a caller who keeps them itself."""
        sample = region.sample
        name: tuple[object, ...] = (sample.digest, region.block.inside(sample.window))
        if self._keeps_instances(sample):
            name += ("instances",)
        if sample.plane is not None:
            name += (sample.plane,)
        if region.variant:
            variant = (*name, region.window, region.variant)
            arrays = self._blocks.get(variant, lambda: self._vary(region, variant), keep=keep)
        elif _is_volume(sample):
            arrays = self._volume(sample, keep=keep)
            arrays = arrays.part(tuple(starmap(slice, region.box))) if region.box else arrays
        else:
            block = self._blocks.get(name, lambda: self._load_block(sample, region.block, keep=keep), keep=keep)
            arrays = block.part(region.window.slices)
        return arrays if region.labels is None else arrays._replace(labels=region.labels)

    def around_labels(self, volume: Region, most: tuple[int, ...]) -> Region:
        """The box of at most this shape in the middle of a volume's labels."""
        whole = self.load_volume(volume.sample)
        assert whole.points is not None
        size = np.minimum(whole.extent, most)
        centre = np.median(whole.points[:, 1:], axis=0) if len(whole.points) else whole.extent / 2
        start = (centre - size / 2).clip(0, whole.extent - size).round().astype(int)
        return replace(volume, box=tuple(zip(start.tolist(), (start + size).tolist(), strict=True)))

    def load_volume(self, sample: Sample) -> Decoded:
        """Through the disk cache alone, so that threads can call it."""
        assert self._spec is not None
        return self._load(sample, None, partial(self._decode_volume, sample, self._spec))

    def count_labels(self, blocks: Sequence[Region]) -> np.ndarray:
        """[blocks, classes]: the pixels of some blocks of one image."""
        sample = blocks[0].sample
        key = cache_key("counts", sample.digest, [one.block.inside(sample.window) for one in blocks], self._reading)
        counts = self._cache.get(key)
        if counts is None:
            with SampleReader.of(sample, self.classes, self._bands) as reader:
                counts = np.stack([class_counts(reader.labels(one.block), self.classes) for one in blocks])
            self._cache.put(key, counts)
        return np.array(counts)

    def _volume(self, sample: Sample, *, keep: bool) -> Decoded:
        """The last one is at hand in any case, for its next slice."""
        name = sample.digest, self._keeps_instances(sample)
        last = self._last_volume
        if last is None or last[0] != name:
            last = self._last_volume = name, self._volumes.get(name, lambda: self.load_volume(sample), keep=keep)
        return last[1]

    def _load_block(self, sample: Sample, block: Window, *, keep: bool) -> Decoded:
        if sample.plane is None:
            return self._load(sample, block.inside(sample.window), partial(self._decode_block, sample, block))
        volume = self._volume(sample, keep=keep)
        plane = volume.part(sample.plane)._replace(pixels=with_neighbours(volume.pixels, sample.plane))
        return plane.part(block.slices)

    def _load(self, sample: Sample, block: Window | None, decode: Callable[[SampleReader], Decoded]) -> Decoded:
        def make() -> Decoded:
            with SampleReader(sample.sources, self.classes, self._bands) as reader:
                return decode(reader)

        fields = self._fields + ["instances"] * self._keeps_instances(sample)
        keys = {name: cache_key(name, sample.digest, block, self._reading) for name in fields}
        return self._on_disk.get(keys, sample, make)

    def _keeps_instances(self, sample: Sample) -> bool:
        return self._target.has_instances and sample.split == "val"

    def _decode_block(self, sample: Sample, block: Window, reader: SampleReader) -> Decoded:
        pixels, labels = reader.turn_to(sample).read(block)
        instances = cache(lambda: reader.numbers(block, labels))
        extra = self._target.extra_map(instances)
        return Decoded(pixels, labels, extra, instances=instances() if self._keeps_instances(sample) else None)

    def _decode_volume(self, sample: Sample, spec: VolumeSpec, reader: SampleReader) -> Decoded:
        image = reader.image
        assert isinstance(image, VolumeRaster)
        assert sample.scan is not None
        shape, spacing = image.grid.shape, spec.spacing_of(sample.scan)
        check_resampled_size(image.path, shape, spacing, spec)
        voxels = prepare(lambda index: reader.pixels(image.slice_at(index)), shape, spacing, spec)
        scanned = reader.all_labels()

        @cache
        def instances() -> np.ndarray:
            numbers = reader.numbers(image.whole, scanned.reshape(-1, image.width))
            return prepare_labels(numbers.reshape(shape), spacing, spec)

        labels = prepare_labels(scanned, spacing, spec)
        extra, points = self._target.extra_map(instances, spec.spacing), points_in(labels, sample.pixels, self.classes)
        return Decoded(voxels, labels, extra, points, instances() if self._keeps_instances(sample) else None)

    def _vary(self, region: Region, name: object) -> Decoded:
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
        return Decoded(*varied)


def class_counts(labels: np.ndarray, classes: Classes) -> np.ndarray:
    """As `Classes.by_class` gives them."""
    values, counts = histogram(labels)
    return classes.by_class(np.bincount(values[values >= 0], counts[values >= 0], classes.label_count))


def points_in(labels: np.ndarray, counts: np.ndarray, classes: Classes) -> np.ndarray:
    """Some random pixels of each class that has a count. Each row is the class and then the place."""
    points = [np.zeros((0, 1 + labels.ndim), np.int32)]
    fractions = np.random.default_rng(0).random(min(math.ceil(labels.size / _PIXELS_PER_POINT), _MAX_POINTS))
    for index in np.flatnonzero(counts).tolist():
        places = np.flatnonzero(classes.where(labels, index))
        if len(places):
            chosen = places[(fractions * len(places)).astype(int)]
            points.append(np.column_stack([np.full(len(chosen), index), *np.unravel_index(chosen, labels.shape)]))
    return np.concatenate(points, dtype=np.int32)


def as_trained(catalog: Catalog, spec: VolumeSpec | None) -> Catalog:
    """The training and validation samples as the model sees them. Images stay as they are."""
    if spec is None:
        return catalog
    catalog = replace(catalog, samples=catalog.split("train", "val"), prepared=spec)
    store = PixelStore(catalog, ArrayCache())

    def samples_of(sample: Sample) -> list[Sample]:
        labels = store.load_volume(sample).labels
        slices, rows, columns = labels.shape
        if not spec.in_slices:
            return [replace(sample, window=Window(0, 0, slices * rows, columns))]
        return [
            replace(
                sample,
                window=Window(0, 0, rows, columns),
                plane=index,
                pixels=class_counts(plane, catalog.classes).astype(np.int64),
                appearance=np.append(sample.appearance, np.full(len(sample.appearance), index / slices)),
            )
            for index, plane in enumerate(labels)
        ]

    found = raising(in_threads("Resampling", samples_of, catalog.samples))
    return replace(catalog, samples=tuple(sample for own in found for sample in own))
