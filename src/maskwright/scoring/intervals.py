"""95% intervals by bootstrap over images, or over groups of copies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskwright.schema.counts import ImageCounts
from maskwright.schema.metrics import ENOUGH_GROUPS, MIN_GROUPS, MIOU, Interval

Statistic = Callable[[np.ndarray], np.ndarray]
"""From sums of groups, [sums, ...], to [sums, values]."""

_CONFIDENCE = 0.95
_DRAWS = 1000
_CHUNKS = 10
"""The draws are worked through in this many pieces, to bound the memory."""
_MAX_GROUPS = 250
_MAX_VALUES = 60_000
"""The jackknife in each draw costs groups times counts. Past either limit, groups are pooled."""
_MIN_ERROR = 1e-9
_MAX_ERRORS = 4.3
"""The widest margin, which is Student's for three groups. Of very few groups, many draws have next to no spread."""


def by_group(images: Sequence[ImageCounts]) -> np.ndarray:
    """[groups, 3, classes]: right, true and predicted pixels. Where classes overlap, a fourth row has the labelled ones."""
    return sum_by_group(
        (one.group, (one.right, one.true, one.predicted, *filter(None, [one.labelled]))) for one in images
    )


def sum_by_group(counts: Iterable[tuple[str, Sequence[Any]]]) -> np.ndarray:
    """[groups, ...], from each image's group and counts.

    The groups are sorted by their sums, so that no interval depends on names or on the order of the files.
    """
    groups = defaultdict(list)
    for group, values in counts:
        groups[group].append(values)
    totals = [np.sum(members, 0).tolist() for members in groups.values()]
    return np.array(sorted(totals), np.float64)


def class_iou(totals: np.ndarray) -> np.ndarray:
    """From [..., 3, classes]; NaN for a class in neither truth nor prediction."""
    right, true, predicted, *_ = np.moveaxis(totals, -2, 0)
    return ratio(right, true + predicted - right)


def class_mean(scores: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(scores, -1), np.isfinite(scores).sum(-1))


def overall(totals: np.ndarray) -> np.ndarray:
    """[..., 3]: mIoU, mean Dice and accuracy."""
    right, true, predicted, *labelled = np.moveaxis(totals, -2, 0).sum(-1)
    iou = class_iou(totals)
    dice = 2 * iou / (1 + iou)
    accuracy = 1 - ratio(true + predicted - 2 * right, *labelled) if labelled else ratio(right, true)
    return np.stack([class_mean(iou), class_mean(dice), accuracy], -1)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.where(denominator > 0, numerator / np.maximum(denominator, 1), np.nan)


class PairedScores(NamedTuple):
    first: float | None
    second: float | None
    interval: Interval | None
    """Of the second less the first."""


def paired_differences(
    first: Sequence[ImageCounts],
    first_classes: Sequence[int],
    second: Sequence[ImageCounts],
    second_classes: Sequence[int],
    metric: str = MIOU,
) -> list[PairedScores]:
    """The metric over these classes, and then for each, of two models on the same images in the same order."""
    these, those = (
        [one.fractions(metric, classes) for one in images]
        for images, classes in ((first, first_classes), (second, second_classes))
    )
    is_swapped = these > those  # The draws must not depend on which model is named first.
    pairs = zip(those, these, strict=True) if is_swapped else zip(these, those, strict=True)
    groups = sum_by_group(
        (image.group, pair) for image, pair in zip(second if is_swapped else first, pairs, strict=True)
    )

    def scores(totals: np.ndarray) -> np.ndarray:
        by_class = ratio(*np.moveaxis(totals, -2, 0))
        return np.concatenate([class_mean(by_class)[..., None], by_class], -1)

    found = []
    spans = intervals(groups, lambda totals: np.diff(scores(totals), axis=1)[:, 0], least=-1)
    for pair, span in zip(scores(groups.sum(0)).T.tolist(), spans, strict=True):
        one, other = (None if np.isnan(score) else score for score in pair)
        found.append(
            PairedScores(other, one, span and (-span[1], -span[0])) if is_swapped else PairedScores(one, other, span)
        )
    return found


def intervals(groups: np.ndarray, statistic: Statistic, least: float = 0.0, most: float = 1.0) -> list[Interval | None]:
    """One for each value, from `least` to `most`, that `statistic` gives.

    This is the symmetric bootstrap-t, with the jackknife's standard error in each draw. Plain percentiles are too
    narrow, because a few large objects can hold most of a class's pixels.
    """
    (observed,) = statistic(groups.sum(0)[None])
    if len(groups) < MIN_GROUPS:
        return [None] * len(observed)
    rng = np.random.default_rng(0)
    groups = _pooled(groups, rng)
    each_once = np.ones((1, len(groups)))
    (errors,) = _jackknife(groups, statistic, each_once).errors
    t_values = _bootstrap_t_values(groups, statistic, observed, rng)
    return [
        _interval(value, error, t, least, most) for value, error, t in zip(observed, errors, t_values.T, strict=True)
    ]


def _pooled(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Many groups are merged at random into fewer, which keeps the width of an interval."""
    counts_per_group = groups[0].size
    most = max(ENOUGH_GROUPS, min(_MAX_GROUPS, _MAX_VALUES // counts_per_group))
    if len(groups) <= most:
        return groups
    pools = np.array_split(rng.permutation(len(groups)), most)
    return np.array([groups[pool].sum(0) for pool in pools])


class _Estimate(NamedTuple):
    """Both are [draws, values]."""

    values: np.ndarray
    errors: np.ndarray


def _jackknife(groups: np.ndarray, statistic: Statistic, times: np.ndarray) -> _Estimate:
    """Values and standard errors, for [draws, groups] counts of how often each group was drawn."""
    number, *count_shape = groups.shape
    sums = np.tensordot(times, groups, 1)
    was_drawn = np.expand_dims(times > 0, tuple(range(-len(count_shape), 0)))
    sums_without_one = sums[:, None] - groups * was_drawn
    left_out = statistic(sums_without_one.reshape(-1, *count_shape)).reshape(*times.shape, -1)
    weights = times[..., None] / number
    mean = (weights * left_out).sum(1, keepdims=True)
    variance = (weights * (left_out - mean) ** 2).sum(1)
    return _Estimate(statistic(sums), np.sqrt((number - 1) * variance))


def _bootstrap_t_values(
    groups: np.ndarray, statistic: Statistic, observed: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """[draws, values]: how many of its own standard errors each draw lies from what was observed."""
    number = len(groups)
    draws = rng.multinomial(number, np.full(number, 1 / number), _DRAWS)
    t_values = []
    for times in np.split(draws, _CHUNKS):
        estimate = _jackknife(groups, statistic, times)
        t_values.append(np.abs(estimate.values - observed) / np.maximum(estimate.errors, _MIN_ERROR))
    return np.concatenate(t_values)


def _interval(value: float, error: float, t_values: np.ndarray, least: float, most: float) -> Interval | None:
    if not np.isfinite(error):  # One group holds all of the class.
        return None
    margin = error * min(np.quantile(t_values[np.isfinite(t_values)], _CONFIDENCE), _MAX_ERRORS)
    return float(max(value - margin, least)), float(min(value + margin, most))
