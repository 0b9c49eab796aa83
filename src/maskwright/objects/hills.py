"""Cutting a mask into hills: the pixels of one class that climb, by their depths, to the same top.

A picture or a volume is taken in strips along its first axis. Each step looks only at a pixel's neighbours, corners
included, so the objects that come of the hills do not depend on the strips. Without depths all is level, and the hills
of a region are joined again.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from maskwright.objects.depths import LEVELS
from maskwright.schema.classes import IGNORE

_ONE_HILL = LEVELS + 1
"""The height of a saddle between two parts of a hill that the strips have cut."""
_RANKS = 32
"""More than a voxel has neighbours."""

HILL = np.dtype([("start", np.int64), ("area", np.int64), ("top", np.uint8), ("index", np.int16)])
"""`start` orders hills by their first pixels, and `index` is their class."""
SADDLE = np.dtype([("first", np.int32), ("second", np.int32), ("height", np.int16), ("place", np.int64)])
"""The highest place where two hills of one class touch."""


class Landscape(NamedTuple):
    hills: np.ndarray
    """Hill 0 stands for no hill."""
    saddles: np.ndarray


class HillFinder:
    def __init__(self, plane_shape: tuple[int, ...]) -> None:
        """`plane_shape` is that of a picture's row, or of a volume's slice."""
        padded = [side + 2 for side in plane_shape]
        strides = [math.prod(padded[axis:]) for axis in range(len(padded) + 1)]
        self._steps = np.array(list(product((-1, 0, 1), repeat=len(strides)))) @ strides
        """To each neighbour and to the pixel itself, in reading order."""
        self._plane = strides[0]
        self._passed = 0
        self._hills = [np.zeros(1, HILL)]
        self._saddles = [np.zeros(0, SADDLE)]
        self._grown: list[tuple[np.ndarray, np.ndarray]] = []
        """Hills of earlier strips, and how many pixels of a later one climb back to each."""
        self._count = 1
        self._last_plane = np.zeros(self._plane, np.int32)
        self._climbing_on = np.zeros((2, 0), np.int64)
        """Hills of the last strip, and the places in this one's first plane that they climb to."""

    def add(self, indices: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """The hill of each pixel of the next strip.

        Both arrays hold a further plane before and after it. `indices` is IGNORE wherever there is no object.
        """
        rim = [(0, 0)] + [(1, 1)] * (indices.ndim - 1)
        padded = np.pad(indices, rim, constant_values=IGNORE)
        indices, depths = padded.ravel(), np.pad(depths, rim).ravel()
        start, stop = self._plane, len(indices) - self._plane
        pixels = start + np.flatnonzero(indices[start:stop] != IGNORE)

        uphill = self._uphill(pixels, indices, depths)
        goes_back, goes_on = uphill < start, uphill >= stop
        tops = _tops(pixels, np.where(goes_back | goes_on, pixels, uphill), len(indices))
        hills = np.zeros(len(indices), np.int32)
        hills[:start] = self._last_plane
        is_new = ~goes_back[tops]
        hills[pixels[is_new]] = self._new_hills(pixels[is_new], pixels[tops[is_new]], indices, depths)
        hills[pixels[~is_new]] = hills[uphill[tops[~is_new]]]
        self._grown.append(np.unique(hills[pixels[~is_new]], return_counts=True))

        climbers, places = self._climbing_on
        self._join(climbers, hills[start + places])
        self._saddles.append(self._find_saddles(pixels, hills, indices, depths))

        self._climbing_on = np.stack([hills[pixels[goes_on]], uphill[goes_on] - stop])
        self._last_plane = hills[stop - self._plane : stop].copy()
        self._passed += stop - start
        return hills.reshape(padded.shape)[(slice(1, -1),) * padded.ndim]

    def landscape(self) -> Landscape:
        hills = np.concatenate(self._hills)
        for grown, pixels in self._grown:
            hills["area"][grown] += pixels
        return Landscape(hills, np.concatenate(self._saddles))

    def _uphill(self, pixels: np.ndarray, indices: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """The deepest of each pixel and its neighbours of the same class. Of equals, the first in reading order."""
        own_class = indices[pixels]
        best = np.zeros(len(pixels), np.int16)
        for rank, step in enumerate(self._steps[::-1].tolist()):
            neighbours = pixels + step
            merit = depths[neighbours] * np.int16(_RANKS) + rank
            np.maximum(best, merit * (indices[neighbours] == own_class), out=best)
        return pixels + self._steps[::-1][best % _RANKS]

    def _new_hills(self, pixels: np.ndarray, tops: np.ndarray, indices: np.ndarray, depths: np.ndarray) -> np.ndarray:
        top_pixels = pixels[tops == pixels]
        numbers = np.searchsorted(top_pixels, tops)
        hills = np.zeros(len(top_pixels), HILL)
        starts = top_pixels.copy()
        np.minimum.at(starts, numbers, pixels)
        hills["start"] = self._passed + starts
        hills["area"] = np.bincount(numbers)
        hills["top"], hills["index"] = depths[top_pixels], indices[top_pixels]
        self._hills.append(hills)
        first, self._count = self._count, self._count + len(hills)
        return first + numbers

    def _join(self, first: np.ndarray, second: np.ndarray) -> None:
        self._saddles.append(_highest(_saddles(first, second, _ONE_HILL, 0)))

    def _find_saddles(
        self, pixels: np.ndarray, hills: np.ndarray, indices: np.ndarray, depths: np.ndarray
    ) -> np.ndarray:
        found = []
        own_hill, own_class = hills[pixels], indices[pixels]
        for rank, step in enumerate(self._steps[self._steps < 0].tolist()):
            here = pixels[(hills[pixels + step] != own_hill) & (indices[pixels + step] == own_class)]
            heights = np.minimum(depths[here], depths[here + step])
            found.append(_saddles(hills[here], hills[here + step], heights, (self._passed + here) * _RANKS + rank))
        return _highest(np.concatenate(found))


def _tops(pixels: np.ndarray, uphill: np.ndarray, size: int) -> np.ndarray:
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
    """One for each pair of hills."""
    saddles = highest_first(saddles)
    pairs = saddles["first"].astype(np.int64) << 32 | saddles["second"]
    return saddles[np.unique(pairs, return_index=True)[1]]
