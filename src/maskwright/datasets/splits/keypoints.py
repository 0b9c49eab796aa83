"""Whether two pictures show the same thing after any turn, flip, crop or noise: their keypoints must line up."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.rasters.images import read_image
from maskwright.rasters.raster import open_raster
from maskwright.rasters.volume_rasters import glimpse
from maskwright.schema.window import Window

_SIDE = 256
_MOST_SIDE_READ = 4096
"""Of a larger scene, only the middle is compared."""
_MOST_KEYPOINTS = 400
_LEAST_CONTRAST = 0.02
_MOST_DISTANCE_RATIO = 0.8
"""Lowe's test: a match counts if the second best is clearly worse."""
_MOST_MISFIT = 4.0
"""In pixels, of a match from where one turn, zoom and shift put it."""
_LEAST_MATCHES = 8
_MOST_ZOOM = 4.0


class Keypoints(NamedTuple):
    places: np.ndarray
    descriptors: np.ndarray | None


def small_grey(path: Path) -> np.ndarray:
    """uint8, of one size and with its contrast stretched, so that tiny and 16-bit pictures have keypoints too."""
    with open_raster(path) as file:
        image = glimpse(file)
        height, width = min(image.height, _MOST_SIDE_READ), min(image.width, _MOST_SIDE_READ)
        middle = Window((image.height - height) // 2, (image.width - width) // 2, height, width)
        pixels, missing = read_image(image, middle, range(min(3, image.bands - image.alpha)))
    colors = pixels[..., :3] if missing is None else np.where(missing[..., None], 0, pixels[..., :3])
    grey = colors.mean(2, dtype=np.float32)
    zoom = _SIDE / max(height, width)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    grey = cv2.resize(grey, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    low, high = np.percentile(grey, (0.5, 99.5))
    return ((grey - low) / max(high - low, 1e-20) * 255).clip(0, 255).astype(np.uint8)


def keypoints_line_up(grey: np.ndarray, other: np.ndarray) -> bool:
    """Takes two results of `small_grey`."""
    first = _keypoints(grey)
    return any(_consistent_matches(first, _keypoints(side)) >= _LEAST_MATCHES for side in (other, other[:, ::-1]))


def _keypoints(grey: np.ndarray) -> Keypoints:
    sift = cv2.SIFT.create(nfeatures=_MOST_KEYPOINTS, contrastThreshold=_LEAST_CONTRAST)
    points, descriptors = sift.detectAndCompute(np.ascontiguousarray(grey), None)
    return Keypoints(np.array([point.pt for point in points], np.float32), descriptors)


def _consistent_matches(first: Keypoints, second: Keypoints) -> int:
    """How many places in the pictures one turn, zoom and shift brings together."""
    if first.descriptors is None or second.descriptors is None or len(second.places) < _LEAST_MATCHES:
        return 0
    nearest = cv2.BFMatcher().knnMatch(first.descriptors, second.descriptors, k=2)
    matches = [best for best, runner_up in nearest if best.distance < _MOST_DISTANCE_RATIO * runner_up.distance]
    if len(matches) < _LEAST_MATCHES:
        return 0
    return _inliers(first, second, matches)


def _inliers(first: Keypoints, second: Keypoints, matches: Sequence[cv2.DMatch]) -> int:
    sources = first.places[[match.queryIdx for match in matches]]
    targets = second.places[[match.trainIdx for match in matches]]
    matrix, fits = cv2.estimateAffinePartial2D(sources, targets, ransacReprojThreshold=_MOST_MISFIT)
    if matrix is None or not 1 / _MOST_ZOOM < np.hypot(*matrix[0, :2]) < _MOST_ZOOM:
        return 0
    # One place can have a keypoint for each of several directions.
    return len(np.unique(targets[fits.ravel() > 0].round(), axis=0))
