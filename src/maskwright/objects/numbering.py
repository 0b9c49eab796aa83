"""From basins to instances: which belong together, and which are too small."""

from typing import NamedTuple

import numpy as np

from maskwright.objects.depths import LEVELS
from maskwright.objects.hills import BasinGraph, highest_first

_SHALLOW = 0.88
"""A saddle at this fraction of the lower peak, or above, is a dent in one instance and no gap between two."""
_MIN_PEAK = 0.7 * LEVELS
"""A lower basin is no instance's middle: it is the fringe of the one beside it, or a speck."""
_LARGEST_SPECK = 200
"""In pixels. A speck stays in the mask, and is not counted beside other instances."""


class Numbering(NamedTuple):
    numbers: np.ndarray
    """For each basin: its instance, counted from 1 in reading order, or 0 if it is none."""
    is_too_small: np.ndarray
    """For each basin: whether its region is."""
    instances: int


def number_instances(graph: BasinGraph, min_size: int, *, by_distance: bool) -> Numbering:
    """Without `by_distance`, each connected region is one instance."""
    basins, saddles = graph
    regions = _connected_components(len(basins), saddles)
    areas = np.bincount(regions, basins["area"])[regions]
    is_kept, instances = areas >= max(min_size, 1), regions
    if by_distance:
        instances = _split_at_saddles(graph, min_size)
        has_middle = np.isin(regions, regions[basins["peak"] >= _MIN_PEAK])
        is_clear = is_kept & (has_middle | (areas > _LARGEST_SPECK))
        if is_clear.any():  # Else the specks count, so that a flagged image never has a count of 0.
            is_kept = is_clear

    starts = np.full(len(basins), np.iinfo(np.int64).max)
    np.minimum.at(starts, instances, basins["start"])
    distinct, in_reading_order = np.unique(starts[instances[is_kept]], return_inverse=True)
    numbers = np.zeros(len(basins), np.int32)
    numbers[is_kept] = in_reading_order + 1
    return Numbering(numbers, (areas > 0) & (areas < min_size), len(distinct))


def _connected_components(basins: int, saddles: np.ndarray) -> np.ndarray:
    """For each basin, a number that it shares with all that these saddles lead to."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(saddles), bool), (saddles["first"], saddles["second"])), shape=(basins, basins))
    return csgraph.connected_components(graph, directed=False)[1]


def _split_at_saddles(graph: BasinGraph, min_size: int) -> np.ndarray:
    """Basins are merged from the highest saddle down, unless both sides stand clear above it."""
    from scipy.cluster.hierarchy import DisjointSet

    basins, saddles = graph
    merged = DisjointSet(range(len(basins)))
    peaks, areas = basins["peak"].tolist(), basins["area"].tolist()
    for first, second, height, _ in map(np.void.item, highest_first(saddles)):
        one, other = merged[first], merged[second]
        lower_peak = min(peaks[one], peaks[other])
        are_two = height < _SHALLOW * lower_peak and lower_peak >= _MIN_PEAK
        is_too_small = min(areas[one], areas[other]) < min_size
        if (is_too_small or not are_two) and merged.merge(one, other):
            root = merged[one]
            peaks[root], areas[root] = max(peaks[one], peaks[other]), areas[one] + areas[other]
    return np.array([merged[basin] for basin in range(len(basins))])
