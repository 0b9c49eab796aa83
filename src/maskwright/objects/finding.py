"""The instances in a mask that comes in parts, in flat memory."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np

from maskwright.objects.hills import Watershed
from maskwright.objects.numbering import number_instances
from maskwright.objects.scratch import Scratch
from maskwright.rasters.base import Raster
from maskwright.rasters.volume_rasters import shape_of
from maskwright.schema.classes import IGNORE
from maskwright.schema.window import Window

_STRIP_PIXELS = 1 << 21
_STRIP_VALUES = 1 << 24
"""Pixels times bands, for those who read the image along."""
_PIXEL = np.dtype([("index", np.int16), ("distance", np.uint8)])


class ObjectFinder(ExitStack):
    """`add` each part of the mask, in any order. Then `find`, and read the `strips`."""

    def __init__(self, image: Raster, background: int) -> None:
        super().__init__()
        self._shape, self._background = shape_of(image), background
        self._rows_of_plane = image.height // self._shape[0]
        plane = math.prod(self._shape[1:])
        step = max(1, min(_STRIP_PIXELS, _STRIP_VALUES // image.bands) // plane)
        self._strips = [range(start, min(start + step, self._shape[0])) for start in range(0, self._shape[0], step)]
        self._pixels = self.enter_context(closing(Scratch(image.width, _PIXEL)))
        self._basins = self.enter_context(closing(Scratch(image.width, np.int32)))
        self._has_distances = False

    def add(self, window: Window, indices: np.ndarray, distances: np.ndarray | None = None) -> None:
        """With a distance map, instances that touch are told apart."""
        pixels = np.zeros(indices.shape, _PIXEL)
        pixels["index"] = indices
        if distances is not None:
            pixels["distance"], self._has_distances = distances, True
        self._pixels.write(window, pixels)

    def find(self, min_size: int = 0) -> int:
        """How many instances there are. Regions of fewer pixels than `min_size` become background."""
        watershed = Watershed(self._shape[1:])
        for planes in self._strips:
            self._basins.write(self._window(planes), watershed.add(*self._with_neighbours(planes)))
        self._numbering = number_instances(watershed.graph(), min_size, by_distance=self._has_distances)
        return self._numbering.instances

    def strips(self) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
        """Whole rows or slices from the top: their class indices, and the numbers of their instances."""
        for window in map(self._window, self._strips):
            indices, basins = self._pixels.read(window)["index"].copy(), self._basins.read(window)
            indices[self._numbering.is_too_small[basins]] = self._background
            yield window, indices, self._numbering.numbers[basins]

    def _window(self, planes: range) -> Window:
        return Window(planes.start * self._rows_of_plane, 0, len(planes) * self._rows_of_plane, self._shape[-1])

    def _with_neighbours(self, planes: range) -> tuple[np.ndarray, np.ndarray]:
        """Class indices and distances as Watershed takes them."""
        is_first, is_last = planes.start == 0, planes.stop == self._shape[0]
        held = range(planes.start - (not is_first), planes.stop + (not is_last))
        pixels = self._pixels.read(self._window(held)).reshape(-1, *self._shape[1:])
        indices = np.where(pixels["index"] == self._background, np.int16(IGNORE), pixels["index"])
        beyond = [(int(is_first), int(is_last))] + [(0, 0)] * (pixels.ndim - 1)
        return np.pad(indices, beyond, constant_values=IGNORE), np.pad(pixels["distance"], beyond)
