"""The profile of a data set, the figures that the planner reads from it, and a model's normalisation. Nothing here may come from the test split."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from maskwright.io.sample_reader import SampleReader
from maskwright.planning.augmentation import MIN_IMAGES, named_pairs, placed_pairs, uprightness
from maskwright.schema.catalog import Catalog
from maskwright.schema.model_config import ModelConfig, channels_of
from maskwright.schema.plan import ModelSpec
from maskwright.schema.profile import Imagery, Profile, Size
from maskwright.schema.sample import SPARSE_FRACTION, UNLABELLED, Sample, class_pixels
from maskwright.schema.window import block_side, blocks, tiles

_IMAGES_READ_FOR_UP = 24
_IMAGES_READ_IF_UNCLEAR = 96
_MAX_PIXELS = 5120**2
"""A larger image would take too long to read whole."""
_SMALL_SIDE = 256
"""Labels are thinned out to this, at which an eye in a portrait still shows."""
_FEW_GROUPS = 200
_COLOR_BANDS = 3
_GREY_LEVELS = 0.5
"""Bands whose means and deviations are this close hold one grey image."""
_UNKNOWN_THICKNESS = 32.0
_IMAGES_FOR_A_MEAN = 200
Statistics = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the std of each band."""
IMAGENET_BY_BANDS: dict[int, Statistics] = {
    3: ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    1: ((114.495,), (57.63,)),
}
_CONSTANT = 1e-6
"""A band whose std is a smaller fraction of its mean is constant, and dividing by that would magnify rounding."""


def profile_of(catalog: Catalog) -> Profile:
    training = catalog.split("train")
    profile = Profile(
        sizes=tuple((sample.height, sample.width) for sample in training),
        validation_sizes=tuple((sample.height, sample.width) for sample in catalog.split("val")),
        may_refit=not catalog.own_validation,
        fractions=class_fractions(catalog),
        thickness=catalog.thickness,
        upright=None,
        imagery=_imagery(catalog, training),
        bands=catalog.bands.count,
        named_sides=named_sides(catalog),
        is_cut=bool(catalog.cuts),
        needs_refit=bool(catalog.cuts) or _lacks_much(catalog),
        is_sparse=_is_sparse(catalog),
        has_objects=catalog.objects is not None,
        is_for_anomalies=catalog.options.anomaly,
        unlabelled_pixels=sum(sample.window.area for sample in catalog.split(UNLABELLED)),
    )
    if profile.is_for_anomalies:
        return profile
    if profile.imagery == "slide":
        return replace(profile, upright=0.0)
    distinct = _distinct_and_labelled(training)
    if profile.imagery == "map":  # What lies north or west in these maps can lie anywhere in the next.
        return replace(profile, upright=0.0) if len(distinct) >= MIN_IMAGES else profile
    readable = [sample for sample in distinct if sample.window.area <= _MAX_PIXELS]
    return _with_places_of_classes(profile, catalog, readable) if readable else profile


def class_fractions(catalog: Catalog) -> tuple[float, ...]:
    pixels = class_pixels(catalog.split("train"))
    return tuple((pixels / max(pixels.sum(), 1)).tolist())


def named_sides(catalog: Catalog) -> tuple[str, str] | None:
    """The first left and right of which training has any."""
    names, fractions = catalog.classes.names, class_fractions(catalog)
    pairs = (
        (names[first], names[second]) for first, second in named_pairs(names) if fractions[first] or fractions[second]
    )
    return next(pairs, None)


def _is_sparse(catalog: Catalog) -> bool:
    """Most images are mostly without a label, and the recipe for strokes can take them."""
    if catalog.has_volumes or catalog.classes.overlap:
        return False
    whole = catalog.split(*Catalog.REFITTED) if catalog.cuts else catalog.split("train")
    fractions = [one.pixels.sum() / one.window.area for one in whole if one.pixels.any()]
    return bool(fractions) and float(np.median(fractions)) < SPARSE_FRACTION


def _lacks_much(catalog: Catalog) -> bool:
    """Whether one of only a few groups is held out."""
    groups = {sample.group for sample in catalog.split("train", "val")}
    originals = {sample.membership.original for sample in catalog.split("train", "val")}
    return len(groups) < min(len(originals), _FEW_GROUPS)


def _imagery(catalog: Catalog, training: Sequence[Sample]) -> Imagery:
    bands = catalog.bands
    if training[0].slide:
        return "slide"
    with SampleReader.of(training[0], catalog.classes, bands) as reader:
        if reader.image.geo:
            return "map"
    if len(bands.chosen) == 1:
        return "grey"
    if not bands.is_photo or bands.count != _COLOR_BANDS:
        return "multi-band"
    _, means, variances, *_ = _training_moments(catalog)
    between_bands = np.maximum(np.ptp(means, axis=1), np.ptp(np.sqrt(variances), axis=1))
    return "grey" if np.median(between_bands) <= _GREY_LEVELS else "photo"


