"""The samples of volumes as a model trains on them: resampled, and for a 2-D network one for each slice."""

from dataclasses import replace

import numpy as np

from maskwright.errors import FileError
from maskwright.sampling.pixels import PixelStore
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.sample import Sample
from maskwright.schema.volume import VolumeSpec
from maskwright.schema.window import Window
from maskwright.support.cache import ArrayCache
from maskwright.support.threads import in_threads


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
