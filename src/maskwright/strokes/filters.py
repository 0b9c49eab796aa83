"""What each pixel and its near surroundings look like. Tokens are too coarse for that."""

import cv2
import numpy as np

_SCALES = (0.8, 1.6, 3.2, 6.4)
"""Of the Gaussians, in pixels."""
_SURROUNDINGS = 16.0
_COLORS = 3
_MOST_BANDS = 24
_LEAST_CONTRAST = 0.02
_FAINT = 0.05
"""In standard deviations of a band. Responses above this count by their logarithm."""


def _few_bands(pixels: np.ndarray, most: int = _COLORS) -> np.ndarray:
    """Neighbouring bands are averaged, until there are at most so many."""
    if pixels.shape[2] <= most:
        return pixels
    return np.stack([group.mean(2) for group in np.array_split(pixels, most, axis=2)], 2)


def filter_bank(pixels: np.ndarray) -> np.ndarray:
    """float32 [filters, height, width] from normalised [height, width, bands]."""
    found = []
    for band in np.moveaxis(_few_bands(pixels, _MOST_BANDS), 2, 0):
        found += [band, *(_blurred(band, scale) for scale in _SCALES[::2])]
    for band in np.moveaxis(_few_bands(pixels), 2, 0):
        found += _local_contrasts(band)
    grey = pixels.mean(2)
    for scale in _SCALES:
        found += [np.arcsinh(response / _FAINT) for response in _slope_and_curvatures(grey, scale)]
    return np.stack(found)


def _blurred(band: np.ndarray, scale: float) -> np.ndarray:
    return cv2.GaussianBlur(np.ascontiguousarray(band), (0, 0), scale)


def _local_contrasts(band: np.ndarray) -> list[np.ndarray]:
    """They are the same in a dim image as in a bright one."""
    around = _blurred(band, _SURROUNDINGS)
    spread = np.sqrt(_blurred((band - around) ** 2, _SURROUNDINGS)) + _LEAST_CONTRAST
    return [np.log(spread), *((_blurred(band, scale) - around) / spread for scale in _SCALES[:3])]


def _slope_and_curvatures(band: np.ndarray, scale: float) -> list[np.ndarray]:
    """The length of the gradient, and both eigenvalues of the Hessian."""
    smooth = _blurred(band, scale)

    def derivative(across: int, down: int) -> np.ndarray:
        order = across + down
        return cv2.Sobel(smooth, cv2.CV_32F, across, down, scale=scale**order / 2 ** (4 - order))

    xx, yy, xy = derivative(2, 0), derivative(0, 2), derivative(1, 1)
    mean, radius = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    return [np.hypot(derivative(1, 0), derivative(0, 1)), mean + radius, mean - radius]
