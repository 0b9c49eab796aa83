"""Outlier exposure: training images are corrupted, and for each corruption a logistic regression learns to tell them apart.

That finds the direction in which a corruption moves this set's statistics, even where its images vary more in others.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.inference.familiarity import BLUR, SCALE, VALUES, Plane
from maskwright.schema.model_config import Shift, ShiftDetector
from maskwright.schema.window import Window, blocks, max_tile
from maskwright.support.arrays import sigmoid

_L2 = 0.1
_SHRINKAGE = 0.05
_MIN_SPREAD = 0.03
_NEWTON_STEPS = 12
_THRESHOLD = 2.0
"""The logit above which an image is named. Chosen by cross-validation, for 2% of false alarms."""


def _changed(plane: Plane, change: Callable[[np.ndarray], np.ndarray]) -> Plane:
    """Bytes are rounded and saturate, as a camera's would."""

    def read(window: Window) -> np.ndarray:
        pixels = plane.read(window)
        changed = change(pixels.astype(np.float32))
        return changed.round().clip(0, 255) if pixels.dtype == np.uint8 else changed

    return plane._replace(read=read)


def _by_band(change: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda pixels: np.dstack([change(band) for band in np.moveaxis(pixels, 2, 0)])


def _blurred(plane: Plane, sigma: float, std: np.ndarray) -> Plane:
    return _changed(plane, _by_band(lambda band: cv2.GaussianBlur(band, (0, 0), sigma)))


def _with_gain(plane: Plane, gain: float, std: np.ndarray) -> Plane:
    return _changed(plane, lambda pixels: pixels * gain)


def _with_offset(plane: Plane, deviations: float, std: np.ndarray) -> Plane:
    return _changed(plane, lambda pixels: pixels + deviations * std.astype(np.float32))


def _desaturated(plane: Plane, _: float, std: np.ndarray) -> Plane:
    weights = np.full((len(std), len(std)), 1 / len(std), np.float32)
    return _changed(plane, lambda pixels: (pixels.reshape(-1, len(std)) @ weights).reshape(pixels.shape))


def _shrunk(plane: Plane, factor: float, std: np.ndarray) -> Plane:
    step = min(round(factor), *plane.size)
    shrink = _by_band(lambda band: cv2.resize(band, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA))
    read_shrunk = _changed(plane, shrink).read

    def read(window: Window) -> np.ndarray:
        pixels = np.empty((window.height, window.width, len(std)), np.float32)
        for block in blocks(window.height, window.width, max(1, max_tile(0, len(std)) // step)):
            pixels[block.slices] = read_shrunk(Window(*(step * one for one in block.inside(window))))
        return pixels

    return Plane(read, (plane.size[0] // step, plane.size[1] // step))


def _enlarged(plane: Plane, zoom: float, std: np.ndarray) -> Plane:
    """Each window about its own centre."""

    def enlarge(band: np.ndarray) -> np.ndarray:
        about_centre = cv2.getRotationMatrix2D((band.shape[1] / 2, band.shape[0] / 2), 0, zoom)
        return cv2.warpAffine(band, about_centre, band.shape[::-1], borderMode=cv2.BORDER_REPLICATE)

    return _changed(plane, _by_band(enlarge))


class Corruption(NamedTuple):
    reason: Shift
    change: Callable[[Plane, float, np.ndarray], Plane]
    mildest: float
    strongest: float

    def apply(self, plane: Plane, severity: float, std: np.ndarray) -> Plane:
        """`severity` runs from 0 to 1."""
        return self.change(plane, self.mildest * math.pow(self.strongest / self.mildest, severity), std)


CORRUPTIONS = (
    Corruption(BLUR, _blurred, 1.8, 4),
    Corruption(VALUES, _with_gain, 0.5, 0.25),
    Corruption(VALUES, _with_gain, 2, 4),
    Corruption(VALUES, _with_offset, 0.7, 2),
    Corruption(VALUES, _desaturated, 1, 1),
    Corruption(BLUR, _enlarged, 2.5, 4),
    Corruption(SCALE, _shrunk, 2.6, 5),
)


def fit_detector(reason: Shift, clean: np.ndarray, corrupted: np.ndarray) -> ShiftDetector:
    """From descriptions. The penalty is on the spread of the logits, so it does not depend on the statistics' units."""
    points, is_corrupted = np.vstack([clean, corrupted]), np.repeat([0, 1], [len(clean), len(corrupted)])
    centre, covariance = points.mean(0), np.cov(points.T)
    covariance += np.diag(_SHRINKAGE * covariance.diagonal() + _MIN_SPREAD**2)
    inputs, penalty = np.c_[points - centre, np.ones(len(points))], np.pad(_L2 * covariance, (0, 1))
    weights = np.zeros(len(penalty))
    for _ in range(_NEWTON_STEPS):
        likely = sigmoid(inputs @ weights)
        hessian = inputs.T * (likely * (1 - likely)) @ inputs + penalty
        weights += np.linalg.solve(hessian, inputs.T @ (is_corrupted - likely) - penalty @ weights)
    slopes = weights[:-1].round(4)
    return ShiftDetector(
        reason=reason, weights=tuple(slopes), bias=round(weights[-1] - centre @ slopes - _THRESHOLD, 4)
    )
