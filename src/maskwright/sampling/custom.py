"""A user's own augmentation, with checks that keep its mistakes out of the labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.schema.classes import IGNORE

AugmentFunction = Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[Any, Any]]
_LEAST_RAW_LEVEL = 32
_MOST_NORMALISED_LEVEL = 8
"""An image that went in brighter than the first, and comes out as fractions below the second, was normalised."""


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
    is_small = 0 < np.abs(np.nan_to_num(image)).max() < _MOST_NORMALISED_LEVEL
    return bool(is_small and np.nan_to_num(before).mean() > _LEAST_RAW_LEVEL)


def _fitted(image: np.ndarray, mask: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The middle of a larger result. A smaller one gets a rim without labels."""
    lacking = [max(wanted - side, 0) for side, wanted in zip(mask.shape, size, strict=True)]
    if any(lacking):
        rim = [(pixels // 2, pixels - pixels // 2) for pixels in lacking]
        image, mask = np.pad(image, [*rim, (0, 0)], "symmetric"), np.pad(mask, rim, constant_values=IGNORE)
    starts = [(side - wanted) // 2 for side, wanted in zip(mask.shape, size, strict=True)]
    middle = tuple(slice(start, start + wanted) for start, wanted in zip(starts, size, strict=True))
    return np.ascontiguousarray(image[middle]), np.ascontiguousarray(mask[middle])
