"""The distance map of instances: how far each pixel is from its instance's edge. A watershed splits them where it dips."""

import cv2
import numpy as np

from maskwright.schema.volume import Spacing

LEVELS = 255
"""A distance map is uint8, where this is an instance's middle."""
_MAX_DISTANCE = 16.0
"""In pixels. A network cannot tell how much further an edge is."""
_MIDDLE = 0.75
"""Of an instance's largest distance from its edge. All beyond is level, so that a long instance has no dips along it."""


def depths_of(numbers: np.ndarray, spacing: Spacing | None = None) -> np.ndarray:
    """Each instance rises from its edge to LEVELS, whatever its size. The border of the image is no edge."""
    from scipy import ndimage

    levels = np.zeros(numbers.shape, np.uint8)
    numbers = numbers.clip(min=0)
    places = np.searchsorted(np.union1d(numbers, 0), numbers)  # Colours are numbers of up to 16 million.
    for place, box in enumerate(ndimage.find_objects(places), 1):
        with_rim = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
        inside = places[with_rim] == place
        distances = _distances(inside, spacing)[inside].clip(max=_MAX_DISTANCE)
        levels[with_rim][inside] = np.round(LEVELS * (distances / (_MIDDLE * distances.max())).clip(max=1))
    return levels


def _distances(inside: np.ndarray, spacing: Spacing | None) -> np.ndarray:
    from scipy import ndimage

    if inside.all():
        return np.full(inside.shape, _MAX_DISTANCE)
    if spacing is None:
        return cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return ndimage.distance_transform_edt(inside, np.divide(spacing, min(spacing)))
