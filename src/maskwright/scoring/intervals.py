"""95% intervals by bootstrap over images, or over groups of copies."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from maskwright.schema.scores import ENOUGH_GROUPS, LEAST_GROUPS, ImageCounts, Interval

_DRAWS = 1000
_MOST_GROUPS = 250
_MOST_VALUES = 60_000


def by_group(*scored: Sequence[ImageCounts]) -> np.ndarray:
    """[groups, models, 3, classes]: right, true and predicted pixels. Each model's images must be in the same order.

    The groups are sorted by their counts, so that no interval depends on names or on the order of the files.
    """
    groups = defaultdict(list)
    for images in zip(*scored, strict=True):
        groups[images[0].group].append([(image.right, image.true, image.predicted) for image in images])
    return np.array(sorted(np.sum(group, 0).tolist() for group in groups.values()), np.float64)


def class_iou(totals: np.ndarray) -> np.ndarray:
    """From [..., 3, classes]; NaN for a class in neither truth nor prediction."""
    right, true, predicted = np.moveaxis(totals, -2, 0)
    return _ratio(right, true + predicted - right)


def class_mean(scores: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(scores, -1), np.isfinite(scores).sum(-1))


def overall(totals: np.ndarray) -> np.ndarray:
    """[..., 3]: mIoU, mean Dice and accuracy."""
    iou = class_iou(totals)
    accuracy = _ratio(totals[..., 0, :].sum(-1), totals[..., 1, :].sum(-1))
    return np.stack([class_mean(iou), class_mean(2 * iou / (1 + iou)), accuracy], -1)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.where(below > 0, above / np.maximum(below, 1), np.nan)


def intervals(
    groups: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray], least: float = 0.0
) -> list[Interval | None]:
    """One for each value, from `least` to 1, that `statistic` gives: it maps sums of groups to [sums, values].

    This is the symmetric bootstrap-t, with the jackknife's standard error in each draw. Plain percentiles are too
    narrow, because a few large objects can hold most of a class's pixels. Many groups are pooled into fewer first.
    """
    total, rng = groups.sum(0), np.random.default_rng(0)
    observed = statistic(total[None])[0]
    if len(groups) < LEAST_GROUPS:
        return [None] * len(observed)
    most = max(ENOUGH_GROUPS, min(_MOST_GROUPS, _MOST_VALUES // total.size))
    if len(groups) > most:
        groups = np.array([groups[own].sum(0) for own in np.array_split(rng.permutation(len(groups)), most)])
    number = len(groups)

    def estimate(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values and standard errors, for [draws, groups] counts of how often each group was drawn."""
        sums = np.tensordot(times, groups, 1)
        rests = (sums[:, None] - groups * (times > 0).reshape(*times.shape, *[1] * total.ndim)).reshape(
            -1, *total.shape
        )
        left_out = statistic(rests).reshape(*times.shape, -1)
        weights = times[..., None] / number
        spread = (weights * (left_out - (weights * left_out).sum(1, keepdims=True)) ** 2).sum(1)
        return statistic(sums), np.sqrt((number - 1) * spread)

    error, ratios = estimate(np.ones((1, number)))[1][0], []
    for times in np.split(rng.multinomial(number, np.full(number, 1 / number), _DRAWS), 10):
        values, errors = estimate(times)
        ratios.append(np.abs(values - observed) / np.maximum(errors, 1e-9))
    found: list[Interval | None] = []
    for value, own_error, own in zip(observed, error, np.concatenate(ratios).T, strict=True):
        if np.isfinite(own_error):
            reach = own_error * np.quantile(own[np.isfinite(own)], 0.95)
            found.append((float(max(value - reach, least)), float(min(value + reach, 1))))
        else:  # One group holds all of the class.
            found.append(None)
    return found
