"""The one tiler behind validation, evaluation and prediction."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.rasters.images import missing_in
from maskwright.schema.classes import IGNORE
from maskwright.schema.window import Window, spans
from maskwright.support.malloc import release_freed_memory
from maskwright.support.prefetch import prefetch

Forward = Callable[[np.ndarray], Tensor]
"""Pixels [height, width, bands] to logits [classes, height, width]. For batches, also a stack to a stack."""
Read = Callable[[Window], np.ndarray]
Needed = Callable[[Window], bool]
"""Whether a tile holds a pixel that counts. The logits of other pixels mean nothing."""

_CARRIED_VALUES = 1 << 24
"""The most logits that a row of tiles leaves to the next. A wider picture is done in panels."""
_READ_VALUES = 1 << 24
"""The most pixels times bands in one read, unless one tile has more."""
_LEAST_COUNTED_BANDS = 4
_PIXELS_BETWEEN_RELEASES = 1 << 21


class Blended(NamedTuple):
    """A finished part of the picture."""

    window: Window
    pixels: np.ndarray
    sums: Tensor
    """Weighted sums of logits, [classes, height, width]."""
    weights: tuple[Tensor, Tensor]
    """The sum of the weights is the product of these two: one for each row, and one for each column."""
    depth_sums: Tensor | None = None
    """Like `sums`, [1, height, width]."""

    def with_depth_apart(self, classes: int) -> "Blended":
        """A model that learns objects has one channel beyond its classes."""
        if len(self.sums) == classes:
            return self
        return self._replace(sums=self.sums[:classes], depth_sums=self.sums[classes:])

    def indices(self) -> np.ndarray:
        """int16, with IGNORE where the image has no data. The weights scale all classes of a pixel alike."""
        largest, argmax = self.sums.max(0)
        if not largest.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        indices = argmax.to("cpu", torch.int16).numpy()
        missing = missing_in(self.pixels)
        if missing is not None:
            indices[missing] = IGNORE
        return indices

    def logits(self) -> Tensor:
        return self._mean(self.sums)

    def depths(self) -> Tensor | None:
        """From 0 at an object's edge to 1 in its middle."""
        return None if self.depth_sums is None else self._mean(self.depth_sums)[0].sigmoid()

    def _mean(self, sums: Tensor) -> Tensor:
        rows, columns = (weight.to(sums.device) for weight in self.weights)
        return sums / (rows[:, None] * columns)

    def probabilities(self) -> Tensor:
        return self.logits().softmax(0)


class Axis:
    """The tiles along one side. A tile is the last to touch the pixels from its start to its end, the next's start."""

    def __init__(self, length: int, tile: int, overlap: int) -> None:
        starts, sizes = zip(*spans(length, tile, overlap), strict=True)
        self.starts: list[int] = list(starts)
        self.ends = [*self.starts[1:], length]
        self.size: int = sizes[0]
        self.stride = self.ends[0]
        # A tile's weight falls towards its edges, where it sees the least context.
        positions = torch.arange(self.size)
        from_edge = torch.minimum(positions, positions.flip(0)) + 0.5
        self.taper = (from_edge / max(overlap, 0.5)).clamp(max=1) ** 2
        self.total_weight = torch.zeros(length)
        for start in self.starts:
            self.total_weight[start : start + self.size] += self.taper

    def __len__(self) -> int:
        return len(self.starts)

    def first_overlapping(self, index: int) -> int:
        """The first tile that reaches into this one, which is itself if no earlier one does."""
        first = index
        while first > 0 and self.starts[first - 1] + self.size > self.starts[index]:
            first -= 1
        return first


class _Panel(NamedTuple):
    """Columns of tiles that are done from top to bottom before the next columns."""

    columns: range
    first_new: int
    """Those before it belong to the last panel, and are computed again for what they add to this one."""


class _Tile(NamedTuple):
    row: int
    column: int
    window: Window
    pixels: np.ndarray


