"""Cutting many crops at once through affine maps, as tensor operations on any device and over any number of axes.

Sources lie one after another in flat tensors [channels, pixels]. Crops come out as [channels, crops, *size].
Points count from the corners of pixels.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.support.arrays import to_device


class Layout(NamedTuple):
    """For each crop, its source's shape, and where that source's pixels lie in the flat tensors."""

    extent: np.ndarray
    start: np.ndarray
    strides: np.ndarray


class Grid:
    """The point in its source of each pixel of each crop. Beyond its edges, a source is reflected."""

    def __init__(
        self, linear: np.ndarray, origin: np.ndarray, layout: Layout, size: Sequence[int], device: torch.device
    ) -> None:
        """`linear` [crops, axes, axes] and `origin` [crops, axes] map a crop's coordinates to its source's."""
        self._layout, self._device, self._axes = layout, device, len(size)
        steps, points = self.by_crop(linear.swapaxes(1, 2)), self.by_crop(origin)
        for axis, side in enumerate(size):
            centres = np.arange(0.5, side, dtype=np.float32).reshape(-1, *[1] * (self._axes - 1 - axis))
            points = points + steps[axis] * to_device(centres, device)
        self._points, self._extent = points, self.by_crop(layout.extent)
        period = 2 * self._extent
        self._reflected = (points / period).round_().mul_(period).sub_(points).abs_()

    def by_crop(self, array: np.ndarray, dtype: type = np.float32) -> Tensor:
        """An array [crops, ...] on the device, as [..., crops, 1, 1], so that it spreads over the pixels of each crop."""
        moved: np.ndarray = np.moveaxis(array, 0, -1).astype(dtype, order="C")
        return to_device(moved.reshape(*moved.shape, *[1] * self._axes), self._device)

    def outside(self) -> Tensor:
        """bool [crops, *size]."""
        first, *others = self._reflected != self._points
        for other in others:
            first |= other
        return first

    def nearest(self, flat: Tensor) -> Tensor:
        return _taken(flat, self._nearest)

    @cached_property
    def _nearest(self) -> Tensor:
        return self._index(torch.minimum(self._reflected, self._extent - 1), self._layout)

    def _index(self, points: Tensor, layout: Layout) -> Tensor:
        *leading, index = points.long()
        for cells, stride in zip(leading, self.by_crop(layout.strides[:, :-1], np.int64), strict=True):
            index.addcmul_(cells, stride)
        return index.add_(self.by_crop(layout.start, np.int64))

    def interpolated(self, flats: Sequence[Tensor], which: np.ndarray) -> list[Tensor]:
        """float32 crops of each flat tensor: linear for the crops where `which` is true, and else the nearest pixel."""
        rows = np.flatnonzero(which)
        if len(rows) == len(which):
            return self._linear(flats, self._reflected, self._layout)
        crops = [self.nearest(flat).float() for flat in flats]
        if len(rows):
            chosen, layout = to_device(rows, self._device), Layout._make(one[rows] for one in self._layout)
            linear = self._linear(flats, self._reflected.index_select(1, chosen), layout)
            for whole, part in zip(crops, linear, strict=True):
                whole.index_copy_(1, chosen, part)
        return crops

    def interpolated_in(self, flat: Tensor, layout: Layout, corner: np.ndarray, scale: np.ndarray) -> Tensor:
        """The same places in other maps, in which the sources start at `corner`, and which are `scale` times as fine."""
        return self._linear([flat], (self._reflected + self.by_crop(corner)).mul_(self.by_crop(scale)), layout)[0]

    def _linear(self, flats: Sequence[Tensor], points: Tensor, layout: Layout) -> list[Tensor]:
        points = (points - 0.5).clamp_(min=0)
        lows = torch.minimum(points, self.by_crop((layout.extent - 2).clip(min=0))).floor_()
        fractions = points.sub_(lows).clamp_(max=1)
        steps = self.by_crop(layout.strides * (layout.extent > 1), np.int64)

        def along(axis: int, index: Tensor) -> list[Tensor]:
            if axis == self._axes:
                return [_taken(flat, index).float() for flat in flats]
            pairs = zip(along(axis + 1, index), along(axis + 1, index + steps[axis]), strict=True)
            # `lerp` rounds by the place in the batch, so a crop's bits would depend on the number of processes.
            return [high.sub_(low).mul_(fractions[axis]).add_(low) for low, high in pairs]

        return along(0, self._index(lows, layout))


def _taken(flat: Tensor, index: Tensor) -> Tensor:
    return flat.gather(1, index.view(1, -1).expand(len(flat), -1)).view(-1, *index.shape)
