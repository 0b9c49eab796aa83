"""The summary of its training images that a model stores, and that new images are compared with."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maskwright.errors import FileError
from maskwright.inference.adaptation import constant_corners, find_margin, metres_per_pixel
from maskwright.inference.familiarity import describe_image, describe_volume
from maskwright.io.images import open_image, read_pixels
from maskwright.io.volume import VolumeRaster
from maskwright.schema.model_config import ModelConfig, TrainingSummary
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window
from maskwright.support.threads import in_threads

_MAX_IMAGES = 200
_MIN_IMAGES = 12
_MAX_PIXELS = 100_000_000
"""Most files are decoded whole, so of large ones fewer are looked at."""
_MIN_FOR_A_SIZE = 10
_ENOUGH_GROUPS = 16
"""The images of fewer, such as a few long films, are dealt into so many runs of neighbours."""
_DIGITS = 3


class _Seen(NamedTuple):
    description: np.ndarray | None
    margins: set[float]
    metres: float | None


def _look_at(sample: Sample, config: ModelConfig) -> _Seen:
    sources = sample.sources
    with open_image(sources.images, sources.band_names, sources.spacing) as image:
        if isinstance(image, VolumeRaster):
            return _Seen(describe_volume(image, config), set(), None)

        def read(window: Window) -> np.ndarray:
            return read_pixels(image, config.bands, window)

        size = image.height, image.width
        margins = {value for value in constant_corners(read, *size) if find_margin(read, image, value)}
        return _Seen(describe_image(read, size, config), margins, metres_per_pixel(image))


def _spread_over(samples: Sequence[Sample]) -> list[Sample]:
    """Evenly by name, and the darkest and the brightest too, so that the ranges are whole."""
    mean_area = np.mean([sample.window.area for sample in samples])
    number = min(len(samples), _MAX_IMAGES, max(_MIN_IMAGES, math.ceil(_MAX_PIXELS / mean_area)))
    brightness = [sample.appearance.mean() for sample in samples]
    places = {
        *np.linspace(0, len(samples) - 1, number).round().astype(int),
        np.argmin(brightness),
        np.argmax(brightness),
    }
    return [samples[int(place)] for place in sorted(places)]


def summarise(samples: Sequence[Sample], config: ModelConfig) -> TrainingSummary | None:
    """`samples` are whole images or volumes. None if no image has enough data."""
    sizes, chosen, seen = {(one.height, one.width) for one in samples}, _spread_over(samples), []
    for found in in_threads("Summarising", lambda sample: _look_at(sample, config), chosen):
        if isinstance(found, FileError):
            raise found
        seen.append(found)
    described = [
        (sample, one.description) for sample, one in zip(chosen, seen, strict=True) if one.description is not None
    ]
    if not described:
        return None
    names, groups = np.unique([sample.group for sample, _ in described], return_inverse=True)
    if len(names) < _ENOUGH_GROUPS:
        groups = np.arange(len(described)) * _ENOUGH_GROUPS // len(described)
    metres = [one.metres for one in seen if one.metres]
    return TrainingSummary(
        descriptions=tuple(tuple(description.round(_DIGITS).tolist()) for _, description in described),
        groups=tuple(groups.tolist()),
        margins=tuple(sorted(set().union(*(one.margins for one in seen)))),
        pixel_sizes=(min(metres), max(metres)) if len(metres) == len(seen) else None,
        size=sizes.pop() if len(sizes) == 1 and len(samples) >= _MIN_FOR_A_SIZE and not config.model.volume else None,
    )
