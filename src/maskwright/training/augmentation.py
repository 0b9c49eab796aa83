"""Augmenting crops of two or three axes: random affines and their kernels, colour jitter, and a user's own function.

Axes are in the order of an array. Points count from the corners of pixels.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.errors import MaskwrightError
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment
from maskwright.schema.volume import NEAR_CUBIC

_CONTRAST_FRACTION = 0.7
_TINT_FRACTION = 0.3
"""Of the jitter's strength, how much each band shifts apart from the others."""
_BANDS_AT_ONCE = 4
"""OpenCV's limit."""
_BYTE_VALUES = np.arange(256.0)
_CENTRED_CUBE_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
AugmentFunction = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[Any, Any]]
_MIN_RAW_LEVEL = 32
_MAX_NORMALISED_LEVEL = 8
"""An image that went in brighter than the first, and comes out as fractions below the second, was normalised."""


class Affine(NamedTuple):
    """From a crop's coordinates to its source's."""

    linear: np.ndarray
    origin: np.ndarray


def random_affine(
    augment: Augment, centre: np.ndarray, size: np.ndarray, spacing: np.ndarray, rng: np.random.Generator
) -> Affine:
    """For a crop of this `size` around `centre`. The slices of a volume are rotated and mirrored as images are."""
    linear = _random_in_plane(augment, rng)
    if len(size) == 2:
        return Affine(linear, (centre - linear @ size / 2).round())
    linear = _with_slice_axis(linear, augment, spacing, rng)
    return Affine(linear, centre - linear @ size / 2)


def _random_in_plane(augment: Augment, rng: np.random.Generator) -> np.ndarray:
    """Rotation, zoom and mirroring. Without a warp, pixels are only moved, and stay as sharp as at prediction."""
    warp = rng.random() < augment.warp
    quarters = rng.uniform(0, 4) if warp else rng.integers(4)
    tilt = np.radians(augment.tilt) * (quarters / 2 - 1) if warp else 0.0
    linear = _rotation(quarters * np.pi / 2 if augment.turn else tilt).T
    linear = linear * np.exp(rng.uniform(-augment.zoom, augment.zoom)) if warp else linear.round()
    mirrored = augment.mirror and rng.random() < 0.5
    return linear * [1, -1] if mirrored else linear