def _distinct_and_labelled(samples: Sequence[Sample]) -> list[Sample]:
    """A copy of an image is no further evidence."""
    by_original: dict[str, Sample] = {}
    for sample in samples:
        if sample.pixels.any():
            by_original.setdefault(sample.membership.original, sample)
    return list(by_original.values())


def _with_places_of_classes(profile: Profile, catalog: Catalog, samples: Sequence[Sample]) -> Profile:
    classes = catalog.classes

    @cache
    def read(row: int) -> np.ndarray:
        return _small_labels(samples[row], catalog)

    def upright_in(most: int) -> float | None:
        number = min(len(samples), most)
        return uprightness([read(index * len(samples) // number) for index in range(number)], classes.label_count)

    upright = upright_in(_IMAGES_READ_FOR_UP)
    if upright is None:
        upright = upright_in(_IMAGES_READ_IF_UNCLEAR)
    pairs = list(placed_pairs(classes, np.stack([sample.pixels[: len(classes)] for sample in samples]), read))
    names = {pair.side_by_side: (classes.names[pair.first], classes.names[pair.second]) for pair in reversed(pairs)}
    return replace(profile, upright=upright, side_by_side=names.get(True), stacked=names.get(False))


def _small_labels(sample: Sample, catalog: Catalog) -> np.ndarray:
    step = math.ceil(max(sample.height, sample.width) / _SMALL_SIDE)
    with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
        return reader.all_labels().reshape(-1, sample.width)[::step, ::step].copy()


def total_pixels(sizes: Iterable[Size]) -> int:
    return sum(height * width for height, width in sizes)


def typical_side(profile: Profile) -> float:
    """The side of a square as large as the median training image."""
    return float(np.median([math.sqrt(height * width) for height, width in profile.sizes]))


def typical_size(sizes: Iterable[Size]) -> Size:
    """That of the median image."""
    by_area = sorted(sizes, key=math.prod)
    return by_area[len(by_area) // 2]


def foreground_widths(profile: Profile) -> list[float]:
    """How wide the regions of each class are, leaving out the largest class and those that never occur."""
    return _widths(profile.thickness, profile.fractions)


def _widths(thickness: Sequence[float | None], fractions: Sequence[float]) -> list[float]:
    largest = int(np.argmax(fractions))
    return [width for index, width in enumerate(thickness) if width and fractions[index] and index != largest]


def typical_thickness(profile: Profile) -> float:
    return thin_width(profile.thickness, profile.fractions)


def thin_width(thickness: Sequence[float | None], fractions: Sequence[float]) -> float:
    """How wide the thinner classes are: the lower quartile."""
    return float(np.percentile(_widths(thickness, fractions) or [_UNKNOWN_THICKNESS], 25))


def tile_sizes(sizes: Iterable[Size], tile: int, bands: int) -> list[Size]:
    """The size of each tile that images of these sizes are cut into."""
    found = []
    for height, width in sizes:
        for block in blocks(height, width, block_side(bands)):
            found += [(window.height, window.width) for window in tiles(block.height, block.width, tile)]
    return found


def mean_tile_area(profile: Profile, tile: int) -> float:
    sizes = tile_sizes(profile.sizes[:_IMAGES_FOR_A_MEAN], tile, profile.bands)
    return float(np.mean([height * width for height, width in sizes]))


def model_config_of(catalog: Catalog, spec: ModelSpec) -> ModelConfig:
    """Pretrained encoders get 8-bit images as they know them. All else is standardised by the training images."""
    if spec.volume:  # It is standardised as it is resampled.
        channels = channels_of(spec, catalog.bands)
        return ModelConfig(
            model=spec, classes=catalog.classes, bands=catalog.bands, mean=(0,) * channels, std=(1,) * channels
        )
    if spec.pretrained and catalog.bands.is_photo:
        mean, std = IMAGENET_BY_BANDS[len(catalog.bands.chosen)]
    else:
        mean, std = _pooled_statistics(catalog)
    value_range = _pooled_range(catalog)
    return ModelConfig(
        model=spec, classes=catalog.classes, bands=catalog.bands, mean=mean, std=std, value_range=value_range
    )


def _training_moments(catalog: Catalog) -> np.ndarray:
    return np.stack([catalog.moments[sample.name] for sample in catalog.split("train")], 1)


def _pooled_range(catalog: Catalog) -> tuple[float, float] | None:
    *_, lows, highs = _training_moments(catalog)
    return None if np.isnan(lows).all() else (float(np.nanmin(lows)), float(np.nanmax(highs)))


def _pooled_statistics(catalog: Catalog) -> Statistics:
    """Over the pixels of all training images, from each image's own moments."""
    counts, means, variances, *_ = _training_moments(catalog)
    weights = counts / counts.sum(0).clip(min=1)
    mean = (weights * means).sum(0)
    std = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(0))
    return usable_statistics(mean, std)


def usable_statistics(mean: np.ndarray, std: np.ndarray) -> Statistics:
    std = np.where(std > _CONSTANT * np.abs(mean), std, 1.0)
    return tuple(mean.tolist()), tuple(std.tolist())
