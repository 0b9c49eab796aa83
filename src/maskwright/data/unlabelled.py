"""Images without labels, as samples: those that may get pseudo-labels."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright.data import notes
from maskwright.data.facts import SampleFacts
from maskwright.data.infer import path_words, relatives
from maskwright.data.infer.images import list_new_images
from maskwright.data.scan import locate_bands, scan_samples
from maskwright.data.splits.holdout import NO_VALIDATION, complete_splits
from maskwright.errors import FileError, MaskwrightError, count
from maskwright.io.sample_reader import SampleReader
from maskwright.io.volume import AS_CHANNELS
from maskwright.schema.catalog import Catalog
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import UNLABELLED, Digest, Label, Sample, Sources
from maskwright.schema.spec import Empty
from maskwright.schema.window import Window

MAX_IMAGES = 5000
"""A run has time for a few thousand, and reading each counts against its budget."""
_PROBED_SIDE = 8
_PREFIX = f"/{UNLABELLED}/"
"""Of names in a catalog, so that none is that of a labelled sample."""
_REASONS = {
    relatives.COPY: "copied from one",
    relatives.OVERLAP: "overlapping one on the map",
    relatives.GROUP: "in the group of one",
    relatives.NEAR: "near one, in a group that is also trained on",
}
Listed = tuple[Sources, Path]
"""An image, and its path in the folder."""


def with_unrelated(catalog: Catalog, source: Path, *, validated: bool) -> Catalog:
    """With the images under `source` that are no relatives of its held-out ones. As it is, if there are none."""
    if catalog.has_volumes:
        raise MaskwrightError("Unlabelled images are for 2-D data, and these are volumes. Leave them out.")
    listed = _without_masks(list_new_images([source], catalog.bands.names))
    if not listed:
        raise _no_image()
    if len(listed) > MAX_IMAGES:
        notes.assume(f"Took {MAX_IMAGES:,} of the {len(listed):,} unlabelled images, evenly spread by name.")
        listed = [listed[number * len(listed) // MAX_IMAGES] for number in range(MAX_IMAGES)]
    thumbnails = _read(listed, catalog, _PREFIX)

    split = _with_validation(catalog) if validated else catalog
    known = catalog.thumbnails | {sample.name: thumbnail for sample, thumbnail in thumbnails.items()}
    related = relatives.find_relatives(replace(split, thumbnails=known), list(thumbnails), source)
    if related:
        found = Counter(related.values())
        why = "; ".join(f"{found[reason]:,} {text}" for reason, text in _REASONS.items() if found[reason])
        of_all = f"{len(related):,} of {count(len(thumbnails), 'unlabelled image')}"
        notes.assume(f"Left out {of_all} related to held-out images: {why}.")
    kept = [sample for sample in thumbnails if sample.name not in related]
    if not kept:
        notes.assume("No unlabelled image is left, so the run goes on without any.")
        return catalog
    notes.assume(*(text for text in split.assumptions if text not in catalog.assumptions))
    return replace(split, samples=(*split.samples, *kept))


def _without_masks(listed: list[Listed]) -> list[Listed]:
    """Less those that are named as labels or predictions, unless all are."""
    named = path_words.LABEL | path_words.PREDICTED
    images = [(image, name) for image, name in listed if named.isdisjoint(path_words.words_in(name, Path()))]
    if 0 < len(images) < len(listed):
        notes.assume(
            f"Left out {count(len(listed) - len(images), 'file')} whose names or folders say that they are masks."
        )
    return images or listed


def with_those_of_run(catalog: Catalog, source: Path, record: DataRecord) -> Catalog:
    """With the unlabelled images that the run started with. Another release may choose others."""
    if "val" in record.splits.values() or record.cuts:
        catalog = _with_validation(catalog)
    listed = list_new_images([source], catalog.bands.names)
    kept = _read(
        [(image, name) for image, name in listed if _PREFIX + name.as_posix() in record.splits], catalog, _PREFIX
    )
    if len(kept) < len(listed):
        notes.assume(f"The run keeps the {count(len(kept), 'unlabelled image')} that it started with.")
    return replace(catalog, samples=(*catalog.samples, *kept))


def _with_validation(catalog: Catalog) -> Catalog:
    """If a test split made it hold nothing back, with the images held out that would be without one."""
    if catalog.split("val") or not catalog.split("test"):
        return catalog
    with notes.collecting() as noted:
        split = catalog.with_changed(complete_splits(list(catalog.split("train")), catalog.classes, catalog.bands))
    if not split.split("val"):
        return catalog
    why = "Only validation can tell whether unlabelled images help, so some labels are held back for it."
    assumptions = [text for text in catalog.assumptions if text != NO_VALIDATION]
    return replace(split, assumptions=(*assumptions, why, *noted.assumptions))


def _no_image() -> MaskwrightError:
    return notes.stop("layout", "There is no new image here that the model can read. Check the folder.")


def _read(listed: Sequence[Listed], catalog: Catalog, prefix: str = "") -> dict[Sample, np.ndarray]:
    """The distinct images that are new and fit the catalog's bands, each with its thumbnail."""
    labels = {os.path.realpath(path) for sample in catalog.samples for path in sample.sources.label_files}
    listed = [(image, name) for image, name in listed if os.path.realpath(image.path) not in labels]
    names = {image.path: prefix + name.as_posix() for image, name in listed}
    as_pairs = [replace(image, label=Label(image.path, form=Empty())) for image, _ in listed]

    seen = {sample.image_digest for sample in catalog.samples}
    samples = {}
    usable = _with_bands(scan_samples(as_pairs, {}, catalog.bands), catalog)
    for facts in usable:
        if facts.image_digest not in seen:
            seen.add(facts.image_digest)
            samples[_sample(facts, names[facts.image], catalog)] = facts.thumbnail
    if copies := len(usable) - len(samples):
        notes.assume(
            f"Left out {count(copies, 'image')} that the labelled data contains already, or that repeat another."
        )
    return samples


def _with_bands(scanned: Sequence[SampleFacts], catalog: Catalog) -> list[SampleFacts]:
    """The others are errors. Where the facts do not fit, the reader decides: it also takes grey that is saved as colour."""
    with notes.collecting():
        fitting = locate_bands(scanned, catalog.bands)
    usable = []
    for facts in scanned:
        try:
            if facts.raster.scan and not catalog.has_volumes:
                raise FileError(facts.image, f"is a volume, but the labelled images are 2-D. {AS_CHANNELS}")
            if facts not in fitting:
                with SampleReader(facts.sources, catalog.classes, catalog.bands) as reader:
                    height, width = facts.raster.height, facts.raster.width
                    reader.pixels(Window(0, 0, min(height, _PROBED_SIDE), min(width, _PROBED_SIDE)))
            usable.append(facts)
        except FileError as error:
            notes.unreadable(error)
    return usable


def _sample(facts: SampleFacts, name: str, catalog: Catalog) -> Sample:
    return Sample(
        name=name,
        sources=replace(facts.sources, label=None),
        window=Window(0, 0, facts.raster.height, facts.raster.width),
        split=UNLABELLED,
        digest=str(Digest(facts.image_digest)),
        pixels=np.zeros_like(catalog.samples[0].pixels),
        appearance=np.zeros(0),
        group=name.removeprefix(_PREFIX),
        bands=facts.raster.bands,
        slide=facts.raster.slide,
        footprint=facts.raster.footprint,
    )
