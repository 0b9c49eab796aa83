"""Each object's size, place, shape and values, in pixels, from the strips of a numbered mask."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from maskwright.objects.perimeters import PerimeterMeter
from maskwright.schema.window import Window


class Measures(NamedTuple):
    """Each has a row for each object. Places are rows and columns, after the slices of a volume."""

    indices: np.ndarray
    """Of their classes."""
    pixels: np.ndarray
    centres: np.ndarray
    spreads: np.ndarray
    """The covariance of each one's places."""
    first: np.ndarray
    last: np.ndarray
    """The corners of a box around it."""
    means: np.ndarray
    """Of each layer of values."""
    edge_steps: np.ndarray | None
    """As PerimeterMeter gives them. A volume has none."""


class ObjectMeter:
    """Takes strips as ObjectFinder gives them."""

    def __init__(self, shape: tuple[int, ...], count: int, layers: int) -> None:
        self._shape, axes = shape, len(shape)
        self._indices = np.zeros(count, np.int16)
        self._pixels = np.zeros(count, np.int64)
        self._origins = np.zeros((axes, count), np.int64)
        """Sums count from each one's first pixel, so that squares stay small in a large scene."""
        self._sums, self._products = np.zeros((axes, count)), np.zeros((axes, axes, count))
        self._first, self._last = np.full((axes, count), max(shape)), np.zeros((axes, count), np.int64)
        self._values = np.zeros((layers, count))
        self._met = 0
        self._perimeters = PerimeterMeter(shape[1], count) if axes == 2 else None

    def add(self, window: Window, numbers: np.ndarray, indices: np.ndarray, layers: Sequence[np.ndarray]) -> None:
        if self._perimeters:
            self._perimeters.add(numbers)
        inside = numbers > 0
        if not inside.any():
            return
        owners = numbers[inside] - 1
        places = np.array(np.unravel_index(np.flatnonzero(inside) + window.top * window.width, self._shape))
        self._note_new_objects(owners, places, indices[inside])

        offsets = (places - self._origins[:, owners]).astype(np.float64)
        np.add.at(self._pixels, owners, 1)
        for axis, along in enumerate(places):
            np.add.at(self._sums[axis], owners, offsets[axis])
            np.minimum.at(self._first[axis], owners, along)
            np.maximum.at(self._last[axis], owners, along)
        for one, other in product(range(len(places)), repeat=2):
            np.add.at(self._products[one, other], owners, offsets[one] * offsets[other])
        for sums, layer in zip(self._values, layers, strict=True):
            np.add.at(sums, owners, layer[inside].astype(np.float64))

    def _note_new_objects(self, owners: np.ndarray, places: np.ndarray, indices: np.ndarray) -> None:
        met = np.maximum.accumulate(np.append(self._met, owners + 1))
        is_new = np.diff(met) > 0
        self._origins[:, owners[is_new]] = places[:, is_new]
        self._indices[owners[is_new]] = indices[is_new]
        self._met = met[-1]

    def finish(self) -> Measures:
        means = self._sums / self._pixels
        spreads = self._products / self._pixels - means[:, None] * means
        return Measures(
            indices=self._indices,
            pixels=self._pixels,
            centres=(self._origins + means).T,
            spreads=np.moveaxis(spreads, 2, 0),
            first=self._first.T,
            last=self._last.T,
            means=(self._values / self._pixels).T,
            edge_steps=self._perimeters.finish() if self._perimeters else None,
        )
