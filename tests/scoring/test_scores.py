"""Intervals, and scores of outlines."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from simulation import coverage, images

from maskwright import MaskwrightError
from maskwright.schema.scores import ImageCounts
from maskwright.scoring.boundaries import BoundaryMetrics
from maskwright.scoring.intervals import by_group, intervals, overall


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
    assert miou_interval(by_group(rows * 5)[:, 0]) == pytest.approx(miou_interval(by_group(rows[::-1])[:, 0]))
    assert miou_interval(by_group(rows[:4] * 5)[:, 0]) is None


def test_many_images_are_pooled_without_changing_the_width(monkeypatch):
    groups = images(1000, 0.5, np.random.default_rng(0))
    pooled = np.ptp(miou_interval(groups))
    monkeypatch.setattr("maskwright.scoring.intervals._MOST_GROUPS", 1000)
    assert pooled == pytest.approx(np.ptp(miou_interval(groups)), rel=0.2)


def patches(seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, 60, 80)), (0, 4, 4)).argmax(0)


@pytest.mark.parametrize("spacing", [(1.0, 1.0), (0.5, 1.7)])
def test_surface_scores_equal_monais(spacing):
    from monai.metrics import compute_hausdorff_distance, compute_surface_dice

    for seed in range(3):
        truth, predicted = patches(seed), np.roll(patches(seed), 3, 1) if seed else patches(9)
        ours = BoundaryMetrics(spacing, 2.2).measure(predicted, truth, 3)
        both = [torch.eye(3)[mask].permute(2, 0, 1)[None] for mask in (predicted, truth)]
        distances = compute_hausdorff_distance(*both, True, percentile=95, spacing=spacing)[0]
        np.testing.assert_allclose([own.hd95 for own in ours], distances, rtol=1e-5)
        np.testing.assert_allclose(
            [own.surface_dice for own in ours],
            compute_surface_dice(*both, [2.2] * 3, True, spacing=spacing)[0],
            rtol=1e-5,
        )


def test_boundary_iou_compares_the_bands_inside_each_outline():
    truth, predicted = patches(0), np.roll(patches(0), 2, 0)
    bands = [
        (mask == 1) & (ndimage.distance_transform_cdt(np.pad(mask == 1, 1))[1:-1, 1:-1] <= 2)
        for mask in (truth, predicted)
    ]
    expected = (bands[0] & bands[1]).sum() / (bands[0] | bands[1]).sum()
    assert BoundaryMetrics((1, 1), 1).measure(predicted, truth, 3)[1].boundary_iou == expected


def test_missed_and_absent_classes_and_unlabelled_pixels():
    truth, predicted = np.zeros((2, 20, 20), np.int16)
    truth[5:9, 5:9], truth[12:16, 12:16], predicted[13:15, 13:15] = 1, -1, 2
    _, missed, absent = BoundaryMetrics((1, 1), 1).measure(predicted, truth, 3)
    assert (missed.hd95, missed.surface_dice, missed.boundary_iou, absent.surface_dice) == (None, 0, 0, None)
    with pytest.raises(MaskwrightError, match="--spacing"):
        BoundaryMetrics.from_flags("0,5mm", None)
