"""Volumes as a model trains on them: each prepared once, and for a 2-D network with a sample for each slice."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwright.errors import FileError
from maskwright.objects.depths import depths_of
from maskwright.rasters.sample_reader import SampleReader
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.sampling.keeping import InMemory, OnDisk
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.sample import Sample
from maskwright.schema.volume import VolumeSpec
from maskwright.schema.window import Window
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.threads import in_threads
from maskwright.volumes.preparing import check_resampled_size, prepare, prepare_labels

_IN_MEMORY = 768 << 20
_POINTS_OF_A_CLASS = 256


class Prepared(NamedTuple):
    """Shared: do not change them."""

    voxels: np.ndarray
    """As `prepare` gives them."""
    labels: np.ndarray
    points: np.ndarray
    """[points, 4]: some voxels of each class, as the class, the slice, the row and the column."""
    depths: np.ndarray
    """Of each voxel in its object, or empty if the labels are no objects."""


class VolumeStore:
    """A fixed amount stays in memory, and all of it goes to the disk cache."""

    def __init__(self, catalog: Catalog, on_disk: OnDisk) -> None:
        assert catalog.prepared is not None
        self._spec, self._bands, self._classes = catalog.prepared, catalog.bands, catalog.classes
        self._in_memory, self._on_disk = InMemory(_IN_MEMORY), on_disk
        settings = self._spec.model_dump_json(exclude={"depth"})
        self._has_objects = catalog.objects is not None
        self._reading = cache_key(
            settings, self._has_objects, catalog.bands.model_dump_json(), catalog.classes.model_dump_json()
        )

    def read(self, sample: Sample) -> Prepared:
        return Prepared(*self._in_memory.get(sample.digest, lambda: self.load(sample)))

    def load(self, sample: Sample) -> Prepared:
        keys = [cache_key(name, sample.digest, self._reading) for name in Prepared._fields]
        return Prepared(*self._on_disk.get(keys, sample, lambda: self._prepare(sample)))

    def _prepare(self, sample: Sample) -> Prepared:
        assert sample.scan is not None
        spacing = self._spec.spacing_of(sample.scan)
        with SampleReader(sample.sources, self._classes, self._bands) as reader:
            image = reader.image
            assert isinstance(image, VolumeRaster)
            check_resampled_size(image.path, image.grid.shape, spacing, self._spec)
            voxels = prepare(lambda index: reader.pixels(image.slice_at(index)), image.grid.shape, spacing, self._spec)
            labels, depths = reader.all_labels(), np.zeros(0, np.uint8)
            if self._has_objects:
                numbers = reader.numbers(image.whole, labels.reshape(-1, image.width)).reshape(labels.shape)
                depths = depths_of(prepare_labels(numbers, spacing, self._spec), self._spec.spacing)
        labels = prepare_labels(labels, spacing, self._spec)
        return Prepared(voxels, labels, _points_in(labels, np.flatnonzero(sample.pixels)), depths)


def _points_in(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    points = [np.zeros((0, 4), np.int64)]
    for index in classes.tolist():
        places = np.flatnonzero(labels == index)
        chosen = (
            places[np.random.default_rng(index).integers(len(places), size=_POINTS_OF_A_CLASS)]
            if len(places)
            else places
        )
        points.append(np.column_stack([np.full(len(chosen), index), *np.unravel_index(chosen, labels.shape)]))
    return np.concatenate(points)


def as_trained(catalog: Catalog, spec: VolumeSpec | None) -> Catalog:
    """The training and validation samples as the model sees them. Pictures stay as they are."""
    if spec is None:
        return catalog
    catalog = replace(catalog, samples=catalog.split("train", "val"), prepared=spec)
    store = VolumeStore(catalog, OnDisk(ArrayCache(), catalog.samples))

    def samples_of(sample: Sample) -> list[Sample]:
        labels = store.load(sample).labels
        slices, rows, columns = labels.shape
        if not spec.in_slices:
            return [replace(sample, window=Window(0, 0, slices * rows, columns))]
        return [
            replace(
                sample,
                window=Window(0, 0, rows, columns),
                plane=index,
                pixels=np.bincount(plane[plane != IGNORE], minlength=len(sample.pixels)),
                look=np.append(sample.look, np.full(len(sample.look), index / slices)),
            )
            for index, plane in enumerate(labels)
        ]

    samples = []
    for found in in_threads("Resampling", samples_of, catalog.samples):
        if isinstance(found, FileError):
            raise found
        samples += found
    return replace(catalog, samples=tuple(samples))
