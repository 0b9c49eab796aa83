"""Summing up a catalog for the planner. Nothing here may come from the test split."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from maskwright.planning.side_names import named_pairs
from maskwright.planning.side_positions import placed_pairs
from maskwright.planning.upright import LEAST_IMAGES, uprightness
from maskwright.rasters.sample_reader import SampleReader
from maskwright.rasters.writing import assemble
from maskwright.schema.catalog import Catalog
from maskwright.schema.profile import Imagery, Profile
from maskwright.schema.sample import Sample

_IMAGES_READ_FOR_UP = 24
_IMAGES_READ_IN_DOUBT = 96
_MOST_PIXELS = 5120**2
"""A larger image would take too long to read whole."""
_SMALL_SIDE = 256
"""Labels are thinned out to this, at which an eye in a portrait still shows."""
_FEW_GROUPS = 200
SPARSE_SHARE = 0.15
_COLOR_BANDS = 3
_GREY_LEVELS = 0.5
"""Bands whose means and deviations are this close hold one grey picture."""


def profile_of(catalog: Catalog) -> Profile:
    training = catalog.split("train")
    profile = Profile(
        sizes=tuple((sample.height, sample.width) for sample in training),
        validation_sizes=tuple((sample.height, sample.width) for sample in catalog.split("val")),
        may_refit=not catalog.own_validation,
        shares=class_shares(catalog),
        thickness=catalog.thickness,
        upright=None,
        imagery=_imagery(catalog, training),
        bands=catalog.bands.count,
        named_sides=named_sides(catalog),
        is_cut=bool(catalog.cuts),
        needs_refit=bool(catalog.cuts) or _lacks_much(catalog),
        is_sparse=_is_sparse(catalog),
        has_objects=catalog.objects is not None,
    )
    distinct = _distinct_and_labelled(training)
    if profile.imagery == "map":  # What lies north or west in these maps can lie anywhere in the next.
        return replace(profile, upright=0.0) if len(distinct) >= LEAST_IMAGES else profile
    readable = [sample for sample in distinct if sample.window.area <= _MOST_PIXELS]
    return _with_places_of_classes(profile, catalog, readable) if readable else profile


def class_shares(catalog: Catalog) -> tuple[float, ...]:
    pixels = np.sum([sample.pixels for sample in catalog.split("train")], axis=0)
    return tuple((pixels / max(pixels.sum(), 1)).tolist())


def named_sides(catalog: Catalog) -> tuple[str, str] | None:
    """The first left and right of which training has any."""
    names, shares = catalog.classes.names, class_shares(catalog)
    pairs = ((names[first], names[second]) for first, second in named_pairs(names) if shares[first] or shares[second])
    return next(pairs, None)


def _is_sparse(catalog: Catalog) -> bool:
    """Most images are mostly without a label."""
    if catalog.has_volumes or catalog.objects is not None:
        return False
    whole = catalog.split(*Catalog.REFITTED) if catalog.cuts else catalog.split("train")
    shares = [one.pixels.sum() / one.window.area for one in whole if one.pixels.any()]
    return bool(shares) and float(np.median(shares)) < SPARSE_SHARE


def _lacks_much(catalog: Catalog) -> bool:
    """Whether one of only a few groups is held out."""
    groups = {sample.group for sample in catalog.split("train", "val")}
    originals = {sample.kin.original for sample in catalog.split("train", "val")}
    return len(groups) < min(len(originals), _FEW_GROUPS)


def _imagery(catalog: Catalog, training: Sequence[Sample]) -> Imagery:
    bands = catalog.bands
    with SampleReader.of(training[0], catalog.classes, bands) as reader:
        if reader.image.geo:
            return "map"
    if len(bands.chosen) == 1:
        return "grey"
    if not bands.is_photo or bands.count != _COLOR_BANDS:
        return "multi-band"
    _, means, variances, *_ = np.stack([catalog.moments[sample.name] for sample in training], 1)
    between_bands = np.maximum(np.ptp(means, axis=1), np.ptp(np.sqrt(variances), axis=1))
    return "grey" if np.median(between_bands) <= _GREY_LEVELS else "photo"


def _distinct_and_labelled(samples: Sequence[Sample]) -> list[Sample]:
    """A copy of an image is no further evidence."""
    by_original: dict[str, Sample] = {}
    for sample in samples:
        if sample.pixels.any():
            by_original.setdefault(sample.kin.original, sample)
    return list(by_original.values())


def _with_places_of_classes(profile: Profile, catalog: Catalog, samples: Sequence[Sample]) -> Profile:
    classes = catalog.classes

    @cache
    def read(row: int) -> np.ndarray:
        return _small_labels(samples[row], catalog)

    def upright_in(most: int) -> float | None:
        number = min(len(samples), most)
        return uprightness([read(index * len(samples) // number) for index in range(number)], len(classes))

    upright = upright_in(_IMAGES_READ_FOR_UP)
    if upright is None:
        upright = upright_in(_IMAGES_READ_IN_DOUBT)
    pairs = list(placed_pairs(classes, np.stack([sample.pixels for sample in samples]), read))
    names = {pair.side_by_side: (classes.names[pair.first], classes.names[pair.second]) for pair in reversed(pairs)}
    return replace(profile, upright=upright, side_by_side=names.get(True), stacked=names.get(False))


def _small_labels(sample: Sample, catalog: Catalog) -> np.ndarray:
    step = math.ceil(max(sample.height, sample.width) / _SMALL_SIDE)
    with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
        return assemble(((block, reader.labels(block)) for block in reader.blocks()), reader.image)[
            ::step, ::step
        ].copy()
