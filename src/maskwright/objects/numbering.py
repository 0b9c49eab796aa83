"""From hills to objects: which belong together, and which are too small."""

from typing import NamedTuple

import numpy as np

from maskwright.objects.depths import LEVELS
from maskwright.objects.hills import Landscape, highest_first

_SHALLOW = 0.88
"""A saddle at this share of the lower top, or above, is a dent in one object and no gap between two."""
_LEAST_TOP = 0.7 * LEVELS
"""A lower hill is no object's middle: it is the fringe of the one beside it, or a speck."""
_LARGEST_SPECK = 200
"""In pixels. A speck stays in the mask, and is not counted beside other objects."""


class Numbering(NamedTuple):
    numbers: np.ndarray
    """For each hill: its object, counted from 1 in reading order, or 0 if it is none."""
    is_too_small: np.ndarray
    """For each hill: whether its region is."""
    objects: int


def number_objects(landscape: Landscape, min_size: int, *, by_depth: bool) -> Numbering:
    """Without `by_depth`, each connected region is one object."""
    hills, saddles = landscape
    regions = _joined(len(hills), saddles)
    areas = np.bincount(regions, hills["area"])[regions]
    is_kept, objects = areas >= max(min_size, 1), regions
    if by_depth:
        objects = _parted_at_dips(landscape, min_size)
        has_middle = np.isin(regions, regions[hills["top"] >= _LEAST_TOP])
        is_clear = is_kept & (has_middle | (areas > _LARGEST_SPECK))
        if is_clear.any():  # Else the specks count, so that a flagged image never has a count of 0.
            is_kept = is_clear

    starts = np.full(len(hills), np.iinfo(np.int64).max)
    np.minimum.at(starts, objects, hills["start"])
    distinct, in_reading_order = np.unique(starts[objects[is_kept]], return_inverse=True)
    numbers = np.zeros(len(hills), np.int32)
    numbers[is_kept] = in_reading_order + 1
    return Numbering(numbers, (areas > 0) & (areas < min_size), len(distinct))


def _joined(hills: int, saddles: np.ndarray) -> np.ndarray:
    """For each hill, a number that it shares with all that these saddles lead to."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(saddles), bool), (saddles["first"], saddles["second"])), shape=(hills, hills))
    return csgraph.connected_components(graph, directed=False)[1]


def _parted_at_dips(landscape: Landscape, min_size: int) -> np.ndarray:
    """Hills are joined from the highest saddle down, unless both sides stand clear above it."""
    hills, saddles = landscape
    owners = list(range(len(hills)))
    tops, areas = hills["top"].tolist(), hills["area"].tolist()

    def owner_of(hill: int) -> int:
        while owners[hill] != hill:
            owners[hill] = owners[owners[hill]]
            hill = owners[hill]
        return hill

    for one, other, height, _ in map(np.void.item, highest_first(saddles)):
        one, other = owner_of(one), owner_of(other)
        lower_top = min(tops[one], tops[other])
        are_two = height < _SHALLOW * lower_top and lower_top >= _LEAST_TOP
        is_too_small = min(areas[one], areas[other]) < min_size
        if one != other and (is_too_small or not are_two):
            owners[other] = one
            tops[one] = max(tops[one], tops[other])
            areas[one] += areas[other]
    return np.array([owner_of(hill) for hill in range(len(hills))])
