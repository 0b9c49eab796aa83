"""Masks that only say where one class or object is, and several of them as one label."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import cv2
import numpy as np

from maskwright.errors import FileError
from maskwright.rasters.base import Raster
from maskwright.rasters.labels import green_levels, mask_kind, stored_codes
from maskwright.schema.classes import MISSING, TRANSPARENT, channels
from maskwright.schema.window import Window, blocks

Regions = Callable[[Window], Iterable[np.ndarray]]
"""From a window to where each class or object is in it, always in the same order."""
_HALF_LEVEL = 128
_LEAST_LEVELS_OF_SOFT_EDGES = 6


def region_of(mask: Raster, window: Window | None = None) -> np.ndarray:
    """Where a mask of one class is set. Raises FileError if it contains more than one."""
    codes = stored_codes(mask, window)
    visible = codes > TRANSPARENT if codes.dtype.itemsize >= 4 else np.ones(codes.shape, bool)
    is_color = mask_kind(mask) == "color"
    if mask.lossy:
        return (channels(codes).max(2) if is_color else codes) >= _HALF_LEVEL
    if is_color and not np.all(visible):  # Strokes of any colour on nothing.
        return visible
    region = (codes != 0) & visible
    if mask.nodata is not None and mask.nodata not in (1, 255):
        region &= codes != mask.nodata
    values = codes[region]
    if not len(values) or values.min() == values.max():
        return region
    levels = green_levels(codes) if is_color else codes
    has_soft_edges = levels.max() == 255 and len(np.unique(values)) >= _LEAST_LEVELS_OF_SOFT_EDGES
    if has_soft_edges and mask.palette is None:
        return levels >= _HALF_LEVEL
    raise FileError(mask.path, "holds several values, where the other masks hold one class each. Save it as they are.")


def opaque_in(mask: Raster, window: Window) -> np.ndarray:
    """Where a cut-out is at least half opaque."""
    if not mask.alpha:
        raise FileError(mask.path, "has no alpha, where the other masks are cut-outs. Save it as they are.")
    alpha = mask.read(window)[..., -1]
    return np.asarray(alpha > np.iinfo(alpha.dtype).max // 2)


def planes_of(mask: Raster, count: int, window: Window) -> Iterable[np.ndarray]:
    if mask.bands != count:
        raise FileError(mask.path, f"has {mask.bands} planes, where the other masks have {count}. Save it as they are.")
    planes = mask.read(window)
    values = planes[planes != 0]
    if len(values) and not (values.min() == values.max() and values[0] in (1, 255)):
        raise FileError(mask.path, "holds other values than 0 and 1 in its planes. Round them.")
    return (planes[..., plane] != 0 for plane in range(count))


class Overlay:
    """Regions drawn on each other, small over large, as their areas in the whole image rank them."""

    def __init__(self, regions: Regions, codes: Sequence[int], whole: Window, *, elsewhere: int = 0) -> None:
        self._regions, self._whole = regions, whole
        self._codes = np.array([elsewhere, *codes], np.int32)
        self._last: tuple[Window, np.ndarray] | None = None
        self.overlap = 0
        """The pixels so far that lay in regions of two classes."""

    def draw_whole(self) -> None:
        """Draw once for all windows, so that the regions are read only once."""
        self._last = self._whole, self._draw(self._whole)

    def codes(self, window: Window) -> np.ndarray:
        return self._codes[self.numbers(window)]

    def numbers(self, window: Window) -> np.ndarray:
        """int32: the number, from 1, of the region that is on top, or 0."""
        if self._last is None or self._last[0] not in (window, self._whole):
            self._last = window, self._draw(window)
        drawn, on_top = self._last
        return on_top[window.seen_from(drawn).slices].astype(np.int32)

    def _draw(self, window: Window) -> np.ndarray:
        whole_areas = None if window == self._whole else self._whole_areas
        areas = np.full(len(self._codes), np.iinfo(np.int64).max)
        on_top = np.zeros(window.area, np.min_scalar_type(len(self._codes)))
        contested = np.zeros(window.area, bool)
        for number, region in enumerate(self._regions(window), 1):
            inside = np.flatnonzero(region)
            areas[number] = len(inside) if whole_areas is None else whole_areas[number - 1]
            below = on_top[inside]
            contested[inside] |= (below > 0) & (self._codes[below] != self._codes[number])
            on_top[inside[areas[number] <= areas[below]]] = number
        self.overlap += int(contested.sum())
        return on_top.reshape(window.height, window.width)

    @cached_property
    def _whole_areas(self) -> np.ndarray:
        windows = blocks(self._whole.height, self._whole.width)
        return np.sum([[np.count_nonzero(region) for region in self._regions(block)] for block in windows], axis=0)


def number_regions(values: np.ndarray) -> np.ndarray:
    """int32: a number of its own for each connected region of a value above 0. Other pixels stay as they are."""
    numbers = values.astype(np.int32)
    taken = 0
    for value in np.unique(values[values > 0]).tolist():
        inside = values == value
        regions, found = connected_regions(inside)
        numbers[inside] = regions[inside] + taken
        taken += found
    return numbers


def connected_regions(inside: np.ndarray) -> tuple[np.ndarray, int]:
    """int32 numbers from 1, and how many there are, in an image or a volume. Corners connect."""
    if inside.ndim == 2:
        with_background, regions = cv2.connectedComponents(inside.view(np.uint8))
        return regions, with_background - 1
    from scipy import ndimage

    return ndimage.label(inside, np.ones((3, 3, 3)))


def object_numbers(codes: np.ndarray, void: Sequence[int]) -> np.ndarray:
    """int32: each object's own number, 0 for the background, and MISSING for no label."""
    numbers = codes.astype(np.int32)
    numbers[numbers == TRANSPARENT] = 0
    return np.where(np.isin(numbers, void), np.int32(MISSING), numbers) if void else numbers
