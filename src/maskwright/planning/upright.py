"""Measuring whether the labels depend on which way is up."""

from collections.abc import Sequence

import cv2
import numpy as np

LEAST_IMAGES = 10
"""Fewer cannot tell a rule from chance."""
UPRIGHT = 0.02
"""Above this share of the labels' variance, the height in the image matters."""
_SIGNIFICANCE = 0.01
_SHUFFLES = 2000
_THUMBNAIL = (64, 64)


def uprightness(labels: Sequence[np.ndarray], classes: int) -> float | None:
    """The share of the labels' variance that the half of the image explains. None if the images are too few to tell."""
    if len(labels) < LEAST_IMAGES:
        return None
    upper, lower = np.stack([_shares_by_half(one, classes) for one in labels], 1)
    explained = _explained_by_half(upper, lower)
    could_be_luck = explained >= UPRIGHT and _p_value(upper - lower) > _SIGNIFICANCE
    return None if could_be_luck else explained


def _shares_by_half(labels: np.ndarray, classes: int) -> np.ndarray:
    halves = np.split(cv2.resize(labels, _THUMBNAIL, interpolation=cv2.INTER_NEAREST_EXACT), 2)
    return np.array([np.bincount(half[half >= 0], minlength=classes) / half.size for half in halves])


def _explained_by_half(upper: np.ndarray, lower: np.ndarray) -> float:
    """The share of the labels' variance that the half explains, beyond what chance would. Both are [image, class]."""
    differences = (upper - lower) / 2
    by_chance = 2 * np.var(differences, 0, ddof=1) / len(differences)
    explained = np.mean(differences, 0) ** 2 - by_chance
    shares = np.mean((upper + lower) / 2, 0)
    variance = (shares * (1 - shares)).sum()
    return max(float(explained.sum() / max(variance, 1e-9)), 0.0)


def _p_value(differences: np.ndarray) -> float:
    """How often the halves differ as much when images are put upside down at random: a permutation test."""
    signs = np.random.default_rng(0).choice([-1, 1], (_SHUFFLES, len(differences)))
    shuffled = np.square(signs @ differences).sum(1)
    return float(np.mean(shuffled >= np.square(differences.sum(0)).sum()))
