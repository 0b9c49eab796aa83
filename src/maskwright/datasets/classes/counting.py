"""Each sample's pixels by class, as training will read them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maskwright.datasets.scan.facts import MaskFacts, SampleFacts
from maskwright.errors import FileError, count, some
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.bands import Bands
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import IGNORE, MISSING, UNKNOWN, Classes, value_of
from maskwright.support.threads import in_threads


class ClassCounts(NamedTuple):
    """int64, by class."""

    pixels: np.ndarray
    interior: np.ndarray
    """The pixels that are not on an edge."""


def count_classes(
    samples: Sequence[SampleFacts], classes: Classes, bands: Bands, remedy: str, notes: Notes
) -> dict[SampleFacts, ClassCounts]:
    """A mask with a value of no class is an error with this `remedy`, and is left out."""
    if classes.snap:
        results = list(in_threads("Counting", lambda sample: _count_snapped(sample, classes, bands), samples))
    else:
        results = [_count_stored(sample, classes, remedy) for sample in samples]
    counted = {}
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, FileError):
            notes.error("values", f"This mask {result.cause}", sample.mask.path)
        else:
            counted[sample] = result
    return counted


def _count_stored(sample: SampleFacts, classes: Classes, remedy: str) -> ClassCounts | FileError:
    mask = sample.mask
    if sample.is_empty:
        return _by_class(mask, np.where(mask.codes == MISSING, IGNORE, classes.background), classes)
    try:
        codes = mask.codes_as(classes.reading)
    except ValueError as error:
        return FileError(mask.path, str(error))
    indices = classes.lookup(codes)
    strays = [value_of(code, classes.reading) for code in codes[indices == UNKNOWN].tolist()]
    if strays:
        held = f"{count(len(strays), 'value')} of no known class: {some(strays)}"
        return FileError(mask.path, f"holds {held}. {remedy}")
    return _by_class(mask, indices, classes)


def _count_snapped(sample: SampleFacts, classes: Classes, bands: Bands) -> ClassCounts:
    """Snapping changes which pixels lie on an edge, so a noisy mask is read again."""
    snapped = MaskFacts(sample.mask.path)
    with SampleReader(sample.sources, classes, bands) as reader:
        for window in reader.blocks():
            snapped.add(reader.labels(window))
    return _by_class(snapped, snapped.codes, classes)


def _by_class(mask: MaskFacts, indices: np.ndarray, classes: Classes) -> ClassCounts:
    labelled = indices >= 0
    pixels = np.bincount(indices[labelled], mask.counts[labelled], len(classes))
    interior = np.bincount(indices[labelled], mask.interior[labelled], len(classes))
    return ClassCounts(pixels.astype(np.int64), interior.astype(np.int64))


def count_objects(samples: Sequence[SampleFacts], classes: Classes) -> int | None:
    """None unless the labels are separate objects."""
    if not any(sample.label.are_objects for sample in samples):
        return None
    indices = classes.lookup(np.concatenate([sample.mask.object_codes for sample in samples]))
    return int(np.count_nonzero((indices >= 0) & (indices != classes.background)))


def thickness(counts: Sequence[ClassCounts]) -> tuple[float | None, ...]:
    """By class, about how many pixels wide its regions are: a stripe of width w has two pixels in w on its edges."""
    areas = np.sum([one.pixels for one in counts], axis=0).tolist()
    interiors = np.sum([one.interior for one in counts], axis=0).tolist()
    return tuple(2 * area / (area - inside) if area else None for area, inside in zip(areas, interiors, strict=True))
