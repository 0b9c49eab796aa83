"""Fitting the post-processing of a model of objects to its outputs on validation tiles."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maskwright.inference.postprocessing import Prediction
from maskwright.inference.watershed import BasinGraph, find_basins, number_instances
from maskwright.schema.classes import IGNORE
from maskwright.schema.counts import f1_score
from maskwright.schema.model_config import PostProcessingConfig
from maskwright.scoring.matching import InstanceMatcher, Numbers

THRESHOLDS = (None, 0.35, 0.65)
_MERGE_THRESHOLDS = (0.8,)
"""One above the default wins on a few crowded tiles, and then shatters the objects of other images."""
_MIN_CONFIDENCES = (0.6, 0.7, 0.75, 0.8, 0.85)
_SIZE_FRACTIONS = (0.5, 0.75)
"""Of the smallest object in training. A region below the first could match no such object."""
_MAX_UNFITTED_SIZE = 20
"""Beyond specks, validation must show that a least size pays. New objects may be smaller than all that training has."""
_MIN_OBJECTS = 30
"""Fewer in the validation tiles cannot choose between settings."""
_MIN_GAIN = 0.002
_MIN_GAINED_OBJECTS = 2
"""A smaller gain in F1, or one from fewer objects, is noise."""
_MIN_KEPT_MATCHES = 0.97
"""F1 may not be bought with more of the objects that were right."""
_MAX_SADDLES = 50_000
"""Each is a step in Python for each setting, and a weak model's outputs have very many."""


class _Basins(NamedTuple):
    graph: BasinGraph
    overlaps: InstanceMatcher
    """Of the basins with the true objects."""


TileBasins = dict[float | None, _Basins]
"""By threshold: all that is needed to score a tile under any other settings, without its pixels."""


class Tally(NamedTuple):
    true: int
    predicted: int
    matched: int

    @property
    def f1(self) -> float | None:
        return f1_score(*self)


def tile_basins(predictions: Iterable[Prediction], truth: Numbers, thresholds: Sequence[float | None]) -> TileBasins:
    masks = np.empty((len(thresholds), *truth.indices.shape), np.int16)
    distances, confidences = np.zeros((2, *truth.indices.shape), np.uint8)
    for prediction in predictions:
        for mask, threshold in zip(masks, thresholds, strict=True):
            indices = prediction.mask(threshold)
            mask[prediction.box] = np.where(indices == prediction.target.classes.background, IGNORE, indices)
        distances[prediction.box] = prediction.distances()
        if len(thresholds) > 1:
            confidences[prediction.box] = prediction.foreground_levels()

    found = {}
    for mask, threshold in zip(masks, thresholds, strict=True):
        basins, graph = find_basins(mask, distances, confidences)
        found[threshold] = _Basins(graph, InstanceMatcher())
        found[threshold].overlaps.add(truth, Numbers(basins, mask))
    return found


def tally(tiles: Sequence[TileBasins], settings: PostProcessingConfig) -> Tally:
    counts = [
        overlaps.match(number_instances(graph, settings, by_distance=True).numbers).counts()
        for graph, overlaps in (tile[settings.threshold] for tile in tiles)
    ]
    return Tally(*(sum(getattr(one, name) for one in counts) for name in Tally._fields))


def unfitted(smallest_object: int) -> PostProcessingConfig:
    """What the size of the smallest object in training tells alone."""
    return PostProcessingConfig(min_size=min(math.ceil(_SIZE_FRACTIONS[0] * smallest_object), _MAX_UNFITTED_SIZE))


def _affordable(tiles: Iterable[TileBasins]) -> Iterator[TileBasins]:
    left = _MAX_SADDLES
    for tile in tiles:
        if (saddles := len(tile[None].graph.saddles)) <= left:
            left -= saddles
            yield tile


def fit_postprocessing(tiles: Sequence[TileBasins], smallest_object: int) -> PostProcessingConfig:
    """One setting after the other, each from a few values. It moves only for a clear gain in F1."""
    tiles = list(_affordable(tiles))
    settings = unfitted(smallest_object)
    at_first = best = tally(tiles, settings)
    if at_first.true < _MIN_OBJECTS:
        return settings
    choices = {
        "threshold": THRESHOLDS[1:],
        "merge_threshold": _MERGE_THRESHOLDS,
        "min_confidence": _MIN_CONFIDENCES,
        "min_size": [math.ceil(fraction * smallest_object) for fraction in _SIZE_FRACTIONS],
    }
    for name, values in choices.items():
        to_beat = (best.f1 or 0) + max(_MIN_GAIN, _MIN_GAINED_OBJECTS / (best.true + best.predicted))
        for value in values:
            candidate = settings.replace(**{name: value})
            tried = tally(tiles, candidate)
            if (tried.f1 or 0) > to_beat and tried.matched >= max(
                _MIN_KEPT_MATCHES * at_first.matched, _MIN_OBJECTS / 2
            ):
                settings, best, to_beat = candidate, tried, tried.f1 or 0
    return settings.replace(validation_objects=at_first.true)
