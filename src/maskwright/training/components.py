"""Whether keeping only the largest connected component of a class helps, as nnU-Net decides it: on whole validation cases."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from maskwright import kit
from maskwright.inference.predictor import Predictor
from maskwright.io.masks import connected_regions
from maskwright.io.sample_reader import SampleReader
from maskwright.io.writing import assemble
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.sample import Sample

_MIN_CASES = 8
"""A class must be one component in at least so many labels, and in all that are looked at."""
_MAX_CASES = 24
_NEARLY_ALL = 0.99
"""Labels have stray voxels."""
_MIN_GAIN = 0.001


def _largest(inside: np.ndarray) -> np.ndarray:
    regions, found = connected_regions(inside)
    return regions == 1 + np.bincount(regions[inside])[1:].argmax() if found > 1 else inside


def _within(samples: Sequence[Sample], pixels: float) -> list[Sample]:
    totals = accumulate(sample.window.area for sample in samples)
    return [
        sample
        for sample, total in zip(samples, totals, strict=True)
        if total <= pixels and not (sample.side or sample.slide)
    ]


def _single_classes(catalog: Catalog, samples: Sequence[Sample]) -> list[int]:
    cases = np.sum([sample.pixels[: len(catalog.classes)] > 0 for sample in samples], axis=0)
    single = [index for index in np.flatnonzero(cases >= _MIN_CASES).tolist() if index != catalog.classes.background]
    for sample in samples if single else ():
        with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
            labels = reader.all_labels()
        largest = {index: _largest(catalog.classes.where(labels, index)).sum() for index in single}
        single = [index for index in single if largest[index] >= _NEARLY_ALL * sample.pixels[index]]
        if not single:
            break
    return single


def _gains(predictor: Predictor, catalog: Catalog, sample: Sample, classes: Sequence[int]) -> Iterator[float]:
    """In Dice, for each class."""
    overlap = catalog.classes.overlap
    with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
        labels = reader.all_labels()
        parts = [(one.window, one.indices) for one in predictor.parts(reader.image, [])]
    for index in classes:
        mask = assemble(((window, one[index] if overlap else one) for window, one in parts), reader.image)
        true, found = catalog.classes.where(labels, index), mask.reshape(labels.shape) == (1 if overlap else index)
        before, after = (
            2 * (true & one).sum() / max(true.sum() + (one & (labels != IGNORE)).sum(), 1)
            for one in (found, _largest(found))
        )
        yield after - before


def classes_of_one_component(predictor: Predictor, catalog: Catalog, pixels: float) -> tuple[int, ...]:
    """It predicts cases of at most so many `pixels` in all. Every process must call."""
    validation = _within(catalog.split("val")[:_MAX_CASES], pixels)
    if not validation or catalog.classes.empty_label == IGNORE:
        return ()
    labelled = [*validation, *catalog.split("train")[:_MIN_CASES]]
    single = _single_classes(catalog, labelled)
    gains = [list(_gains(predictor, catalog, sample, single)) for sample in kit.shard(validation) if single]
    by_case = np.reshape([row for rows in kit.gather(gains) for row in rows], (len(validation), len(single)))
    helps = (by_case.mean(0) >= _MIN_GAIN) & (by_case.min(0) >= -_MIN_GAIN)
    return tuple(index for index, does in zip(single, helps, strict=True) if does)
