"""Giving pixels [batch, bands, height, width] sides that a network can halve evenly."""

import torch.nn.functional as F
from torch import Tensor


def pad_to_multiple(pixels: Tensor, multiple: int, least: int = 0) -> Tensor:
    """Repeat the last row and column until both sides are multiples of `multiple`, and at least `least`."""

    def missing(side: int) -> int:
        cells = (side + multiple - 1) // multiple
        if least:
            cells = max(cells, least // multiple)
        return cells * multiple - side

    height, width = pixels.shape[2:]
    return F.pad(pixels, (0, missing(width), 0, missing(height)), mode="replicate")


def stretch_to_multiple(pixels: Tensor, multiple: int = 32) -> Tensor:
    """Resize to the nearest multiples. Unlike padding, this leaves features that cover just the picture."""
    size = [max(multiple, round(side / multiple) * multiple) for side in pixels.shape[2:]]
    return F.interpolate(pixels, size, mode="bilinear")
