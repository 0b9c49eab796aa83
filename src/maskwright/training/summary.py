"""The summary of its training images that a model stores, and that new images are compared with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from maskwright.data.splits.groups import group_numbers
from maskwright.inference.adaptation import constant_corners, find_margin, metres_per_pixel
from maskwright.inference.familiarity import Plane, describe, slices_of, tissue_squares
from maskwright.inference.slides import Glass
from maskwright.io.images import read_pixels
from maskwright.io.pyramid import Pyramid
from maskwright.io.sample_reader import SampleReader
from maskwright.io.volume import VolumeRaster
from maskwright.schema.counts import is_flagged
from maskwright.schema.model_config import ModelConfig, TrainingSummary
from maskwright.schema.sample import SPARSE_FRACTION, Sample
from maskwright.support.threads import in_threads, raising
from maskwright.training.outlier_exposure import CORRUPTIONS, fit_detector

_MAX_IMAGES = 200
_MIN_IMAGES = 12
_SQUARES_OF_SLIDES = 64
_MAX_PIXELS = 100_000_000
"""Most files are decoded whole, so of large ones fewer are looked at."""
_MIN_FOR_A_SIZE = 10
_ENOUGH_GROUPS = 16
_DIGITS = 3
_MAX_CORRUPTED = 48
"""Images for each corruption."""


class _Seen(NamedTuple):
    description: np.ndarray | None
    corrupted: dict[int, np.ndarray]
    """Descriptions, by the index of the corruption."""
    margins: set[float]
    metres: float | None


def _look_at(sample: Sample, severities: dict[int, float], config: ModelConfig) -> _Seen:
    margins, metres = set(), None
    with SampleReader.of(sample, config.classes, config.bands) as reader:
        image = reader.image
        if isinstance(image, VolumeRaster):
            planes = slices_of(image, config)
            std = np.array([ct.std if ct else 0 for ct in config.model.volume.ct] if config.model.volume else [])
        else:
            read, size = partial(read_pixels, image, config.bands), (image.height, image.width)
            planes, std, metres = [Plane(read, size)], np.array(config.std), metres_per_pixel(image)
            # A few polygons on a scene teach nothing about its margin.
            if not image.geo or sample.pixels.sum() >= SPARSE_FRACTION * sample.window.area:
                margins = {value for value in constant_corners(read, image) if find_margin(read, image, value).is_large}
        corrupted = {
            index: describe([CORRUPTIONS[index].apply(plane, severity, std) for plane in planes], config)
            for index, severity in severities.items()
        }
        corrupted_with_data = {index: one for index, one in corrupted.items() if one is not None}
        return _Seen(describe(planes, config), corrupted_with_data, margins, metres)


def _deal_corruptions(images: int) -> list[dict[int, float]]:
    """For each image, the severity of each corruption that it gets."""
    generator = np.random.default_rng(0)
    severities: list[dict[int, float]] = [{} for _ in range(images)]
    for index in range(len(CORRUPTIONS)):
        places = generator.permutation(images)[:_MAX_CORRUPTED]
        for rank, place in enumerate(places):
            severities[place][index] = (rank + 0.5) / len(places)
    return severities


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


def _squares_of(piece: Sample, number: int, config: ModelConfig) -> list[Sample]:
    """Of its tissue, as a new slide is judged by such squares. What is no piece of a slide stays whole."""
    if not piece.sources.downsample:
        return [piece]
    with SampleReader.of(piece, config.classes, config.bands) as reader:
        squares = tissue_squares(Glass(Pyramid([reader.image]).at(1)), number)
    return [replace(piece, window=square.inside(piece.window)) for square in squares]


def summarise(samples: Sequence[Sample], config: ModelConfig) -> TrainingSummary | None:
    """`samples` are whole images or volumes. None if no image has enough data."""
    sizes, chosen = {(one.height, one.width) for one in samples}, _spread_over(samples)
    if any(one.sources.downsample for one in chosen):
        number = max(1, _SQUARES_OF_SLIDES // len(chosen))
        chosen = [square for piece in chosen for square in _squares_of(piece, number, config)]
    work = list(zip(chosen, _deal_corruptions(len(chosen)), strict=True))
    seen = list(raising(in_threads("Summarising", lambda pair: _look_at(*pair, config), work)))
    described = [
        (sample, one.description) for sample, one in zip(chosen, seen, strict=True) if one.description is not None
    ]
    if not described:
        return None
    groups = group_numbers([sample for sample, _ in described], _ENOUGH_GROUPS)
    metres = [one.metres for one in seen if one.metres]
    clean = np.array([description for _, description in described]).round(_DIGITS)
    corrupted = [[one.corrupted[index] for one in seen if index in one.corrupted] for index in range(len(CORRUPTIONS))]
    has_own_size = not config.model.volume and not samples[0].slide
    return TrainingSummary(
        descriptions=tuple(map(tuple, clean.tolist())),
        detectors=tuple(
            fit_detector(corruption.reason, clean, np.array(own))
            for corruption, own in zip(CORRUPTIONS, corrupted, strict=True)
            if own
        ),
        groups=tuple(groups.tolist()),
        margins=tuple(sorted(set().union(*(one.margins for one in seen)))),
        pixel_sizes=(min(metres), max(metres)) if len(metres) == len(seen) else None,
        size=sizes.pop() if len(sizes) == 1 and len(samples) >= _MIN_FOR_A_SIZE and has_own_size else None,
        has_empty_images=any(is_flagged(one.pixels, config.classes.empty_entry) is False for one in samples),
    )
