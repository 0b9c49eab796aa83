"""Images without labels, as samples."""

import os
from pathlib import Path

import numpy as np

from maskwright.datasets.layout.listing import list_images
from maskwright.errors import FileError, count
from maskwright.rasters.images import read_pixels
from maskwright.rasters.raster import open_raster
from maskwright.schema.catalog import Catalog, Notes
from maskwright.schema.sample import UNLABELLED, Sample, Sources
from maskwright.schema.window import Window
from maskwright.support.files import digest
from maskwright.support.threads import in_threads


def read_unlabelled(source: Path, catalog: Catalog) -> tuple[list[Sample], Notes]:
    """Every distinct picture under `source` that is neither an image nor a label of `catalog`."""
    source = Path(os.path.abspath(source))
    notes = Notes(source.parent if source.is_file() else source)
    labels = {
        os.path.realpath(path)
        for sample in catalog.samples
        for path in sample.sources.files[len(sample.sources.images) :]
    }
    names = {path: name for path, name in list_images(source) if os.path.realpath(path) not in labels}

    def look(path: Path) -> Sample:
        with open_raster(path) as image:
            read_pixels(image, catalog.bands, Window(0, 0, min(image.height, 8), min(image.width, 8)))
            name, nothing = names[path].as_posix(), np.zeros(len(catalog.classes), np.int64)
            return Sample(
                name, Sources((path,)), image.whole, UNLABELLED, f"{digest(path)}-", nothing, nothing[:0], name
            )

    known = {sample.digest.partition("-")[0] + "-" for sample in catalog.samples}
    samples, copies = [], 0
    for path, found in zip(names, in_threads("Reading", look, list(names)), strict=True):
        if isinstance(found, FileError):
            notes.error("unreadable", f"This file {found.cause}", path)
        elif found.digest in known:
            copies += 1
        else:
            known.add(found.digest)
            samples.append(found)
    if copies:
        notes.assume(f"Left out {count(copies, 'image')} that the labelled data holds already, or that repeat another.")
    if not samples:
        raise notes.stop("layout", "There is no new image here that the model can read. Check the folder.")
    return samples, notes
