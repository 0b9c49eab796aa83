"""Summing up a catalog for the planner and for the model."""

import cv2
import numpy as np

from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import ModelSpec
from maskwright.schema.profile import Profile
from maskwright.schema.window import blocks

_LOOKED_AT = 24
_IMAGENET = {3: ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)), 1: ((114.495,), (57.63,))}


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
    """The share of the labels' variance that the upper or lower half explains, beyond what chance would."""
    training = catalog.split("train")
    differences, shares = [], []
    for sample in training[:: -(-len(training) // _LOOKED_AT)]:
        if len(blocks(sample.height, sample.width)) > 4:
            continue
        with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
            if reader.image.geo:
                return 0.0
            labels = reader.labels()
        small = cv2.resize(labels, (64, 64), interpolation=cv2.INTER_NEAREST_EXACT) + 1
        upper, lower = (
            np.bincount(half.ravel(), minlength=len(catalog.classes) + 1)[1:] / half.size for half in np.split(small, 2)
        )
        differences.append((upper - lower) / 2)
        shares.append((upper + lower) / 2)
    if len(differences) < 3:
        return 0.0
    mean = np.mean(shares, 0)
    steady = np.mean(differences, 0) ** 2 - 2 * np.var(differences, 0, ddof=1) / len(differences)
    return max(float(steady.sum() / max((mean * (1 - mean)).sum(), 1e-9)), 0.0)


def card_of(catalog: Catalog, spec: ModelSpec) -> Card:
    """Pretrained encoders get 8-bit pictures as they know them. All else is standardised by the training images."""
    if spec.pretrained and catalog.bands.is_photo:
        mean, std = _IMAGENET[len(catalog.bands.chosen)]
    else:
        counts, means, variances = np.stack([catalog.moments[sample.name] for sample in catalog.split("train")], 1)
        weights = counts / counts.sum(0).clip(min=1)
        centre = (weights * means).sum(0)
        spread = np.sqrt((weights * (variances + (means - centre) ** 2)).sum(0))
        mean, std = centre.tolist(), np.where(spread > 1e-6 * np.abs(centre), spread, 1.0).tolist()
    return Card(model=spec, classes=catalog.classes, bands=catalog.bands, mean=mean, std=std)
