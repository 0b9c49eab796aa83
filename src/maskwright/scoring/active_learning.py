"""Active learning: the spots of an image that a model would learn most from."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_AROUND = 3
"""In tokens. Uncertainty over an area says more than uncertainty along an edge, which is always there."""
MIN_DOUBT = 0.4
"""Of the very pixel. With two classes, the likelier then has at most 80%."""


class Spot(NamedTuple):
    worth: float
    """0 if no pixel is in doubt."""
    down: float
    across: float
    """Both are fractions of the tile."""


def uncertainty_by_class(probabilities: Tensor) -> Tensor:
    """[classes, y, x]: one less the margin between the two likeliest classes, for each of those two."""
    best, classes = probabilities.topk(min(2, len(probabilities)), 0)
    return torch.zeros_like(probabilities).scatter_(0, classes, (1 - best[0] + best[-1]).expand_as(best))


def best_spot(doubts: Tensor, allowed: Tensor, strokes_by_class: Tensor, min_doubt: float = MIN_DOUBT) -> Spot:
    """In a tile. `doubts` are [classes, y, x] of any size, and `allowed` says on which tokens it may lie, as booleans."""
    by_token = F.avg_pool2d(
        F.adaptive_avg_pool2d(doubts, (allowed.shape[0], allowed.shape[1])), _AROUND, 1, _AROUND // 2
    )
    worths = (by_token / (1 + strokes_by_class[:, None, None])).amax(0)
    rows, columns = size = doubts.shape[1:]
    is_allowed = F.interpolate(allowed[None, None].float(), size, mode="nearest-exact")
    worths = F.interpolate(worths[None, None], size, mode="bilinear") * is_allowed * (doubts.amax(0) >= min_doubt)
    row, column = divmod(int(worths.argmax()), columns)
    return Spot(float(worths.max()), (row + 0.5) / rows, (column + 0.5) / columns)
