"""The tiler in 3-D: slabs of slices, each blended as a picture is, and then with each other."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from maskwright.schema.window import Window
from maskwright.tiling.tiler import Axis, Forward, blend

_MOST_SLAB_VALUES = 1 << 28
_LEAST_DEPTH = 8


def blend_picture(pixels: np.ndarray, forward: Forward, classes: int, tile: int, overlap: int) -> Tensor:
    """All logits [classes, height, width], on the CPU."""

    def read(window: Window) -> np.ndarray:
        return pixels[window.slices]

    height, width, bands = pixels.shape
    logits = torch.empty(classes, height, width)
    for part in blend(read, forward, (height, width), classes, tile, overlap, bands=bands):
        logits[(slice(None), *part.window.slices)] = part.logits()
    return logits


def blend_slices(
    voxels: np.ndarray, forward: Forward, classes: int, depth: int, tile: int, overlap: int
) -> Iterator[Tensor]:
    """The logits [classes, rows, columns] of each slice in turn. `forward` takes [slices, rows, columns, bands]."""
    slices, rows, columns, bands = voxels.shape
    depth = min(depth, max(_MOST_SLAB_VALUES // (classes * rows * columns), _LEAST_DEPTH))
    axis = Axis(slices, depth, min(overlap, depth // 4))

    def forward_flat(pixels: np.ndarray) -> Tensor:
        """To the tiler, a slab's slices are further bands, and further classes."""
        box = np.moveaxis(pixels.reshape(*pixels.shape[:2], axis.size, bands), 2, 0)
        return forward(box.astype(np.float32, order="C")).transpose(0, 1).flatten(0, 1)

    carried = torch.zeros(0, classes, rows, columns)
    for start, end in zip(axis.starts, axis.ends, strict=True):
        flat = np.moveaxis(voxels[start : start + axis.size], 0, 2).reshape(rows, columns, -1)
        sums = blend_picture(flat, forward_flat, axis.size * classes, tile, overlap).unflatten(0, (axis.size, classes))
        sums *= axis.taper[:, None, None, None]
        sums[: len(carried)] += carried
        carried = sums[end - start :].clone()
        for index in range(start, end):
            yield sums[index - start] / axis.total_weight[index]
        del sums
