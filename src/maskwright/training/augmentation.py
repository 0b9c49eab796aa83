"""The random numbers of augmentation, for many crops of two or three axes at once; and a user's own function.

Axes are in the order of an array. Each array has a row for each crop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment
from maskwright.schema.volume import NEAR_CUBIC

_CONTRAST_FRACTION = 0.7
_TINT_FRACTION = 0.3
"""Of the jitter's strength, how much each band shifts apart from the others."""
AugmentFunction = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[Any, Any]]
_MIN_RAW_LEVEL = 32
_MAX_NORMALISED_LEVEL = 8
"""An image that went in brighter than the first, and comes out as fractions below the second, was normalised."""


class Transforms(NamedTuple):
    linear: np.ndarray
    """[crops, axes, axes]: from a step in the crop to one in its source."""
    is_warped: np.ndarray
    """The other crops only move pixels, which stay as sharp as at prediction."""


def random_transforms(augment: Augment, crops: int, spacing: np.ndarray, rng: np.random.Generator) -> Transforms:
    """Rotation, zoom and mirroring. Only volumes have a `spacing`, and their slices are treated as images are."""
    is_warped = rng.random(crops) < augment.warp
    quarters = rng.uniform(0, 4, crops)
    if augment.turn:
        angles = np.where(is_warped, quarters, np.floor(quarters)) * np.pi / 2
    else:
        angles = is_warped * np.radians(augment.tilt) * (quarters / 2 - 1)
    zooms = np.exp(is_warped * rng.uniform(-augment.zoom, augment.zoom, crops))
    linear = _rotations(angles, (-2, -1), len(spacing) or 2)
    linear[:, -2:] *= zooms[:, None, None]
    linear[:, :, -1] *= _signs(augment.mirror, crops, rng)[:, None]
    if len(spacing):
        linear = _across_slices(Transforms(linear, is_warped), zooms, augment, spacing, rng)
    linear[~is_warped] = linear[~is_warped].round()
    return Transforms(linear, is_warped)


def _across_slices(
    in_plane: Transforms, zooms: np.ndarray, augment: Augment, spacing: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A stack with no right way up is also flipped. A warp of near-cubic voxels also zooms and tilts across slices."""
    linear, is_warped = in_plane
    linear[:, 0, 0] = np.where(is_warped, 1, _signs(augment.turn and augment.mirror, len(linear), rng))
    if spacing.max() <= NEAR_CUBIC * spacing.min():
        linear[:, 0, 0] *= zooms
        for plane in ((0, 1), (0, 2)):
            angles = is_warped * np.radians(augment.tilt) * rng.uniform(-1, 1, len(linear))
            linear = linear @ _rotations(angles, plane, 3)
    return np.where(is_warped[:, None, None], linear * spacing / spacing[:, None], linear)


def _rotations(angles: np.ndarray, plane: tuple[int, int], axes: int) -> np.ndarray:
    first, second = plane
    linear = np.tile(np.eye(axes), (len(angles), 1, 1))
    linear[:, first, first] = linear[:, second, second] = np.cos(angles)
    linear[:, first, second], linear[:, second, first] = np.sin(angles), -np.sin(angles)
    return linear


def _signs(may_flip: bool, crops: int, rng: np.random.Generator) -> np.ndarray:
    return np.where(may_flip & (rng.random(crops) < 0.5), -1, 1)


def random_jitter(
    strength: float, crops: int, mean: np.ndarray, std: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Gains [crops, 1] and offsets [crops, bands].

    They change the contrast about each band's `mean`, and the brightness and colour in units of its `std`.
    """
    gains = np.exp(_CONTRAST_FRACTION * strength * rng.normal(size=(crops, 1)))
    shifts = strength * std * (rng.normal(size=(crops, 1)) + _TINT_FRACTION * rng.normal(size=(crops, len(std))))
    return gains, mean * (1 - gains) + shifts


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
