"""Images without labels, as samples."""

import os
from pathlib import Path

import numpy as np

from maskwright.data import notes
from maskwright.data.infer.images import list_new_images
from maskwright.errors import FileError, count
from maskwright.io.opening import content_digest
from maskwright.io.sample_reader import SampleReader
from maskwright.schema.catalog import Catalog
from maskwright.schema.sample import UNLABELLED, Digest, Sample, Sources
from maskwright.schema.window import Window
from maskwright.support.threads import in_threads

_PROBED_SIDE = 8


def read_unlabelled(source: Path, catalog: Catalog) -> list[Sample]:
    """Every distinct image under `source` that is neither an image nor a label of `catalog`."""
    labels = {os.path.realpath(path) for sample in catalog.samples for path in sample.sources.label_files}
    images = list_new_images([source], catalog.bands.names)
    images = [(image, name) for image, name in images if os.path.realpath(image.path) not in labels]

    seen = {sample.image_digest for sample in catalog.samples}
    samples = []
    copies = 0
    for found in in_threads("Reading", lambda image: _sample(*image, catalog), images):
        if isinstance(found, FileError):
            notes.unreadable(found)
        elif found.image_digest in seen:
            copies += 1
        else:
            seen.add(found.image_digest)
            samples.append(found)
    if copies:
        notes.assume(f"Left out {count(copies, 'image')} that the labelled data holds already, or that repeat another.")
    if not samples:
        raise notes.stop("layout", "There is no new image here that the model can read. Check the folder.")
    return samples


def _sample(sources: Sources, name: Path, catalog: Catalog) -> Sample:
    with SampleReader(sources, catalog.classes, catalog.bands) as reader:
        whole = reader.image.whole
        reader.pixels(
            Window(0, 0, min(whole.height, _PROBED_SIDE), min(whole.width, _PROBED_SIDE))
        )  # Checks the bands.
    return Sample(
        name=name.as_posix(),
        sources=sources,
        window=whole,
        split=UNLABELLED,
        digest=str(Digest(content_digest(*sources.images))),
        pixels=np.zeros(len(catalog.classes), np.int64),
        appearance=np.zeros(0),
        group=name.as_posix(),
        bands=reader.image.bands,
    )
