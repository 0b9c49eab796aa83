"""Whether a model's confidence can be taken at its word: by pixel, and as a ranking of images."""

from collections.abc import Sequence

import numpy as np

from maskwright.schema.counts import ImageCounts
from maskwright.schema.metrics import MIN_GROUPS
from maskwright.schema.scores import Calibration
from maskwright.support.arrays import softmax

BINS = 15
_TEMPERATURES = np.geomspace(1 / 3, 6, 49).round(2)
_NEVER_CERTAIN = 1e-4
"""Of the labels, at least this fraction is taken to be wrong, so that a few cannot decide the fit."""
_WORST_FRACTION = 0.2


def reliability(confidence: np.ndarray, is_right: np.ndarray) -> np.ndarray:
    """[3, BINS]: for each range of confidence, the pixels, their summed confidence, and those that are right."""
    bins = (confidence * BINS).astype(np.intp).clip(max=BINS - 1)
    return np.stack([np.bincount(bins, weights, BINS) for weights in (None, confidence, is_right)])


def fit_temperature(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> float:
    """What logits [classes, pixels] are divided by, so that confidence best predicts whether a pixel is right."""
    is_right = logits.argmax(0) == labels

    def log_loss(temperature: float) -> float:
        confidence = softmax(logits / np.float32(temperature)).max(0)
        return -np.average(np.log(np.where(is_right, confidence, 1 - confidence) + _NEVER_CERTAIN), weights=weights)

    return min(_TEMPERATURES.tolist(), key=log_loss)


def ranks_among(values: Sequence[float] | np.ndarray, others: Sequence[float] | np.ndarray) -> np.ndarray:
    """How many of the `others` lie below each value. Equal ones count half."""
    ordered = np.sort(others)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2


def auroc(scores: Sequence[float], is_positive: np.ndarray) -> float:
    ranks = ranks_among(scores, scores)
    return float(0.5 + (ranks[is_positive].mean() - ranks[~is_positive].mean()) / len(ranks))


def calibration(sums: np.ndarray, images: Sequence[ImageCounts]) -> Calibration | None:
    """`sums` are those of `reliability`. None if there are none, as for masks from files."""
    pixels, confidence, right = sums
    if not pixels.any():
        return None
    bins = tuple((own / number, hits / number, int(number)) for number, own, hits in sums.T.tolist() if number)
    found = Calibration(error=float(np.abs(confidence - right).sum() / pixels.sum()), bins=bins)
    ranked = sorted((one.confidence, one.merit) for one in images if one.confidence is not None and one.pixels)
    ranks = [ranks_among(values, values) for values in zip(*ranked, strict=True)]
    if len(ranked) < MIN_GROUPS or not all(map(np.ptp, ranks)):
        return found
    few, merits = round(_WORST_FRACTION * len(ranked)), [merit for _, merit in ranked]
    return found.replace(
        rank_correlation=float(np.corrcoef(ranks)[0, 1]),
        least_sure=float(np.mean(merits[:few])),
        others=float(np.mean(merits[few:])),
    )
