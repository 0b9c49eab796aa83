"""Resampling a band's file onto the grid of a finer one."""

import numpy as np

from maskwright.errors import FileError
from maskwright.rasters.base import Positions, Raster
from maskwright.rasters.placement import MOST_SHIFT, corners, corners_on, crs_remark, shift_on_map
from maskwright.schema.window import Window

_DECIMALS_OF_A_PLACE = 4
"""In pixels. A centre that lies on an edge then falls to the same side everywhere, whatever the rounding errors."""


class _Resampled(Raster):
    """A raster on the grid of a finer one: each pixel takes the value that lies under its centre.

    `footprint` is where its corners are on that grid.
    """

    def __init__(self, source: Raster, grid: Raster, footprint: np.ndarray) -> None:
        self.describe_as(source)
        self.height, self.width = grid.height, grid.width
        self._source = source
        (left, top), (right, bottom) = footprint[:, 0], footprint[:, 2]
        self._rows = _nearest(grid.height, source.height, top, bottom)
        self._columns = _nearest(grid.width, source.width, left, right)

    @property
    def changes_nothing(self) -> bool:
        same_rows = np.array_equal(self._rows, np.arange(self._source.height))
        return same_rows and np.array_equal(self._columns, np.arange(self._source.width))

    def _under(self, window: Window | None) -> tuple[Window, tuple[np.ndarray, ...]]:
        """The source's window, and the index that stretches it."""
        row_span, column_span = (window or self.whole).slices
        rows, columns = self._rows[row_span], self._columns[column_span]
        top, left = int(rows[0]), int(columns[0])
        covered = Window(top, left, int(rows[-1]) + 1 - top, int(columns[-1]) + 1 - left)
        return covered, np.ix_(rows - top, columns - left)

    def read(self, window: Window | None = None) -> np.ndarray:
        covered, index = self._under(window)
        return self._source.read(covered)[index]

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        covered, index = self._under(window)
        hidden = self._source.masked(covered, positions)
        return None if hidden is None else hidden[index]


def _nearest(length: int, source_length: int, start: float, stop: float) -> np.ndarray:
    """For each of `length` pixels, the one of `source_length` between `start` and `stop` that contains its centre."""
    centres = (np.arange(length) + 0.5 - start) * source_length / (stop - start)
    return np.floor(centres.round(_DECIMALS_OF_A_PLACE)).astype(np.intp).clip(0, source_length - 1)


def aligned_to(part: Raster, grid: Raster) -> Raster:
    """Raises unless both cover the same ground.

    Bands that were clipped to one area end within a pixel of the coarser one, so that much is allowed.
    """
    coarseness = max(grid.height / part.height, grid.width / part.width)
    footprint = corners_on(grid, part)
    if footprint is None:
        footprint = corners(grid)
        if not _has_same_aspect(part, grid):
            sizes = f"is {part.height}x{part.width}, and {grid.path.name}, another band, is {grid.height}x{grid.width}"
            raise FileError(part.path, f"{sizes}. Cut all bands to the same view.")
    shift = shift_on_map(grid, part)
    if shift > max(MOST_SHIFT, coarseness):
        where = f"lies {shift:,.0f} pixels from {grid.path.name}, another band, on the map{crs_remark(grid, part)}"
        raise FileError(part.path, f"{where}. Warp all bands to one extent.")
    resampled = _Resampled(part, grid, footprint)
    return part if resampled.changes_nothing else resampled


def _has_same_aspect(part: Raster, grid: Raster) -> bool:
    """Whether one factor shrinks both sides of `grid` to those of `part`, give or take their rounding."""
    least = max((part.height - 1) / grid.height, (part.width - 1) / grid.width)
    most = min((part.height + 1) / grid.height, (part.width + 1) / grid.width)
    is_cut = part.whole != grid.whole and (part.height == grid.height or part.width == grid.width)
    return least < most and not is_cut