def _with_slice_axis(
    in_plane: np.ndarray, augment: Augment, spacing: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A stack with no right way up is also flipped. A warp of near-cubic voxels also zooms and tilts across slices."""
    linear = np.eye(3)
    linear[1:, 1:] = in_plane
    if np.array_equal(in_plane, in_plane.round()):
        if augment.turn and augment.mirror and rng.random() < 0.5:
            linear[0, 0] = -1
    elif spacing.max() <= NEAR_CUBIC * spacing.min():
        linear[0, 0] = np.sqrt(abs(np.linalg.det(in_plane)))
        for plane in ((0, 1), (0, 2)):
            tilt = np.eye(3)
            tilt[np.ix_(plane, plane)] = _rotation(np.radians(augment.tilt) * rng.uniform(-1, 1))
            linear = linear @ tilt
    return linear * spacing / spacing[:, None]


def _rotation(angle: float) -> np.ndarray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin], [sin, cos]])


def color_jitter(
    pixels: np.ndarray, strength: float, mean: np.ndarray, std: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Change the contrast about each band's `mean`, and the brightness and colour in units of its `std`."""
    if not strength:
        return pixels
    gain = np.float32(np.exp(_CONTRAST_FRACTION * strength * rng.normal()))
    shift = strength * std * (rng.normal() + _TINT_FRACTION * rng.normal(size=len(std)))
    offset = (mean * (1 - gain) + shift).astype(np.float32)
    if pixels.dtype != np.uint8:  # By whole rows, since NumPy crawls along a few bands.
        rows = pixels.reshape(*pixels.shape[:-2], -1)
        return (rows * gain + np.tile(offset, pixels.shape[-2])).reshape(pixels.shape)
    table = (_BYTE_VALUES * gain + offset[:, None]).round().clip(0, 255).astype(np.uint8)
    return cv2.LUT(pixels, table.T[None]).reshape(pixels.shape)


class PlaneKernel:
    """Resamples one crop from 2-D arrays of the shape `extent`, with OpenCV."""

    def __init__(self, affine: Affine, size: np.ndarray, extent: np.ndarray) -> None:
        height, width = size.tolist()
        touched, matrix = [], []
        # In Python's own numbers: on so few, NumPy takes as long as the resampling.
        for (down, across), origin, side in zip(*(one.tolist() for one in (*affine, extent)), strict=True):
            reaches = 0, down * height, across * width, down * height + across * width
            low = min(max(int(origin + min(reaches)) - 2, 0), side - 1)
            touched.append(slice(low, max(int(origin + max(reaches)) + 3, low + 1)))
            # OpenCV counts from the centres of pixels, and lists the columns first.
            matrix.append((across, down, origin - low + (down + across) / 2 - 0.5))
        self._touched = tuple(touched)
        """With a rim for interpolation."""
        self._matrix, self._size = np.array(matrix[::-1]), (width, height)

    def bands(self, array: np.ndarray) -> np.ndarray:
        """Interpolated, as uint8 if `array` is, and else float32. Outside, the source is reflected."""
        part = array[self._touched]
        if part.dtype == np.float16:  # torch widens it many times as fast as NumPy does.
            part = torch.from_numpy(part).float().numpy()
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        dtype = part.dtype if part.dtype == np.uint8 else np.dtype(np.float32)
        warped = []
        for first in range(0, part.shape[2], _BANDS_AT_ONCE):
            bands = np.asarray(part[..., first : first + _BANDS_AT_ONCE], dtype)
            moved = cv2.warpAffine(bands, self._matrix, self._size, flags=flags, borderMode=cv2.BORDER_REFLECT)
            warped.append(moved.reshape(*moved.shape[:2], -1))
        return warped[0] if len(warped) == 1 else np.concatenate(warped, 2)

    def labels(self, labels: np.ndarray) -> np.ndarray:
        """By nearest neighbour. Outside the source there is no label."""
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST
        return cv2.warpAffine(labels[self._touched], self._matrix, self._size, flags=flags, borderValue=IGNORE)


class VolumeKernel:
    """Resamples one crop from 3-D arrays of the shape `extent`, with torch. It is placed to the nearest voxel."""

    def __init__(self, affine: Affine, size: np.ndarray, extent: np.ndarray) -> None:
        linear = affine.linear
        centre = affine.origin + linear @ size / 2
        self._flipped = tuple(np.flatnonzero(linear.diagonal() < 0).tolist())
        self._grid = None
        if not np.array_equal(np.abs(linear), np.eye(3)):  # A crop that is at most flipped is only copied.
            reach = np.ceil(np.abs(_CENTRED_CUBE_CORNERS * size @ linear.T).max(0)).astype(int) + 1
            self._grid = _sampling_grid(linear / reach[:, None], size)
            centre, size = centre.round(), 2 * reach
        self._box = size.tolist()
        """The shape of all that the crop touches, inside the source or not."""
        start = (centre - size / 2).round().astype(int)
        low, high = start.clip(0, extent), (start + size).clip(0, extent)
        self._in_source, self._in_box = tuple(map(slice, low, high)), tuple(map(slice, low - start, high - start))

    def bands(self, array: np.ndarray) -> np.ndarray:
        """Interpolated, as uint8 if `array` is, and else float32. Outside the source it is 0."""
        box = torch.zeros(*self._box, array.shape[3])
        box[self._in_box] = torch.from_numpy(array[self._in_source].copy())
        moved = self._moved(box.numpy(), "bilinear")
        return moved.astype(np.uint8) if array.dtype == np.uint8 else moved

    def labels(self, labels: np.ndarray) -> np.ndarray:
        """By nearest neighbour. Outside the source there is no label."""
        box = np.full(self._box, IGNORE, np.int16)
        box[self._in_box] = labels[self._in_source]
        return self._moved(box[..., None], "nearest")[..., 0].astype(np.int16, copy=False)

    def _moved(self, box: np.ndarray, mode: str) -> np.ndarray:
        if self._grid is None:
            return np.flip(box, self._flipped)
        channels_first = torch.from_numpy(box).float().movedim(3, 0)[None]
        return F.grid_sample(channels_first, self._grid, mode, align_corners=False)[0].movedim(0, 3).numpy()


def _sampling_grid(linear: np.ndarray, size: np.ndarray) -> Tensor:
    """For `grid_sample`, which counts from -1 to 1 over each side, and lists the columns first."""
    steps = torch.tensor(linear[::-1].T.copy(), dtype=torch.float32)
    slices, rows, columns = (
        (torch.arange(side)[:, None] + 0.5 - side / 2) * step for side, step in zip(size, steps, strict=True)
    )
    return (slices[:, None, None] + rows[:, None] + columns)[None]


class CustomAugment:
    def __init__(self, function: AugmentFunction, classes: int) -> None:
        self._function = function
        self._classes = classes

    def __call__(
        self, pixels: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pixels and labels of the size and type that went in."""
        result = self._function(pixels.copy(), labels.copy(), rng)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise _mistake(f"returned a {type(result).__name__}. Return (image, mask).")
        image, mask = np.asarray(result[0]), np.asarray(result[1])
        if image.ndim < pixels.ndim:
            image = image[..., None]
        if image.shape != (*mask.shape, pixels.shape[-1]) or mask.ndim != labels.ndim or not mask.size:
            sides = "height, width" if labels.ndim == 2 else "slices, height, width"
            raise _mistake(
                f"returned an image of shape {image.shape} and a mask of {mask.shape}. "
                f"Return [{sides}, {pixels.shape[-1]}] and [{sides}]."
            )
        return _fitted(_like(image, pixels), self._checked(mask, labels), labels.shape)

    def _checked(self, mask: np.ndarray, before: np.ndarray) -> np.ndarray:
        if mask.dtype.kind not in "biu" and not np.array_equal(mask, mask.round()):
            raise _mistake("returned a mask with fractions. Resample masks by nearest neighbour.")
        if mask.min() < IGNORE or mask.max() >= self._classes:
            stray = mask.min() if mask.min() < IGNORE else mask.max()
            raise _mistake(f"returned a mask that holds {stray}. Use 0 to {self._classes - 1}, and -1 for no label.")
        return mask.astype(before.dtype)


def _mistake(text: str) -> MaskwrightError:
    return MaskwrightError(f"Your augment function {text}")


def _like(image: np.ndarray, before: np.ndarray) -> np.ndarray:
    if image.dtype.kind == "f" and _was_normalised(image, before):
        raise _mistake("returned a normalised image. Keep the scale of its values: the model normalises them itself.")
    if before.dtype == np.uint8 and image.dtype != np.uint8:
        image = image.round().clip(0, 255)
    return image.astype(before.dtype, copy=False)


def _was_normalised(image: np.ndarray, before: np.ndarray) -> bool:
    is_small = 0 < np.abs(np.nan_to_num(image)).max() < _MAX_NORMALISED_LEVEL
    return bool(is_small and np.nan_to_num(before).mean() > _MIN_RAW_LEVEL)


def _fitted(image: np.ndarray, mask: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The middle of a larger result. A smaller one gets a rim without labels."""
    lacking = [max(wanted - side, 0) for side, wanted in zip(mask.shape, size, strict=True)]
    if any(lacking):
        rim = [(pixels // 2, pixels - pixels // 2) for pixels in lacking]
        image, mask = np.pad(image, [*rim, (0, 0)], "symmetric"), np.pad(mask, rim, constant_values=IGNORE)
    starts = [(side - wanted) // 2 for side, wanted in zip(mask.shape, size, strict=True)]
    middle = tuple(slice(start, start + wanted) for start, wanted in zip(starts, size, strict=True))
    return np.ascontiguousarray(image[middle]), np.ascontiguousarray(mask[middle])
