"""A whole mask as the separate regions that a labelling tool shows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from maskwright.errors import FileError
from maskwright.models.targets import target_of
from maskwright.prediction.masks import Part
from maskwright.rasters.base import Raster
from maskwright.rasters.regions import number_regions
from maskwright.schema.card import Card
from maskwright.schema.classes import Classes, has_sure_background
from maskwright.schema.window import Window

_MOST_PIXELS = 100_000_000


class Region(NamedTuple):
    class_index: int
    box: Window
    inside: np.ndarray

    def runs(self, size: tuple[int, int], *, down_columns: bool = False) -> list[int]:
        """Over an image of this size, by turns outside and inside."""
        (top, left, _, _), (height, width), inside = self.box, size, self.inside
        if down_columns:
            top, left, width, inside = left, top, height, inside.T
        rows, columns = np.nonzero(np.diff(inside, axis=1, prepend=False, append=False))
        places, times = np.unique((top + rows) * width + left + columns, return_counts=True)
        changes = places[times == 1]  # A run that ends where the next starts goes on.
        return np.trim_zeros(np.diff(changes, prepend=0, append=size[0] * size[1]), "b").tolist()


def written_classes(classes: Classes) -> list[int]:
    """All indices but a background's. The value 0 is none if it has a name such as `sky`."""
    left_out = classes.background if has_sure_background(classes) else None
    return [index for index in range(len(classes)) if index != left_out]


class RegionFinder:
    """Each object, if the model has learned objects, and otherwise each class. A background is left out."""

    def __init__(self, raster: Raster, card: Card) -> None:
        if raster.whole.area > _MOST_PIXELS:
            raise FileError(raster.path, f"has over {_MOST_PIXELS:,} pixels, the limit for --format. Use --polygons.")
        self._target = target_of(card)
        self._indices = np.zeros((raster.height, raster.width), np.int16)
        self._objects = np.zeros((raster.height, raster.width), np.int32)

    def add(self, part: Part) -> None:
        self._indices[part.window.slices] = part.indices
        if self._target.has_instances:
            self._objects[part.window.slices] = part.objects

    def regions(self, *, connected: bool = False) -> Iterator[Region]:
        """With `connected`, a class comes in pieces."""
        is_shown = np.isin(self._indices, written_classes(self._target.classes))
        classes = (self._indices + 1) * (is_shown & (self._objects == 0))
        for numbers in (number_regions(classes) if connected else classes, self._objects):
            for number, found in enumerate(ndimage.find_objects(numbers), 1):
                if found:
                    rows, columns = found
                    inside = numbers[found] == number
                    yield Region(
                        int(self._indices[found][inside][0]), Window(rows.start, columns.start, *inside.shape), inside
                    )