def _panels(rows: Axis, columns: Axis, classes: int) -> Iterator[_Panel]:
    carried_per_column = classes * columns.stride * (rows.size - rows.stride)
    tiles_over_a_pixel = math.ceil(columns.size / max(columns.stride, 1))
    # In a narrower panel, most of the work would be on the last panel's tiles.
    width = max(_CARRIED_VALUES // max(carried_per_column, 1), 2 * tiles_over_a_pixel)
    for first_new in range(0, len(columns), width):
        stop = min(first_new + width, len(columns))
        yield _Panel(range(columns.first_overlapping(first_new), stop), first_new)


def _read_tiles(read: Read, rows: Axis, columns: Axis, panel: _Panel, bands: int) -> Iterator[_Tile]:
    """Row by row. Neighbours are read together, because a striped TIFF decodes whole lines for any window."""
    together = max(1, _READ_VALUES // (rows.size * columns.size * max(bands, _LEAST_COUNTED_BANDS)))
    runs = [panel.columns[start : start + together] for start in range(0, len(panel.columns), together)]
    reads = [(row, run) for row in range(len(rows)) for run in runs]

    def read_run(row: int, run: range) -> np.ndarray:
        left = columns.starts[run[0]]
        right = columns.starts[run[-1]] + columns.size
        return read(Window(rows.starts[row], left, rows.size, right - left))

    strips = (read_run(row, run) for row, run in reads)
    with closing(prefetch(strips) if len(reads) > 1 else strips) as stream:
        for (row, run), strip in zip(reads, stream, strict=True):
            for column in run:
                left = columns.starts[column] - columns.starts[run[0]]
                window = Window(rows.starts[row], columns.starts[column], rows.size, columns.size)
                yield _Tile(row, column, window, np.ascontiguousarray(strip[:, left : left + columns.size]))


class _PanelBlender:
    """Sums a panel's tiles as they come. It keeps only what reaches into the next tile and the next row."""

    def __init__(self, rows: Axis, columns: Axis, panel: _Panel) -> None:
        self._rows, self._columns, self._panel = rows, columns, panel
        self._from_left = torch.empty(0)
        self._from_above: dict[int, Tensor] = {}

    def add(self, tile: _Tile, sums: Tensor) -> Blended | None:
        """The part that this tile finishes, unless an earlier panel has given it. `sums` is changed."""
        top, bottom = self._rows.starts[tile.row], self._rows.ends[tile.row]
        left, right = self._columns.starts[tile.column], self._columns.ends[tile.column]
        height, width = bottom - top, right - left

        if tile.column != self._panel.columns.start:
            sums[:, :, : self._from_left.shape[2]] += self._from_left
        self._from_left = sums[:, :, width:]
        sums = sums[:, :, :width]
        if tile.column < self._panel.first_new:
            return None

        if tile.row > 0:
            from_above = self._from_above[tile.column]
            sums[:, : from_above.shape[1]] += from_above
        self._from_above[tile.column] = sums[:, height:].clone()

        weights = self._rows.total_weight[top:bottom], self._columns.total_weight[left:right]
        return Blended(Window(top, left, height, width), tile.pixels[:height, :width], sums[:, :height], weights)


def _with_logits(
    tiles: Iterator[_Tile], forward: Forward, at_once: int, needed: Needed
) -> Iterator[tuple[_Tile, Tensor]]:
    last = None
    for batch in iter(lambda: list(islice(tiles, at_once)), []):
        if last is not None and not any(needed(tile.window) for tile in batch):
            logits = torch.zeros_like(last).expand(len(batch), *last.shape)
        elif at_once == 1:
            logits = forward(batch[0].pixels)[None]
        else:
            logits = forward(np.stack([tile.pixels for tile in batch]))
        last = logits[0]
        yield from zip(batch, logits, strict=True)


def everywhere(_: Window) -> bool:
    return True


def blend(
    read: Read,
    forward: Forward,
    size: tuple[int, int],
    classes: int,
    tile: int,
    overlap: int,
    tiles_at_once: Callable[[int], int] = lambda _: 1,
    *,
    bands: int = 1,
    needed: Needed = everywhere,
) -> Iterator[Blended]:
    """Parts that hold each pixel once, with the logits of all tiles over it.

    Memory depends on the tile and not on the picture: a very wide one is done in panels, and a tile that two panels
    share is computed for each. `tiles_at_once` gives the batch for tiles of so many pixels.
    """
    height, width = size
    rows, columns = Axis(height, tile, overlap), Axis(width, tile, overlap)
    weight = rows.taper[:, None] * columns.taper
    pixels_since_release = 0
    for panel in _panels(rows, columns, classes):
        blender = _PanelBlender(rows, columns, panel)
        tiles = _read_tiles(read, rows, columns, panel, bands)
        for next_tile, logits in _with_logits(tiles, forward, tiles_at_once(weight.numel()), needed):
            pixels_since_release += weight.numel()
            if pixels_since_release > _PIXELS_BETWEEN_RELEASES:
                release_freed_memory()
                pixels_since_release = 0
            weight = weight.to(logits.device)
            finished = blender.add(next_tile, logits.float() * weight)
            if finished is not None:
                yield finished
