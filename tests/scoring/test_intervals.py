"""Intervals by bootstrap."""

import numpy as np
import pytest
from simulation import coverage, images

from maskwright.schema.counts import ImageCounts
from maskwright.scoring.intervals import by_group, intervals, overall

pytestmark = pytest.mark.slow


def miou_interval(groups):
    return intervals(groups, overall)[0]


def test_intervals_hold_the_true_score_as_often_as_they_say():
    assert 0.92 <= coverage(30, 1.0, 300) <= 0.98


def test_copies_count_once_and_too_few_images_give_no_interval():
    counts = images(8, 0.5, np.random.default_rng(0)).astype(int).tolist()
    rows = [
        ImageCounts(name="", group=str(at), digest="", right=r, true=t, predicted=p)
        for at, (r, t, p) in enumerate(counts)
    ]
    assert miou_interval(by_group(rows * 5)) == pytest.approx(miou_interval(by_group(rows[::-1])))
    assert miou_interval(by_group(rows[:4] * 5)) is None


def test_many_images_are_pooled_without_changing_the_width(monkeypatch):
    groups = images(1000, 0.5, np.random.default_rng(0))
    pooled = np.ptp(miou_interval(groups))
    monkeypatch.setattr("maskwright.scoring.intervals._MAX_GROUPS", 1000)
    assert pooled == pytest.approx(np.ptp(miou_interval(groups)), rel=0.2)
