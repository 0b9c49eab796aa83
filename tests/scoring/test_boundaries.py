"""Scores of outlines."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from maskwright import MaskwrightError
from maskwright.scoring.boundaries import BoundaryMetrics


def patches(seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, 60, 80)), (0, 4, 4)).argmax(0)


@pytest.mark.parametrize("spacing", [(1.0, 1.0), (0.5, 1.7)])
def test_surface_scores_equal_monais(spacing):
    from monai.metrics import compute_hausdorff_distance, compute_surface_dice

    for seed in range(3):
        truth, predicted = patches(seed), np.roll(patches(seed), 3, 1) if seed else patches(9)
        ours = [BoundaryMetrics(spacing, 2.2).measure(predicted, truth, index) for index in range(3)]
        both = [torch.eye(3)[mask].permute(2, 0, 1)[None] for mask in (predicted, truth)]
        distances = compute_hausdorff_distance(*both, True, percentile=95, spacing=spacing)[0]
        np.testing.assert_allclose([item.hd95 for item in ours], distances, rtol=1e-5)
        np.testing.assert_allclose(
            [item.surface_dice for item in ours],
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
    assert BoundaryMetrics((1, 1), 1).measure(predicted, truth, 1).boundary_iou == expected


def test_missed_and_absent_classes_and_unlabelled_pixels():
    truth, predicted = np.zeros((2, 20, 20), np.int16)
    truth[5:9, 5:9], truth[12:16, 12:16], predicted[13:15, 13:15] = 1, -1, 2
    missed, absent = (BoundaryMetrics((1, 1), 1).measure(predicted, truth, index) for index in (1, 2))
    assert missed.hd95 is None
    assert missed.surface_dice == 0
    assert missed.boundary_iou == 0
    assert absent.surface_dice is None
    with pytest.raises(MaskwrightError, match="--spacing"):
        BoundaryMetrics.from_flags("0,5mm", None)
