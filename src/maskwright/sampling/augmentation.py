"""Moving and relighting a crop. Points are (x, y), and count from the corners of pixels."""

from typing import NamedTuple

import cv2
import numpy as np

from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment

_CONTRAST_SHARE = 0.7
_TINT_SHARE = 0.3
"""Of the strength of `light`, how much each band shifts apart from the others."""
_BANDS_AT_ONCE = 4
"""OpenCV's limit."""


class Affine(NamedTuple):
    """From a crop's coordinates to its source's."""

    linear: np.ndarray
    origin: np.ndarray

    def matrix(self) -> np.ndarray:
        """For OpenCV, which counts from the centres of pixels."""
        return np.column_stack([self.linear, self.origin + self.linear @ [0.5, 0.5] - 0.5])


def random_pose(augment: Augment, rng: np.random.Generator) -> np.ndarray:
    """The linear part of an Affine. Without a warp, pixels are only moved, and stay as sharp as at prediction."""
    warp = rng.random() < augment.warp
    quarter_turns = rng.uniform(0, 4) if warp else rng.integers(4)
    tilt = np.radians(augment.tilt) * (quarter_turns / 2 - 1) if warp else 0.0
    angle = quarter_turns * np.pi / 2 if augment.turn else tilt
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = linear * np.exp(rng.uniform(-augment.zoom, augment.zoom)) if warp else linear.round()
    mirrored = augment.mirror and rng.random() < 0.5
    return linear * [-1, 1] if mirrored else linear


def warp_labels(labels: np.ndarray, affine: Affine, size: int) -> np.ndarray:
    """Outside the source there is no label."""
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST
    return cv2.warpAffine(labels, affine.matrix(), (size, size), flags=flags, borderValue=IGNORE)


def warp_bands(array: np.ndarray, affine: Affine, size: int) -> np.ndarray:
    """[size, size, bands], as uint8 if `array` is, and else float32. Outside, the source is reflected."""
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    dtype = array.dtype if array.dtype == np.uint8 else np.dtype(np.float32)
    matrix = affine.matrix()
    warped = []
    for first in range(0, array.shape[2], _BANDS_AT_ONCE):
        bands = np.ascontiguousarray(array[..., first : first + _BANDS_AT_ONCE], dtype)
        moved = cv2.warpAffine(bands, matrix, (size, size), flags=flags, borderMode=cv2.BORDER_REFLECT)
        warped.append(np.atleast_3d(moved))
    return warped[0] if len(warped) == 1 else np.concatenate(warped, 2)


def relight(
    pixels: np.ndarray, strength: float, mean: np.ndarray, std: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Change the contrast about each band's `mean`, and the brightness and colour in units of its `std`."""
    if not strength:
        return pixels
    gain = np.float32(np.exp(_CONTRAST_SHARE * strength * rng.normal()))
    shift = strength * std * (rng.normal() + _TINT_SHARE * rng.normal(size=len(std)))
    offset = (mean * (1 - gain) + shift).astype(np.float32)
    if pixels.dtype != np.uint8:
        return pixels * gain + offset
    table = (np.arange(256)[:, None] * gain + offset).round().clip(0, 255).astype(np.uint8)
    return cv2.LUT(pixels, table[None]).reshape(pixels.shape)
