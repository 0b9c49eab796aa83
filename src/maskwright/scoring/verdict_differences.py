"""Two models' misses, false alarms and image AUROC on the same images, with the intervals of their differences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maskwright.schema.metrics import AUROC, ERROR_RATES, MIN_GROUPS
from maskwright.schema.results import MetricDifference, is_clear
from maskwright.scoring.calibration import ranks_among
from maskwright.scoring.intervals import intervals, ratio, sum_by_group


class Judged(NamedTuple):
    """One model's answers, image by image."""

    flagged: np.ndarray
    scores: np.ndarray
    """NaN where a run has not stored one."""


def _terms(judged: Judged, holds: np.ndarray) -> np.ndarray:
    """[images, 4]: missed, falsely flagged, and DeLong's placement among the empty images or among the others."""

    def above(others: np.ndarray) -> np.ndarray:
        return ranks_among(judged.scores, judged.scores[others]) / max(others.sum(), 1)

    return np.stack(
        [holds & ~judged.flagged, ~holds & judged.flagged, holds * above(~holds), ~holds * (1 - above(holds))], 1
    )


def verdict_differences(
    first: Judged, second: Judged, holds: np.ndarray, groups: Sequence[str]
) -> tuple[MetricDifference, ...]:
    """`holds` is whether each image's labels hold anything. Only the metrics that are defined are given."""
    among = np.stack([holds, ~holds, holds, ~holds], 1)
    terms = [_terms(one, holds) for one in (first, second)]
    before, after = (ratio(one.sum(0), among.sum(0)) for one in terms)
    by_group = sum_by_group(zip(groups, np.stack([terms[1] - terms[0], among], 1).tolist(), strict=True))

    def differences(totals: np.ndarray) -> np.ndarray:
        """Either mean of placements is the AUROC, and its variance is that of their sum."""
        missed, alarms, one, other = ratio(totals[:, 0], totals[:, 1]).T
        return np.stack([missed, alarms, one + other - (after[2] - before[2])], 1)

    spans = intervals(by_group, differences, least=-1)
    bad, good = (by_group[:, 1, :2] > 0).sum(0) >= MIN_GROUPS
    spans = [span if enough else None for span, enough in zip(spans, (bad, good, bad and good), strict=True)]
    if np.isnan([first.scores, second.scores]).any() or np.isnan(before).any():
        before[2] = np.nan
    return tuple(
        MetricDifference(name=name, first=one, value=other, interval=span, clear=is_clear(span))
        for name, one, other, span in zip((*ERROR_RATES, AUROC), before.tolist(), after.tolist(), spans, strict=False)
        if not np.isnan(one)
    )
