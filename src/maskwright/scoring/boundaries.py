"""How well outlines match: boundary IoU, the 95th-percentile Hausdorff distance, and surface Dice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.schema.classes import IGNORE
from maskwright.schema.scores import Boundaries

MOST_PIXELS = 100_000_000
_BAND = 0.02
"""Boundary IoU looks at a band of this share of the image's diagonal."""
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_SQUARE = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class BoundaryMetrics:
    spacing: tuple[float, float]
    """The height and width of a pixel."""
    tolerance: float

    @classmethod
    def of(
        cls, wanted: bool, spacing: str | float | Sequence[float] | None, tolerance: float | None
    ) -> "BoundaryMetrics | None":
        """A spacing or a tolerance asks for boundary scores too."""
        if not wanted and spacing is None and tolerance is None:
            return None
        try:
            given = spacing.split(",") if isinstance(spacing, str) else np.atleast_1d(1 if spacing is None else spacing)
            sides = [float(side) for side in given]
        except ValueError:
            sides = []
        if len(sides) not in (1, 2) or not all(0 < side < math.inf for side in sides):
            raise MaskwrightError("--spacing is a pixel's size, such as 0.5, or its height and width, such as 0.5,0.8.")
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise MaskwrightError("--tolerance is a distance of 0 or more, in the unit of --spacing.")
        return cls((sides[0], sides[-1]), 2 * min(sides) if tolerance is None else tolerance)

    def measure(self, predicted: np.ndarray, truth: np.ndarray, classes: int) -> tuple[Boundaries, ...]:
        """By class, for whole masks of indices. The rim of an unlabelled region is no outline."""
        void = truth == IGNORE
        band = max(1, round(_BAND * math.hypot(*truth.shape)))
        return tuple(self._one((predicted == at) & ~void, truth == at, void, band) for at in range(classes))

    def _one(self, predicted: np.ndarray, truth: np.ndarray, void: np.ndarray, band: int) -> Boundaries:
        from scipy.spatial import KDTree

        def rim(mask: np.ndarray, kernel: np.ndarray, width: int) -> np.ndarray:
            inner = cv2.erode((mask | void).view(np.uint8), kernel, iterations=width, borderValue=0)
            return mask & (inner == 0)

        if not predicted.any() and not truth.any():
            return Boundaries(boundary_iou=None, hd95=None, surface_dice=None)
        first, second = (rim(mask, _SQUARE, band) for mask in (predicted, truth))
        iou = int((first & second).sum()) / union if (union := int((first | second).sum())) else None
        first, second = (np.argwhere(rim(mask, _CROSS, 1)) * self.spacing for mask in (predicted, truth))
        if not len(first) or not len(second):
            return Boundaries(boundary_iou=iou, hd95=None, surface_dice=0.0 if len(first) or len(second) else None)
        distances = KDTree(second).query(first)[0], KDTree(first).query(second)[0]
        return Boundaries(
            boundary_iou=iou,
            hd95=max(float(np.percentile(own, 95)) for own in distances),
            surface_dice=float(np.mean(np.concatenate(distances) <= self.tolerance * (1 + 1e-9))),
        )


def mean_boundaries(each: Sequence[Boundaries]) -> Boundaries:
    defined = {kind: [v for own in each if (v := getattr(own, kind)) is not None] for kind in Boundaries.model_fields}
    return Boundaries(**{kind: math.fsum(values) / len(values) if values else None for kind, values in defined.items()})
