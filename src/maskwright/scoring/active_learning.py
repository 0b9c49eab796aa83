"""Active learning: the spots of an image that a model would learn most from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_AROUND = 3
"""In tokens. Uncertainty over an area says more than uncertainty along an edge, which is always there."""


class Spot(NamedTuple):
    tile: int
    down: float
    across: float
    """Both are fractions of the tile."""


def uncertainty_by_class(probabilities: Tensor) -> Tensor:
    """[classes, y, x]: one less the margin between the two likeliest classes, for each of those two."""
    best, classes = probabilities.topk(min(2, len(probabilities)), 0)
    return torch.zeros_like(probabilities).scatter_(0, classes, (1 - best[0] + best[-1]).expand_as(best))


def best_spot(logits: Sequence[Tensor], free: Sequence[Tensor], strokes_by_class: Tensor) -> Spot:
    """For each tile, `logits` are [classes, y, x], and `free` says where a spot may lie, as booleans [y, x]."""
    need = 1 / (1 + strokes_by_class)
    worths = []
    for scores, is_free in zip(logits, free, strict=True):
        uncertainty = F.avg_pool2d(uncertainty_by_class(scores.softmax(0)), _AROUND, 1, _AROUND // 2)
        worths.append((uncertainty * need[:, None, None]).amax(0) * is_free)
    tile = max(range(len(worths)), key=lambda number: float(worths[number].max()))
    rows, columns = worths[tile].shape
    row, column = divmod(int(worths[tile].argmax()), columns)
    return Spot(tile, (row + 0.5) / rows, (column + 0.5) / columns)
