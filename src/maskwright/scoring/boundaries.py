"""How well outlines match: boundary IoU, the 95th-percentile Hausdorff distance, and surface Dice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.schema.classes import IGNORE
from maskwright.schema.scores import Boundaries

MOST_PIXELS = 100_000_000
"""Outlines need both masks whole in memory."""
_BAND = 0.02
"""Boundary IoU looks at a band of this share of the image's diagonal."""
_DEFAULT_TOLERANCE_PIXELS = 2
_ROUNDING = 1e-9
"""A distance that equals the tolerance is within it, however it was rounded."""
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_SQUARE = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class BoundaryMetrics:
    spacing: tuple[float, float]
    """The height and width of a pixel."""
    tolerance: float
    """For surface Dice, in the unit of the spacing."""

    @classmethod
    def from_flags(cls, spacing: str | float | Sequence[float] | None, tolerance: float | None) -> Self:
        sides = _parse_spacing(1 if spacing is None else spacing)
        if tolerance is None:
            return cls(sides, _DEFAULT_TOLERANCE_PIXELS * min(sides))
        if not 0 <= tolerance < math.inf:
            raise MaskwrightError("--tolerance is a distance of 0 or more, in the unit of --spacing.")
        return cls(sides, tolerance)

    def measure(self, predicted: np.ndarray, truth: np.ndarray, classes: int) -> tuple[Boundaries, ...]:
        """By class, for whole masks of indices. The rim of an unlabelled region is no outline."""
        void = truth == IGNORE
        return tuple(
            self._measure_class((predicted == index) & ~void, truth == index, void) for index in range(classes)
        )

    def _measure_class(self, predicted: np.ndarray, truth: np.ndarray, void: np.ndarray) -> Boundaries:
        from scipy.spatial import KDTree

        if not predicted.any() and not truth.any():
            return Boundaries(boundary_iou=None, hd95=None, surface_dice=None)
        iou = _boundary_iou(predicted, truth, void)
        predicted_outline = np.argwhere(_rim(predicted, void, _CROSS, 1)) * self.spacing
        true_outline = np.argwhere(_rim(truth, void, _CROSS, 1)) * self.spacing
        if not len(predicted_outline) and not len(true_outline):
            return Boundaries(boundary_iou=iou, hd95=None, surface_dice=None)
        if not len(predicted_outline) or not len(true_outline):
            return Boundaries(boundary_iou=iou, hd95=None, surface_dice=0.0)

        to_truth, _ = KDTree(true_outline).query(predicted_outline)
        to_prediction, _ = KDTree(predicted_outline).query(true_outline)
        hd95 = max(np.percentile(to_truth, 95), np.percentile(to_prediction, 95))
        is_close = np.concatenate([to_truth, to_prediction]) <= self.tolerance * (1 + _ROUNDING)
        return Boundaries(boundary_iou=iou, hd95=float(hd95), surface_dice=float(is_close.mean()))


def _parse_spacing(spacing: str | float | Sequence[float]) -> tuple[float, float]:
    """`0.5` is (0.5, 0.5), and `"0.5,0.8"` is (0.5, 0.8)."""
    try:
        given = spacing.split(",") if isinstance(spacing, str) else np.atleast_1d(spacing)
        sides = [float(side) for side in given]
    except ValueError:
        sides = []
    if len(sides) not in (1, 2) or not all(0 < side < math.inf for side in sides):
        raise MaskwrightError("--spacing is a pixel's size, such as 0.5, or its height and width, such as 0.5,0.8.")
    return sides[0], sides[-1]


def _rim(mask: np.ndarray, void: np.ndarray, kernel: np.ndarray, width: int) -> np.ndarray:
    """The pixels of `mask` within `width` of another class or of the image's edge."""
    inner = cv2.erode((mask | void).view(np.uint8), kernel, iterations=width, borderValue=0)
    return mask & (inner == 0)


def _boundary_iou(predicted: np.ndarray, truth: np.ndarray, void: np.ndarray) -> float | None:
    width = max(1, round(_BAND * math.hypot(*truth.shape)))
    predicted_band = _rim(predicted, void, _SQUARE, width)
    true_band = _rim(truth, void, _SQUARE, width)
    union = int((predicted_band | true_band).sum())
    intersection = int((predicted_band & true_band).sum())
    return intersection / union if union else None


def mean_boundaries(images: Sequence[Boundaries]) -> Boundaries:
    """Each score's mean over the images where it is defined."""
    means = {}
    for metric in Boundaries.model_fields:
        values = [getattr(image, metric) for image in images]
        defined = [value for value in values if value is not None]
        means[metric] = math.fsum(defined) / len(defined) if defined else None
    return Boundaries(**means)
