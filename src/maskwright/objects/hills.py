"""A streaming watershed, which cuts a mask into basins: the pixels of one class that climb to one peak of a distance map.

An image or a volume is taken in strips along its first axis. Each step looks only at a pixel's neighbours, corners
included, so the instances that come of the basins do not depend on the strips. Without a distance map all is level,
and the basins of a connected component are merged again.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from maskwright.objects.depths import LEVELS
from maskwright.schema.classes import IGNORE

_SAME_BASIN = LEVELS + 1
"""The height of a saddle between two parts of a basin that the strips have cut."""
_RANKS = 32
"""More than a voxel has neighbours."""

BASIN = np.dtype([("start", np.int64), ("area", np.int64), ("peak", np.uint8), ("index", np.int16)])
"""`start` orders basins by their first pixels, and `index` is their class."""
SADDLE = np.dtype([("first", np.int32), ("second", np.int32), ("height", np.int16), ("place", np.int64)])
"""The highest place where two basins of one class touch."""


class BasinGraph(NamedTuple):
    """The basins of a mask, and the saddles between those that touch."""

    basins: np.ndarray
    """Basin 0 stands for no basin."""
    saddles: np.ndarray


class Watershed:
    """`add` the strips of a mask in order, and then take the `graph`."""

    def __init__(self, plane_shape: tuple[int, ...]) -> None:
        """`plane_shape` is that of an image's row, or of a volume's slice."""
        padded = [side + 2 for side in plane_shape]
        strides = [math.prod(padded[axis:]) for axis in range(len(padded) + 1)]
        self._steps = np.array(list(product((-1, 0, 1), repeat=len(strides)))) @ strides
        """To each neighbour and to the pixel itself, in reading order."""
        self._plane = strides[0]
        self._passed = 0
        self._basins = [np.zeros(1, BASIN)]
        self._saddles = [np.zeros(0, SADDLE)]
        self._grown: list[tuple[np.ndarray, np.ndarray]] = []
        """Basins of earlier strips, and how many pixels of a later one climb back to each."""
        self._count = 1
        self._last_plane = np.zeros(self._plane, np.int32)
        self._climbing_on = np.zeros((2, 0), np.int64)
        """Basins of the last strip, and the places in this one's first plane that they climb to."""

    def add(self, indices: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The basin of each pixel of the next strip.

        Both arrays hold a further plane before and after it. `indices` is IGNORE wherever there is no instance.
        """
        rim = [(0, 0)] + [(1, 1)] * (indices.ndim - 1)
        padded = np.pad(indices, rim, constant_values=IGNORE)
        indices, distances = padded.ravel(), np.pad(distances, rim).ravel()
        start, stop = self._plane, len(indices) - self._plane
        pixels = start + np.flatnonzero(indices[start:stop] != IGNORE)

        uphill = self._uphill(pixels, indices, distances)
        goes_back, goes_on = uphill < start, uphill >= stop
        peaks = _peaks(pixels, np.where(goes_back | goes_on, pixels, uphill), len(indices))
        basins = np.zeros(len(indices), np.int32)
        basins[:start] = self._last_plane
        is_new = ~goes_back[peaks]
        basins[pixels[is_new]] = self._new_basins(pixels[is_new], pixels[peaks[is_new]], indices, distances)
        basins[pixels[~is_new]] = basins[uphill[peaks[~is_new]]]
        self._grown.append(np.unique(basins[pixels[~is_new]], return_counts=True))

        climbers, places = self._climbing_on
        self._merge_basins(climbers, basins[start + places])
        self._saddles.append(self._find_saddles(pixels, basins, indices, distances))

        self._climbing_on = np.stack([basins[pixels[goes_on]], uphill[goes_on] - stop])
        self._last_plane = basins[stop - self._plane : stop].copy()
        self._passed += stop - start
        return basins.reshape(padded.shape)[(slice(1, -1),) * padded.ndim]

    def graph(self) -> BasinGraph:
        basins = np.concatenate(self._basins)
        for grown, pixels in self._grown:
            basins["area"][grown] += pixels
        return BasinGraph(basins, np.concatenate(self._saddles))

    def _uphill(self, pixels: np.ndarray, indices: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The highest of each pixel and its neighbours of the same class. Of equals, the first in reading order."""
        own_class = indices[pixels]
        best = np.zeros(len(pixels), np.int16)
        for rank, step in enumerate(self._steps[::-1].tolist()):
            neighbours = pixels + step
            merit = distances[neighbours] * np.int16(_RANKS) + rank
            np.maximum(best, merit * (indices[neighbours] == own_class), out=best)
        return pixels + self._steps[::-1][best % _RANKS]

    def _new_basins(
        self, pixels: np.ndarray, peaks: np.ndarray, indices: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        peak_pixels = pixels[peaks == pixels]
        numbers = np.searchsorted(peak_pixels, peaks)
        basins = np.zeros(len(peak_pixels), BASIN)
        starts = peak_pixels.copy()
        np.minimum.at(starts, numbers, pixels)
        basins["start"] = self._passed + starts
        basins["area"] = np.bincount(numbers)
        basins["peak"], basins["index"] = distances[peak_pixels], indices[peak_pixels]
        self._basins.append(basins)
        first, self._count = self._count, self._count + len(basins)
        return first + numbers

    def _merge_basins(self, first: np.ndarray, second: np.ndarray) -> None:
        """Record that pairs of basins are one, split only by a strip's border."""
        self._saddles.append(_highest(_saddles(first, second, _SAME_BASIN, 0)))

    def _find_saddles(
        self, pixels: np.ndarray, basins: np.ndarray, indices: np.ndarray, distances: np.ndarray
    ) -> np.ndarray:
        found = []
        own_basin, own_class = basins[pixels], indices[pixels]
        for rank, step in enumerate(self._steps[self._steps < 0].tolist()):
            here = pixels[(basins[pixels + step] != own_basin) & (indices[pixels + step] == own_class)]
            heights = np.minimum(distances[here], distances[here + step])
            found.append(_saddles(basins[here], basins[here + step], heights, (self._passed + here) * _RANKS + rank))
        return _highest(np.concatenate(found))


def _peaks(pixels: np.ndarray, uphill: np.ndarray, size: int) -> np.ndarray:
    """Where each climb ends, as a position in `pixels`. Each round doubles how far it has got."""
    positions = np.zeros(size, np.int32)
    positions[pixels] = np.arange(len(pixels))
    reached = positions[uphill]
    while not np.array_equal(further := reached[reached], reached):
        reached = further
    return reached


def _saddles(first: np.ndarray, second: np.ndarray, height: np.ndarray | int, place: np.ndarray | int) -> np.ndarray:
    saddles = np.zeros(len(first), SADDLE)
    saddles["first"], saddles["second"] = np.minimum(first, second), np.maximum(first, second)
    saddles["height"], saddles["place"] = height, place
    return saddles


def highest_first(saddles: np.ndarray) -> np.ndarray:
    return saddles[np.lexsort((saddles["place"], -saddles["height"]))]


def _highest(saddles: np.ndarray) -> np.ndarray:
    """One for each pair of basins."""
    saddles = highest_first(saddles)
    pairs = saddles["first"].astype(np.int64) << 32 | saddles["second"]
    return saddles[np.unique(pairs, return_index=True)[1]]
