"""Fitting the temperature, and a threshold for each of overlapping classes, to a model's logits on validation tiles."""

from collections.abc import Iterable

import numpy as np

from maskwright.inference.postprocessing import Prediction
from maskwright.schema.classes import IGNORE, Classes
from maskwright.scoring.calibration import fit_temperature
from maskwright.support.arrays import on_host, sigmoid

_STEP = 1 / 16
_REACH = 192
_LOWER_EDGES = _STEP * np.arange(-_REACH, _REACH)
"""Of the bins of logits. The first and the last also take all beyond them."""
_THRESHOLDS = (0.15, 0.85)
"""The least and the most. Validation tiles favour rare classes, and so hide some of what a low threshold costs."""
_MAX_FOLDS = 10
_CONFIDENCE = 0.95
_MIN_GAIN = 0.001
"""In Dice."""


class LogitHistogram:
    """For each class, the logits of the labelled pixels that lack it and of those that have it.

    They are kept by fold, each of which has whole cases: the slices of one patient agree with each other, and prove little.
    """

    def __init__(self, classes: Classes, cases: int) -> None:
        self._classes = classes
        self._counts = np.zeros((min(cases, _MAX_FOLDS), len(classes), 2, len(_LOWER_EDGES)), np.int64)

    def add_tile(self, case: int, predictions: Iterable[Prediction], labels: np.ndarray) -> None:
        for prediction in predictions:
            truth = labels[prediction.box]
            is_labelled = truth != IGNORE
            truth = truth[is_labelled]
            for index, logits in enumerate(on_host(prediction.logits())):
                bins = (logits[is_labelled] / _STEP + _REACH).clip(0, 2 * _REACH - 1).astype(np.intp)
                bins += 2 * _REACH * self._classes.where(truth, index)
                self._counts[case % _MAX_FOLDS, index] += np.bincount(bins, minlength=4 * _REACH).reshape(2, -1)

    def add(self, other: "LogitHistogram") -> None:
        self._counts += other._counts

    def temperature(self) -> float | None:
        """Each class at each pixel is a choice between two. None without any pixels."""
        if not self._counts.any():
            return None
        logits = np.tile(_LOWER_EDGES + _STEP / 2, 2)
        has_class = np.repeat([0, 1], len(_LOWER_EDGES))
        return fit_temperature(np.stack([np.zeros_like(logits), logits]), has_class, self._counts.sum((0, 1)).ravel())

    def thresholds(self, temperature: float) -> tuple[float, ...]:
        """Of the probabilities at this temperature. Each has the largest gain in Dice over 0.5 that a jackknife is sure of."""
        from scipy.special import stdtrit

        folds, probabilities = len(self._counts), sigmoid(_LOWER_EDGES / temperature)
        total = self._counts.sum(0)
        error = np.sqrt((folds - 1) * _gains(total - self._counts).var(0))
        with_class = self._counts[:, :, 1].any(-1).sum(0)[:, None]
        sure = _gains(total) - stdtrit((with_class - 1).clip(min=1), _CONFIDENCE) * error
        is_allowed = (with_class > 1) & (_THRESHOLDS[0] <= probabilities) & (probabilities <= _THRESHOLDS[1])
        sure = np.where(is_allowed, sure, 0)
        return tuple(np.where(sure.max(1) >= _MIN_GAIN, probabilities[sure.argmax(1)].round(3), 0.5).tolist())


def _gains(counts: np.ndarray) -> np.ndarray:
    """From [..., 2, bins] to [..., bins]: the Dice with a threshold at each bin's lower edge, less that at a logit of 0."""
    false, right = np.moveaxis(counts[..., ::-1].cumsum(-1)[..., ::-1], -2, 0)
    dice = 2 * right / (right + false + right[..., :1]).clip(min=1)
    return dice - dice[..., _REACH, None]
