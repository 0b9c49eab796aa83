"""Masks in which many objects share a value, and another value is only taken where two of them touch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

MOST_REUSED_VALUES = 8
"""Four values keep any regions apart, and a program that takes the first free one needs a few more."""
_SHARE_OF_ONE_OBJECT = 0.5
"""A value stands for several objects if its largest region has less of its pixels than this."""
_NEARLY_ALL = 0.9
_LEAST_LATER_REGIONS = 3
_LEAST_SHARE_ALONE = 0.2
_SIMILAR_AREAS = 3
_LEAST_FREE_RIM = 0.3
_WITHIN_TWO_PIXELS = np.ones((5, 5), np.uint8)
_MARGIN = 2
_REGIONS_LOOKED_AT = 200
"""Of one value in one mask."""


class Reuse(NamedTuple):
    is_reused: bool
    """Whether the commonest value stands for several regions in most masks."""
    only_where_touching: bool
    """Whether the other values also look as if they only told such regions apart."""


class _Region(NamedTuple):
    area: int
    neighbours: frozenset[int]
    free_rim: float
    """The share of the pixels around it that are background."""


def survey_reuse(masks: Sequence[np.ndarray], values: frozenset[int]) -> Reuse:
    """`masks` hold codes, and `values` are those that are neither background nor void."""
    pixels = Counter({value: sum(np.count_nonzero(mask == value) for mask in masks) for value in sorted(values)})
    order = [value for value, _ in pixels.most_common()]
    by_mask = [found for mask in masks if (found := _regions(mask, order[0], values))]
    areas = [[region.area for region in found] for found in by_mask]
    if not areas or np.median([max(of_one) / sum(of_one) for of_one in areas]) >= _SHARE_OF_ONE_OBJECT:
        return Reuse(is_reused=False, only_where_touching=False)

    first = [region for found in by_mask for region in found]
    later, touch_earlier = [], []
    for place, value in enumerate(order[1:], 1):
        for mask in masks:
            found = _regions(mask, value, values)
            later += found
            touch_earlier += [not region.neighbours.isdisjoint(order[:place]) for region in found]
    always_touch = len(later) >= _LEAST_LATER_REGIONS and np.mean(touch_earlier) >= _NEARLY_ALL
    return Reuse(is_reused=True, only_where_touching=bool(always_touch) and _are_of_one_kind(first, later))


def _are_of_one_kind(first: Sequence[_Region], later: Sequence[_Region]) -> bool:
    """A rim, a core or a part always touches another class too. But it is of another size, is enclosed, or is on all."""
    some_stand_alone = np.mean([not region.neighbours for region in first]) >= _LEAST_SHARE_ALONE
    ratio = _median(region.area for region in first) / _median(region.area for region in later)
    lie_beside = _median(region.free_rim for region in later) >= _LEAST_FREE_RIM
    return bool(some_stand_alone) and 1 / _SIMILAR_AREAS <= ratio <= _SIMILAR_AREAS and lie_beside


def _median(numbers: Iterable[float]) -> float:
    return float(np.median(list(numbers)))


def _regions(mask: np.ndarray, value: int, values: frozenset[int]) -> list[_Region]:
    _, numbers, boxes, _ = cv2.connectedComponentsWithStats((mask == value).view(np.uint8))
    regions = []
    for number, (left, top, width, height, area) in enumerate(boxes[1:][:_REGIONS_LOOKED_AT].tolist(), 1):
        rows = slice(max(top - _MARGIN, 0), top + height + _MARGIN)
        columns = slice(max(left - _MARGIN, 0), left + width + _MARGIN)
        inside = numbers[rows, columns] == number
        near = cv2.dilate(inside.view(np.uint8), _WITHIN_TWO_PIXELS) > 0
        rim = mask[rows, columns][near & ~inside]
        neighbours = values.intersection(np.unique(rim).tolist()) - {value}
        free = np.count_nonzero(~np.isin(rim, list(values)))
        regions.append(_Region(area, neighbours, free / max(len(rim), 1)))
    return regions
