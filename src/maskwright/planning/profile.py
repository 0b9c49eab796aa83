"""Summing up a catalog for the planner."""

import math

import cv2
import numpy as np

from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.catalog import Catalog
from maskwright.schema.profile import Profile
from maskwright.schema.window import blocks

_MOST_IMAGES_READ = 24
_MOST_BLOCKS = 4
"""A larger image would take too long to read whole."""
_LEAST_IMAGES = 3
"""Fewer cannot tell a rule from chance."""
_THUMBNAIL = (64, 64)


def profile_of(catalog: Catalog) -> Profile:
    training = catalog.split("train")
    pixels = np.sum([sample.pixels for sample in training], axis=0)
    return Profile(
        sizes=tuple((sample.height, sample.width) for sample in training),
        validation_sizes=tuple((sample.height, sample.width) for sample in catalog.split("val")),
        may_refit=not catalog.own_validation,
        shares=tuple((pixels / max(pixels.sum(), 1)).tolist()),
        thickness=catalog.thickness,
        upright=_upright(catalog),
    )


def _upright(catalog: Catalog) -> float:
    """How much the labels depend on the height in the image. A map, seen from above, has no up."""
    training = catalog.split("train")
    uppers, lowers = [], []
    for sample in training[:: math.ceil(len(training) / _MOST_IMAGES_READ)]:
        if len(blocks(sample.height, sample.width)) > _MOST_BLOCKS:
            continue
        with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
            if reader.image.geo:
                return 0.0
            labels = reader.labels()
        upper, lower = np.split(cv2.resize(labels, _THUMBNAIL, interpolation=cv2.INTER_NEAREST_EXACT), 2)
        uppers.append(_class_shares(upper, len(catalog.classes)))
        lowers.append(_class_shares(lower, len(catalog.classes)))
    if len(uppers) < _LEAST_IMAGES:
        return 0.0
    return _explained_by_half(np.array(uppers), np.array(lowers))


def _class_shares(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels[labels >= 0], minlength=classes) / labels.size


def _explained_by_half(upper: np.ndarray, lower: np.ndarray) -> float:
    """The share of the labels' variance that the half explains, beyond what chance would. Both are [image, class]."""
    differences = (upper - lower) / 2
    by_chance = 2 * np.var(differences, 0, ddof=1) / len(differences)
    explained = np.mean(differences, 0) ** 2 - by_chance
    shares = np.mean((upper + lower) / 2, 0)
    variance = (shares * (1 - shares)).sum()
    return max(float(explained.sum() / max(variance, 1e-9)), 0.0)
