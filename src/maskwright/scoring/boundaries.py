"""How well outlines match: boundary IoU, the 95th-percentile Hausdorff distance, and surface Dice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.schema.classes import IGNORE
from maskwright.schema.scores import Boundaries
from maskwright.schema.volume import Spacing, parse_spacing, voxel_spacing

MAX_PIXELS = 100_000_000
"""Outlines need both masks whole in memory."""
_BAND = 0.02
"""Boundary IoU looks at a band of this fraction of the image's diagonal."""
_DEFAULT_TOLERANCE_PIXELS = 2
_ROUNDING = 1e-9
"""A distance that equals the tolerance is within it, however it was rounded."""
_SQUARE = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class BoundaryMetrics:
    spacing: tuple[float, ...]
    """The height and width of a pixel, or the three sides of a voxel. Nothing if it was not given."""
    tolerance: float | None
    """For surface Dice, in the unit of the spacing."""

    @classmethod
    def from_flags(cls, spacing: str | float | Sequence[float] | None, tolerance: float | None) -> Self:
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise MaskwrightError("--tolerance is a distance of 0 or more, in the unit of --spacing.")
        sides = parse_spacing(spacing)
        return cls(sides * 2 if len(sides) == 1 else sides, tolerance)

    def for_volume(self, spacing: Spacing) -> Self:
        """With the spacing that it was read with."""
        voxel_spacing(self.spacing or None)
        return replace(self, spacing=spacing)

    def measure(self, predicted: np.ndarray, truth: np.ndarray, index: int) -> Boundaries:
        """Of one class, in whole masks of indices, flat or not. The rim of an unlabelled region is no outline."""
        from scipy.spatial import KDTree

        if len(self.spacing) > truth.ndim:
            raise MaskwrightError("--spacing with three sides is for volumes, and these masks are 2-D.")
        void = truth == IGNORE
        predicted, truth = (predicted == index) & ~void, truth == index
        if not predicted.any() and not truth.any():
            return Boundaries(boundary_iou=None, hd95=None, surface_dice=None)
        iou = _boundary_iou(predicted, truth, void) if truth.ndim == 2 else None

        spacing = self.spacing or (1.0, 1.0)
        predicted_outline, true_outline = (_outline(mask, void) * spacing for mask in (predicted, truth))
        if not len(predicted_outline) and not len(true_outline):
            return Boundaries(boundary_iou=iou, hd95=None, surface_dice=None)
        if not len(predicted_outline) or not len(true_outline):
            return Boundaries(boundary_iou=iou, hd95=None, surface_dice=0.0)

        to_truth, _ = KDTree(true_outline).query(predicted_outline)
        to_prediction, _ = KDTree(predicted_outline).query(true_outline)
        hd95 = max(np.percentile(to_truth, 95), np.percentile(to_prediction, 95))
        tolerance = _DEFAULT_TOLERANCE_PIXELS * min(spacing) if self.tolerance is None else self.tolerance
        is_close = np.concatenate([to_truth, to_prediction]) <= tolerance * (1 + _ROUNDING)
        return Boundaries(boundary_iou=iou, hd95=float(hd95), surface_dice=float(is_close.mean()))


def _outline(mask: np.ndarray, void: np.ndarray) -> np.ndarray:
    """The indices of the pixels or voxels that share a side with another class, or with the image's edge."""
    from scipy import ndimage

    return np.argwhere(mask & ~ndimage.binary_erosion(mask | void, mask=mask))


def _rim(mask: np.ndarray, void: np.ndarray, width: int) -> np.ndarray:
    """The pixels of `mask` within `width` of another class or of the image's edge."""
    inner = cv2.erode((mask | void).view(np.uint8), _SQUARE, iterations=width, borderValue=0)
    return mask & (inner == 0)


def _boundary_iou(predicted: np.ndarray, truth: np.ndarray, void: np.ndarray) -> float | None:
    width = max(1, round(_BAND * math.hypot(*truth.shape)))
    predicted_band = _rim(predicted, void, width)
    true_band = _rim(truth, void, width)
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
