"""The one tiler behind validation, evaluation and prediction."""

from collections.abc import Callable, Iterator
from contextlib import closing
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
"""Pixels [height, width, bands] to logits [classes, height, width]."""
Read = Callable[[Window], np.ndarray]

_CARRIED_VALUES = 1 << 24
_READ_PIXELS = 1 << 22
_PIXELS_BETWEEN_RELEASES = 1 << 21


class Blended(NamedTuple):
    """A finished part of the picture."""

    window: Window
    pixels: np.ndarray
    sums: Tensor
    """Weighted sums of logits, [classes, height, width]."""
    weights: tuple[Tensor, Tensor]
    """The sum of the weights is the product of these two: one for each row, and one for each column."""

    def indices(self) -> np.ndarray:
        """int16, with IGNORE where the image has no data. The weights scale all classes of a pixel alike."""
        best, indices = self.sums.max(0)
        if not best.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        found = indices.to("cpu", torch.int16).numpy()
        if (missing := missing_in(self.pixels)) is not None:
            found[missing] = IGNORE
        return found

    def probabilities(self) -> Tensor:
        rows, columns = (weight.to(self.sums.device) for weight in self.weights)
        return (self.sums / (rows[:, None] * columns)).softmax(0)


class _Axis:
    """The tiles along one side. A tile is the last to touch the pixels from its start to the next tile's."""

    def __init__(self, length: int, tile: int, overlap: int) -> None:
        found = spans(length, tile, overlap)
        self.starts, self.size = [start for start, _ in found], found[0][1]
        self.ends = [*self.starts[1:], length]
        # A tile's weight falls towards its ends, where it sees the least context.
        inward = torch.minimum(torch.arange(self.size), torch.arange(self.size).flip(0)) + 0.5
        self.taper = (inward / max(overlap, 0.5)).clamp(max=1) ** 2
        self.total = torch.zeros(length)
        for start in self.starts:
            self.total[start : start + self.size] += self.taper


def _panels(rows: _Axis, columns: _Axis, classes: int) -> Iterator[tuple[range, int]]:
    """Runs of columns, and the first in each that no earlier run finished. What a row leaves to the next is bounded."""
    step, number = columns.ends[0], len(columns.starts)
    lead = -(-columns.size // max(step, 1))
    most = max(_CARRIED_VALUES // max(classes * step * (rows.size - rows.ends[0]), 1), 2 * lead)
    for first in range(0, number, most):
        reaching = (
            at
            for at in range(max(first - 2 * lead, 0), first + 1)
            if columns.starts[at] + columns.size > columns.starts[first]
        )
        yield range(next(reaching), min(first + most, number)), first


def _tiles(read: Read, rows: _Axis, columns: _Axis, panel: range) -> Iterator[tuple[int, int, np.ndarray]]:
    """Row, column and pixels. Neighbours are read together, because a striped TIFF decodes whole lines for any window."""
    together = max(1, _READ_PIXELS // (rows.size * columns.size))
    runs = [
        (row, panel[at : at + together]) for row in range(len(rows.starts)) for at in range(0, len(panel), together)
    ]

    def window(row: int, run: range) -> Window:
        left = columns.starts[run[0]]
        return Window(rows.starts[row], left, rows.size, columns.starts[run[-1]] + columns.size - left)

    reads = (read(window(*run)) for run in runs)
    with closing(prefetch(reads) if len(runs) > 1 else reads) as found:
        for (row, run), pixels in zip(runs, found, strict=True):
            for column in run:
                left = columns.starts[column] - columns.starts[run[0]]
                yield row, column, np.ascontiguousarray(pixels[:, left : left + columns.size])


def blend(
    read: Read, forward: Forward, size: tuple[int, int], classes: int, tile: int, overlap: int
) -> Iterator[Blended]:
    """Parts that hold each pixel once, with the logits of all tiles over it.

    Memory depends on the tile and not on the picture: a very wide one is done in panels, and a tile that two panels
    share is computed for each.
    """
    rows, columns = _Axis(size[0], tile, overlap), _Axis(size[1], tile, overlap)
    weight = rows.taper[:, None] * columns.taper
    since_release = 0
    for panel, first in _panels(rows, columns, classes):
        above: dict[int, Tensor] = {}
        beside = torch.empty(0)
        for row, column, pixels in _tiles(read, rows, columns, panel):
            if (since_release := since_release + weight.numel()) > _PIXELS_BETWEEN_RELEASES:
                release_freed_memory()
                since_release = 0
            logits = forward(pixels)
            weight = weight.to(logits.device)
            sums = logits.float() * weight
            if column != panel[0]:
                sums[:, :, : beside.shape[2]] += beside
            top, bottom, left, right = rows.starts[row], rows.ends[row], columns.starts[column], columns.ends[column]
            sums, beside = sums[:, :, : right - left], sums[:, :, right - left :]
            if column < first:
                continue
            if row:
                sums[:, : above[column].shape[1]] += above[column]
            above[column] = sums[:, bottom - top :].clone()
            yield Blended(
                Window(top, left, bottom - top, right - left),
                pixels[: bottom - top, : right - left],
                sums[:, : bottom - top],
                (rows.total[top:bottom], columns.total[left:right]),
            )
