"""Active learning: the spots of an image, and the unlabelled images, that a model would learn most from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_AROUND = 3
"""In tokens. Uncertainty over an area says more than uncertainty along an edge, which is always there."""
_FIRST_DISTANCE = 0.6
"""No image counts as further than this from the labelled ones, in standard deviations. So only near-twins lose."""
_MAX_GREEDY_PICKS = 500
"""Each pick costs a pass over all images. The rest are ranked as they stand after the last."""


class Spot(NamedTuple):
    tile: int
    down: float
    across: float
    """Both are fractions of the tile."""


def uncertainty_by_class(probabilities: Tensor) -> Tensor:
    """[classes, y, x]: one less the margin between the two likeliest classes, for each of those two."""
    best, classes = probabilities.topk(min(2, len(probabilities)), 0)
    return torch.zeros_like(probabilities).scatter_(0, classes, (1 - best[0] + best[-1]).expand_as(best))


def need_of(labels_by_class: Tensor) -> Tensor:
    return 1 / (1 + labels_by_class)


def best_spot(logits: Sequence[Tensor], free: Sequence[Tensor], strokes_by_class: Tensor) -> Spot:
    """For each tile, `logits` are [classes, y, x], and `free` says where a spot may lie, as booleans [y, x]."""
    need = need_of(strokes_by_class)
    worths = []
    for scores, is_free in zip(logits, free, strict=True):
        uncertainty = F.avg_pool2d(uncertainty_by_class(scores.softmax(0)), _AROUND, 1, _AROUND // 2)
        worths.append((uncertainty * need[:, None, None]).amax(0) * is_free)
    tile = max(range(len(worths)), key=lambda number: float(worths[number].max()))
    rows, columns = worths[tile].shape
    row, column = divmod(int(worths[tile].argmax()), columns)
    return Spot(tile, (row + 0.5) / rows, (column + 0.5) / columns)


class RankedImage(NamedTuple):
    position: int
    score: float


def rank_for_labelling(
    uncertainty: np.ndarray, unlabelled: np.ndarray, labelled: np.ndarray, images_by_class: np.ndarray
) -> list[RankedImage]:
    """The unlabelled images, best first. `unlabelled` and `labelled` hold a vector of features for each image.

    As in `paint`, each pick has the most `uncertainty` [images, classes] about the classes that have the fewest labels so far.
    Each class counts alike, however small, as it does in mIoU.
    """
    relative = np.sqrt(uncertainty / (uncertainty.mean(0) + 1e-9))
    features = _standardised(np.concatenate([unlabelled, labelled]))
    unlabelled, labelled = np.split(features, [len(unlabelled)])
    distance = np.full(len(unlabelled), _FIRST_DISTANCE)
    for vector in labelled:
        distance = np.minimum(distance, np.linalg.norm(unlabelled - vector, axis=1))

    def scores_now() -> np.ndarray:
        need = need_of(torch.tensor(images_by_class)).numpy()
        return relative @ (need / need.sum()) * distance / _FIRST_DISTANCE

    picks: list[RankedImage] = []
    is_left = np.ones(len(unlabelled), bool)
    while is_left.any() and len(picks) < _MAX_GREEDY_PICKS:
        scores = scores_now()
        pick = int(np.where(is_left, scores, -1).argmax())
        picks.append(RankedImage(pick, float(scores[pick])))
        is_left[pick] = False
        images_by_class = images_by_class + (relative[pick] > 1)
        distance = np.minimum(distance, np.linalg.norm(unlabelled - unlabelled[pick], axis=1))

    scores = scores_now()
    rest = [RankedImage(int(position), float(scores[position])) for position in np.flatnonzero(is_left)]
    return picks + sorted(rest, key=lambda image: -image.score)


def _standardised(features: np.ndarray) -> np.ndarray:
    """So that every feature counts alike, and a typical vector has a length of 1."""
    _, width = features.shape
    return (features - features.mean(0)) / (features.std(0) + 1e-6) / np.sqrt(width)
