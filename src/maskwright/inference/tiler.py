"""The one tiler behind validation, evaluation and prediction."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from maskwright.rasters.images import missing_in
from maskwright.schema.classes import IGNORE
from maskwright.schema.window import Window, spans

Forward = Callable[[np.ndarray], Tensor]
"""Pixels [height, width, bands] to logits [classes, height, width]."""

_BUFFER_VALUES = 1 << 26


def _taper(size: int, overlap: int) -> Tensor:
    """A tile's weight along one side: 1 inside, and falling towards the ends, where it sees the least context."""
    inward = torch.minimum(torch.arange(size), torch.arange(size).flip(0)) + 0.5
    return (inward / max(overlap, 0.5)).clamp(max=1) ** 2


def predict_strips(
    read: Callable[[Window], np.ndarray], forward: Forward, size: tuple[int, int], classes: int, tile: int, overlap: int
) -> Iterator[tuple[Window, np.ndarray]]:
    """Windows of int16 class indices that hold each pixel once, with IGNORE where the image has no data.

    Logits are blended where tiles overlap. Memory depends on the tile and not on the picture: a wide one is
    done in panels, and a tile that two panels share is computed for each.
    """
    rows, columns = spans(size[0], tile, overlap), spans(size[1], tile, overlap)
    height, width = rows[0][1], columns[0][1]
    weight = _taper(height, overlap)[:, None] * _taper(width, overlap)
    panel = max(_BUFFER_VALUES // (classes * height) // 256 * 256, 2 * tile)
    for left in range(0, size[1], panel):
        right = min(left + panel, size[1])
        inside = [x for x, _ in columns if x < right and x + width > left]
        start, stop = inside[0], inside[-1] + width
        carried: Tensor | None = None
        for (top, _), (following, _) in zip(rows, [*rows[1:], (size[0], 0)], strict=True):
            pixels = read(Window(top, start, height, stop - start))
            total: Tensor | None = None
            for x in inside:
                logits = forward(np.ascontiguousarray(pixels[:, x - start : x - start + width])).float()
                if total is None:
                    total, weight = logits.new_zeros(classes, height, stop - start), weight.to(logits.device)
                total[:, :, x - start : x - start + width].addcmul_(logits, weight)
            assert total is not None
            if carried is not None:
                total[:, : carried.shape[1]] += carried
            done = following - top
            carried = total[:, done:].clone()
            # The weights need no dividing out: they scale all classes of a pixel alike.
            best, indices = total[:, :done, left - start : right - start].max(0)
            if not best.isfinite().all():
                raise FloatingPointError("the model's output is not finite")
            strip = indices.to("cpu", torch.int16).numpy()
            if (missing := missing_in(pixels)) is not None:
                strip[missing[:done, left - start : right - start]] = IGNORE
            yield Window(top, left, done, right - left), strip
