"""Dice case by case, as medical challenges report it: a small patient counts as much as a large one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maskwright.schema.scores import ImageCounts, Interval
from maskwright.scoring.intervals import class_mean, intervals, ratio, sum_by_group


class CaseDice(NamedTuple):
    by_class: list[float | None]
    mean: float | None = None
    """Over the classes but the background."""
    interval: Interval | None = None


def case_dice(cases: Sequence[ImageCounts], classes: int, background: int) -> CaseDice:
    """A class that is in neither a case's truth nor its prediction has no Dice there. 2-D images have none at all."""
    if not any(case.is_volume for case in cases):
        return CaseDice([None] * classes)

    groups = sum_by_group(
        (case.group, [[dice or 0 for dice in case.dice], [dice is not None for dice in case.dice]])
        for case in sorted(cases, key=lambda case: case.name)
    )
    is_counted = np.arange(classes) != background

    def mean(totals: np.ndarray) -> np.ndarray:
        return class_mean(ratio(totals[:, 0], totals[:, 1])[:, is_counted])[:, None]

    totals = groups.sum(0)
    scores = [*ratio(*totals).tolist(), mean(totals[None]).item()]
    *by_class, overall = (None if np.isnan(score) else score for score in scores)
    (interval,) = intervals(groups, mean)
    return CaseDice(by_class, overall, interval)
