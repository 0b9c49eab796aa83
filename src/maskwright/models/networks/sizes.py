"""Giving pixels [batch, bands, height, width] sides that a network can halve evenly."""

import torch.nn.functional as F
from torch import Tensor

_DEEPEST_STRIDE = 32


def pad_to_multiple(pixels: Tensor, multiple: int, least: int = 0) -> Tensor:
    """Repeat the last row and column until all sides are multiples of `multiple`, and at least `least`."""

    def missing(side: int) -> int:
        cells = (side + multiple - 1) // multiple
        if least:
            cells = max(cells, least // multiple)
        return cells * multiple - side

    last_axis_first = [end for side in reversed(pixels.shape[2:]) for end in (0, missing(side))]
    return F.pad(pixels, last_axis_first, mode="replicate")


def stretch_to_multiple(pixels: Tensor) -> Tensor:
    """Resize to the nearest multiples. Unlike padding, this leaves features that cover just the picture."""
    size = [_DEEPEST_STRIDE * max(1, round(side / _DEEPEST_STRIDE)) for side in pixels.shape[2:]]
    return F.interpolate(pixels, size, mode="bilinear")
