"""Finding two classes that their places tell apart, where their names say nothing."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maskwright.schema.classes import Classes, is_placeholder

_MOST_CHANCE = 0.01
"""That any of the pairs keeps its order by luck."""
_LEAST_IMAGES = 8
"""With fewer, even one pair in perfect order is above that chance."""
_IMAGES_PER_PAIR = 24
_MOST_IMAGES_READ = 72
_MOST_PAIRS = 50
_MOST_SIZE_RATIO = 1.6
_NEARLY_EVERY = 0.85
"""People who are seen from behind have their sides the other way round."""
_DOWN, _ACROSS = 0, 1


class PlacedPair(NamedTuple):
    first: int
    second: int
    side_by_side: bool
    """Or else one above the other."""


class _Places(NamedTuple):
    """[class, axis], in one image. NaN for a class that it lacks."""

    centres: np.ndarray
    deviations: np.ndarray


def placed_pairs(classes: Classes, pixels: np.ndarray, read: Callable[[int], np.ndarray]) -> Iterator[PlacedPair]:
    """Each two classes of like size that lie apart, in the same order, in nearly every image that has both.

    `pixels` is [image, class], and `read` gives the labels of an image by its row there.
    """
    candidates = _candidates(classes, pixels)
    places = [_places(read(row), len(classes)) for row in _rows_to_read(candidates, pixels)]
    for first, second in candidates:
        offsets = np.array([place.centres[second] - place.centres[first] for place in places])
        reaches = np.array([place.deviations[second] + place.deviations[first] for place in places])
        has_both = ~np.isnan(offsets).any(1)
        offsets, reaches = offsets[has_both], reaches[has_both]
        if len(offsets) < _LEAST_IMAGES:
            continue
        axis = int(np.abs(np.median(offsets, 0)).argmax())
        offset, reach = offsets[:, axis], reaches[:, axis]
        in_order = int(max((offset > reach).sum(), (offset < -reach).sum()))
        is_beyond_chance = len(candidates) * _chance_of(in_order, len(offset)) <= _MOST_CHANCE
        if in_order >= _NEARLY_EVERY * len(offset) and is_beyond_chance:
            yield PlacedPair(first, second, side_by_side=axis == _ACROSS)


def _candidates(classes: Classes, pixels: np.ndarray) -> list[tuple[int, int]]:
    """Pairs that their names do not tell apart, and that share enough images. The closest in size come first."""
    present = (pixels > 0).astype(float)
    area_beside = (pixels.T @ present).clip(min=1)
    size_ratio = np.maximum(area_beside / area_beside.T, area_beside.T / area_beside)
    stems = np.array(_names_without_numbers(classes))
    possible = (stems[:, None] == stems) & (present.T @ present >= _LEAST_IMAGES) & (size_ratio <= _MOST_SIZE_RATIO)
    pairs = [(first, second) for first, second in np.argwhere(np.triu(possible, 1)).tolist()]
    pairs = [pair for pair in pairs if classes.background not in pair]
    return sorted(pairs, key=lambda pair: size_ratio[pair])[:_MOST_PAIRS]


def _names_without_numbers(classes: Classes) -> list[str]:
    """The same for `1` and `2`, for `tooth 11` and `tooth 21`, and for colours that have no name."""
    return ["" if is_placeholder(item, classes) else re.sub(r"\d+", "", item.name) for item in classes.items]


def _rows_to_read(pairs: Sequence[tuple[int, int]], pixels: np.ndarray) -> list[int]:
    """For each pair in turn, images that have both, from all over the data."""
    chosen = np.zeros(len(pixels), bool)
    for pair in pairs:
        has_both = pixels[:, pair].all(1)
        unread = np.flatnonzero(has_both & ~chosen)
        wanted = min(_IMAGES_PER_PAIR - (has_both & chosen).sum(), _MOST_IMAGES_READ - chosen.sum(), len(unread))
        if wanted > 0:
            chosen[unread[np.arange(wanted) * len(unread) // wanted]] = True
    return np.flatnonzero(chosen).tolist()


def _places(labels: np.ndarray, classes: int) -> _Places:
    positions = np.nonzero(labels >= 0)
    indices = labels[positions]
    areas = np.bincount(indices, minlength=classes)

    def mean_by_class(power: int) -> np.ndarray:
        sums = [np.bincount(indices, positions[axis] ** power, classes) for axis in (_DOWN, _ACROSS)]
        return (np.array(sums) / np.where(areas, areas, np.nan)).T

    centres = mean_by_class(1)
    return _Places(centres, np.sqrt((mean_by_class(2) - centres**2).clip(min=0)))


def _chance_of(in_order: int, images: int) -> float:
    """That at least so many tosses of a coin fall the same way: the two-sided sign test."""
    return 2 * sum(math.comb(images, number) for number in range(in_order, images + 1)) / (1 << images)
