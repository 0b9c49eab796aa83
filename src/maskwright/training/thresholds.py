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
_MIN_TILES = 3
"""That hold a class. Fewer leave its threshold at 0.5."""
_NOISE = 0.002
"""In Dice. Of the thresholds that come this close to the best, the nearest to 0.5 is taken."""


class LogitHistogram:
    """For each class, the logits of the labelled pixels that lack it and of those that have it."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._counts = np.zeros((len(classes), 2, len(_LOWER_EDGES)), np.int64)
        self._tiles = np.zeros(len(classes), np.int64)

    def add_tile(self, predictions: Iterable[Prediction], labels: np.ndarray) -> None:
        positives = self._counts[:, 1].sum(1)
        for prediction in predictions:
            truth = labels[prediction.box]
            is_labelled = truth != IGNORE
            truth = truth[is_labelled]
            for index, logits in enumerate(on_host(prediction.logits())):
                bins = (logits[is_labelled] / _STEP + _REACH).clip(0, 2 * _REACH - 1).astype(np.intp)
                bins += 2 * _REACH * self._classes.where(truth, index)
                self._counts[index] += np.bincount(bins, minlength=4 * _REACH).reshape(2, -1)
        self._tiles += self._counts[:, 1].sum(1) > positives

    def add(self, other: "LogitHistogram") -> None:
        self._counts += other._counts
        self._tiles += other._tiles

    def temperature(self) -> float | None:
        """Each class at each pixel is a choice between two. None without any pixels."""
        if not self._counts.any():
            return None
        logits = np.tile(_LOWER_EDGES + _STEP / 2, 2)
        has_class = np.repeat([0, 1], len(_LOWER_EDGES))
        return fit_temperature(np.stack([np.zeros_like(logits), logits]), has_class, self._counts.sum(0).ravel())

    def thresholds(self, temperature: float) -> tuple[float, ...]:
        """Of the probabilities at this temperature, for the best Dice."""
        false, right = np.moveaxis(self._counts[..., ::-1].cumsum(-1)[..., ::-1], 1, 0)
        probabilities = sigmoid(_LOWER_EDGES / temperature)
        is_allowed = (_THRESHOLDS[0] <= probabilities) & (probabilities <= _THRESHOLDS[1])
        dice = np.where(is_allowed, 2 * right / (right + false + right[:, :1]).clip(min=1), -1)
        is_as_good = (dice >= dice.max(1, keepdims=True) - _NOISE) | (self._tiles < _MIN_TILES)[:, None]
        nearest = np.where(is_as_good, abs(_LOWER_EDGES), np.inf).argmin(1)
        return tuple(probabilities[nearest].round(3).tolist())
