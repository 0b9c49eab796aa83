"""A small image of a volume: three cuts through its labels, seen from below, from the front and from the side."""

import math

import cv2
import numpy as np

from maskwright.schema.classes import IGNORE
from maskwright.schema.volume import Shape3, Spacing
from maskwright.schema.window import Window

_MOST_SIDE = 256
"""In voxels, of what is kept."""
_GAP = 4
_RANGE_PERCENT = 1
_MOST_SAMPLED = 1 << 18


class ThreePlanes:
    """Collects every n-th voxel of some layers. `photo` has raw values, and the others have class indices."""

    def __init__(self, shape: Shape3, spacing: Spacing, background: int, side: int) -> None:
        self._shape, self._background, self._side = shape, background, side
        self._extent = np.multiply(shape, spacing)
        self._strides = [math.ceil(size / _MOST_SIDE) for size in shape]
        self._kept: dict[str, np.ndarray] = {}

    def add(self, window: Window, **layers: np.ndarray) -> None:
        """`window` counts the rows of all slices, one below the other."""
        slices, rows = np.divmod(np.arange(window.top, window.top + window.height), self._shape[1])
        columns = np.arange(window.left, window.left + window.width)
        between_slices, between_rows, between_columns = self._strides
        down = np.flatnonzero((slices % between_slices == 0) & (rows % between_rows == 0))[:, None]
        across = np.flatnonzero(columns % between_columns == 0)
        place = slices[down] // between_slices, rows[down] // between_rows, columns[across] // between_columns

        for name, layer in layers.items():
            if name not in self._kept:
                self._kept[name] = np.zeros(-(-np.array(self._shape) // self._strides), layer.dtype)
            self._kept[name][place] = layer[down, across]

    @property
    def layers(self) -> dict[str, np.ndarray]:
        """As an image's: `photo` in RGB."""
        labels = dict(self._kept)
        values = np.nan_to_num(labels.pop("photo").astype(np.float32))
        inside = np.logical_or.reduce([(one != self._background) & (one != IGNORE) for one in labels.values()])
        cuts = _through_most_of(inside)

        low, high = _shown_range(values, inside)
        grey = (self._mosaic(values, cuts, cv2.INTER_LINEAR, gap=high) - low) / max(high - low, 1e-20)
        photo = np.repeat((255 * grey).clip(0, 255).astype(np.uint8)[..., None], 3, 2)
        return {"photo": photo} | {
            name: self._mosaic(one, cuts, cv2.INTER_NEAREST_EXACT, IGNORE) for name, one in labels.items()
        }

    def _mosaic(self, layer: np.ndarray, cuts: list[int], interpolation: int, gap: float) -> np.ndarray:
        """To one scale, with the head up: the first plane above the second, and the third beside that."""
        tall, deep, wide = self._extent
        zoom = (self._side - _GAP) / max(wide + deep, deep + tall)
        tall, deep, wide = np.maximum(1, self._extent * zoom).astype(int).tolist()

        def plane(axis: int, height: int, width: int) -> np.ndarray:
            cut = layer.take(cuts[axis], axis)
            return cv2.resize(cut[::-1] if axis else cut, (width, height), interpolation=interpolation)

        mosaic = np.full((deep + _GAP + tall, wide + _GAP + deep), gap, layer.dtype)
        mosaic[:deep, :wide] = plane(0, deep, wide)
        mosaic[-tall:, :wide] = plane(1, tall, wide)
        mosaic[-tall:, -deep:] = plane(2, tall, deep)
        return mosaic


def _through_most_of(inside: np.ndarray) -> list[int]:
    if not inside.any():
        return [size // 2 for size in inside.shape]
    return [int(inside.sum(others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]


def _shown_range(values: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """Around the values under the labels, so that soft tissue shows in a CT."""

    def usual(some: np.ndarray) -> np.ndarray:
        return np.percentile(some.ravel()[:: 1 + some.size // _MOST_SAMPLED], [_RANGE_PERCENT, 100 - _RANGE_PERCENT])

    low, high = usual(values)
    if inside.any():
        inner_low, inner_high = usual(values[inside])
        reach = max(inner_high - inner_low, (high - low) / 10)
        low, high = max(min(low, inner_low), inner_low - reach), min(max(high, inner_high), inner_high + reach)
    return float(low), float(high)
