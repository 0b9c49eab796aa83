"""The mean and std by which a model standardises its pixels."""

import numpy as np

from maskwright.schema.card import Card, channels_of
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import ModelSpec

Statistics = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the std of each band."""

IMAGENET_BY_BANDS: dict[int, Statistics] = {
    3: ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    1: ((114.495,), (57.63,)),
}
_CONSTANT = 1e-6
"""A band whose std is a smaller share of its mean is constant, and dividing by that would magnify rounding."""


def card_of(catalog: Catalog, spec: ModelSpec) -> Card:
    """Pretrained encoders get 8-bit pictures as they know them. All else is standardised by the training images."""
    if spec.volume:  # It is standardised as it is resampled.
        channels = channels_of(spec, catalog.bands)
        return Card(model=spec, classes=catalog.classes, bands=catalog.bands, mean=(0,) * channels, std=(1,) * channels)
    if spec.pretrained and catalog.bands.is_photo:
        mean, std = IMAGENET_BY_BANDS[len(catalog.bands.chosen)]
    else:
        mean, std = _pooled_statistics(catalog)
    value_range = _pooled_range(catalog)
    return Card(model=spec, classes=catalog.classes, bands=catalog.bands, mean=mean, std=std, value_range=value_range)


def _pooled_range(catalog: Catalog) -> tuple[float, float] | None:
    *_, lows, highs = np.stack([catalog.moments[sample.name] for sample in catalog.split("train")], 1)
    return None if np.isnan(lows).all() else (float(np.nanmin(lows)), float(np.nanmax(highs)))


def _pooled_statistics(catalog: Catalog) -> Statistics:
    """Over the pixels of all training images, from each image's own moments."""
    counts, means, variances, *_ = np.stack([catalog.moments[sample.name] for sample in catalog.split("train")], 1)
    weights = counts / counts.sum(0).clip(min=1)
    mean = (weights * means).sum(0)
    std = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(0))
    return usable_statistics(mean, std)


def usable_statistics(mean: np.ndarray, std: np.ndarray) -> Statistics:
    std = np.where(std > _CONSTANT * np.abs(mean), std, 1.0)
    return tuple(mean.tolist()), tuple(std.tolist())
