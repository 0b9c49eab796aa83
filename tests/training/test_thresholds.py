"""The thresholds and the temperature of overlapping classes."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve

from maskwright.schema.classes import Class, Classes
from maskwright.training.thresholds import LogitHistogram

CLASSES = Classes(
    items=tuple(Class(name=name, value=at, color="#808080") for at, name in enumerate("ab", 1)),
    table={},
    combinations=((), (0,), (1,), (0, 1)),
)


def histogram_of(logits, truth, cases=4):
    labels = (truth[0] + 2 * truth[1]).astype(np.int16)
    histogram = LogitHistogram(CLASSES, cases)
    for case, (own, part) in enumerate(zip(np.split(logits, cases, 1), np.split(labels, cases), strict=True)):
        # Pixels without a label, whose logits would mislead.
        own, part = np.concatenate([own, np.full(own.shape, 9)], 1), np.append(part, np.full(len(part), -1))
        histogram.add_tile(case, [SimpleNamespace(box=..., logits=lambda own=own: own)], part)
    return histogram


@pytest.fixture
def calibrated():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(2, 40_000)) - 2
    return logits, rng.random(logits.shape) < 1 / (1 + np.exp(-logits))


def test_each_class_gets_about_the_best_dice_that_any_threshold_gives(calibrated):
    logits, truth = calibrated
    logits = logits + np.array([[1.5], [-0.7]])
    thresholds = histogram_of(logits, truth).thresholds(1.0)
    assert thresholds[1] < 0.4 < 0.6 < thresholds[0]
    for own, true, threshold in zip(logits, truth, thresholds, strict=True):
        precision, recall, _ = precision_recall_curve(true, own)
        found = 1 / (1 + np.exp(-own)) >= threshold
        best = np.max(2 * precision * recall / (precision + recall + 1e-9))
        assert 2 * (found & true).sum() / (found.sum() + true.sum()) > best - 0.006


def test_one_case_or_cases_that_disagree_leave_a_half(calibrated):
    logits, truth = calibrated
    assert histogram_of(logits + 1.5, truth, cases=1).thresholds(1.0) == (0.5, 0.5)
    shifts = np.repeat([2.5, 0.5], len(logits[0]) // 2)
    assert histogram_of(logits + shifts, truth, cases=2).thresholds(1.0) == (0.5, 0.5)


def test_the_temperature_undoes_overconfidence(calibrated):
    logits, truth = calibrated
    assert histogram_of(2 * logits, truth).temperature() == pytest.approx(2, rel=0.07)
