"""A new image as the model must see it: without a constant margin, and at the pixel size of training."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.io.geo import on_the_ground
from maskwright.io.pyramid import Level
from maskwright.io.raster import Raster, Read
from maskwright.io.volume import MICRON
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.window import Window, block_side, blocks, max_tile, strips

_METRES = {MICRON: 1e-6, "mm": 1e-3}
_SAME_SIZE = 1.2
"""Training zooms by about this much, so pixels within it of its own sizes are left as they are."""
_MAX_ENLARGING = 8
_MAX_SHRINKING = 64
"""Beyond these, a header is more likely wrong than the image is of use."""
_MAX_PART = 1024
_CORNER = 4
_LINE = 32
_STAIR = 2
_MAX_KINKS = 8
_MIN_MARGIN = 0.02
"""Of the image's area."""


def metres_per_pixel(image: Raster) -> float | None:
    """On the ground, or as a microscope or a scanner states it."""
    ground = on_the_ground(image, np.array([image.height / 2]), np.array([image.width / 2]))
    if ground:
        (steps,) = ground.steps
        return float(np.linalg.det(steps @ steps.T) ** 0.25)
    size = image.pixel_size
    return math.sqrt(size.height * size.width) * _METRES[size.unit] if size and size.unit in _METRES else None


def zoom_for(image: Raster, config: ModelConfig) -> float:
    """How many times as large the image must be for its pixels to have a size of training. 1 if either is not known."""
    sizes = config.training.pixel_sizes if config.training else None
    own = metres_per_pixel(image) if sizes and not isinstance(image, Level) else None  # That is at the model's size.
    if not sizes or not own or sizes[0] / _SAME_SIZE <= own <= sizes[1] * _SAME_SIZE:
        return 1.0
    return own / min(max(own, sizes[0]), sizes[1])


def can_resample(zoom: float) -> bool:
    return 1 / _MAX_SHRINKING <= zoom <= _MAX_ENLARGING


class Margin(NamedTuple):
    """Pixels of one value in all bands, which run in from the left and the right edge."""

    value: float
    left: np.ndarray
    right: np.ndarray
    """How many, in each row."""
    width: int

    @property
    def fraction(self) -> float:
        return float(np.minimum(self.left + self.right, self.width).mean() / self.width)

    @property
    def is_large(self) -> bool:
        return self.fraction >= _MIN_MARGIN

    @property
    def lines_an_edge(self) -> bool:
        """Half of one, however thinly."""
        top, bottom = (self.left + self.right)[[0, -1]] / self.width
        return bool(max(top, bottom, (self.left > 0).mean(), (self.right > 0).mean()) >= 0.5)

    @property
    def is_straight(self) -> bool:
        """A frame or a turned image has a few corners. An overexposed sky has a ragged edge."""
        kinks = abs(np.diff([self.left, self.right], 2)) > _STAIR
        return bool(kinks.sum() <= _MAX_KINKS)

    def hiding(self, read: Read) -> Read:
        """It then has no data."""

        def read_inside(window: Window) -> np.ndarray:
            rows, columns = window.slices[0], np.arange(window.left, window.left + window.width)
            is_margin = (columns < self.left[rows, None]) | (columns >= self.width - self.right[rows, None])
            return np.where(is_margin[..., None], np.float32("nan"), read(window))

        return read_inside


def constant_corners(read: Read, image: Raster) -> set[float]:
    """The values that fill a corner of the image in all bands. Of a scene, a line along an edge will do."""
    shapes = [(_CORNER, _CORNER), *[(1, _LINE), (_LINE, 1)] * bool(image.geo)]
    corners = (
        read(Window(top, left, height, width))
        for height, width in shapes
        if 2 * height <= image.height and 2 * width <= image.width
        for top in (0, image.height - height)
        for left in (0, image.width - width)
    )
    return {float(pixels.flat[0]) for pixels in corners if (pixels == pixels.flat[0]).all()}


def find_margin(read: Read, image: Raster, value: float) -> Margin:
    left, right = np.full((2, image.height), image.width)
    for window in strips(image.height, image.width, image.bands):
        differs, rows = (read(window) != value).any(2), window.slices[0]
        beyond = image.width - window.left - window.width
        for runs, first in ((left, window.left + differs.argmax(1)), (right, beyond + differs[:, ::-1].argmax(1))):
            runs[rows] = np.where(differs.any(1), np.minimum(runs[rows], first), runs[rows])
    return Margin(value, left, right, image.width)


def _interpolated(array: np.ndarray, rows: np.ndarray, columns: np.ndarray, first_axis: int) -> np.ndarray:
    """float32, linear at these places along two axes. Whole numbers are the centres of pixels."""
    for axis, places in enumerate((rows, columns), first_axis):
        places = places.clip(0, array.shape[axis] - 1)
        lows = places.astype(int)
        low, high = (array.take(at, axis).astype(np.float32) for at in (lows, np.ceil(places).astype(int)))
        array = low + (high - low) * (places - lows).astype(np.float32).reshape(-1, *[1] * (array.ndim - 1 - axis))
    return array


class Zoomed:
    """An image on a grid that is `zoom` times as fine, read window by window. Shrinking averages."""

    def __init__(self, read: Read, shape: tuple[int, ...], zoom: float) -> None:
        """`shape` is the image's height, width and bands."""
        self._read, self._own_size, self._bands = read, (shape[0], shape[1]), shape[2]
        self.size = max(1, round(shape[0] * zoom)), max(1, round(shape[1] * zoom))
        self._steps = np.divide(self._own_size, self.size)
        """Of the image's pixels, for each of the grid's."""

    def read(self, window: Window) -> np.ndarray:
        side = max(1, int(block_side(self._bands) / self._steps.max()))
        whole = None
        for block in blocks(window.height, window.width, side):
            part = self._read_block(block.inside(window))
            whole = np.empty((window.height, window.width, part.shape[2]), np.float32) if whole is None else whole
            whole[block.slices] = part
        assert whole is not None
        return whole

    def _read_block(self, window: Window) -> np.ndarray:
        places = [
            (np.arange(span.start, span.stop) + 0.5) * step - 0.5
            for span, step in zip(window.slices, self._steps, strict=True)
        ]
        reach = int(self._steps.max() / 2)
        first = np.maximum([int(one[0]) - reach for one in places], 0)
        stop = np.minimum([int(one[-1]) + reach + 2 for one in places], self._own_size)
        pixels = self._read(Window(*first.tolist(), *(stop - first).tolist()))
        if reach:
            bands = (
                cv2.blur(band.astype(np.float32), (2 * reach + 1,) * 2)
                for band in np.moveaxis(np.nan_to_num(pixels), 2, 0)
            )
            pixels = np.where(np.isnan(pixels), np.float32("nan"), np.stack(list(bands), 2))
        return _interpolated(pixels, places[0] - first[0], places[1] - first[1], 0)

    def on_own_grid(self, outputs_in: Read, config: ModelConfig) -> Iterator[tuple[Window, np.ndarray]]:
        """Windows that hold each pixel of the image once, with outputs [channels, y, x] from windows of the grid.

        Those reach beyond what is kept of them by the model's overlap.
        """
        side, halo = max_tile(len(config.classes), config.channels), config.model.overlap + 1
        most = max(1, int(max(min(side, 2 * config.model.tile) - 2 * halo, halo) * self._steps.min()))
        for block in blocks(*self._own_size, most):
            start, stop = np.cumsum([block[:2], block[2:]], 0) / self._steps
            start, stop = np.maximum(start.astype(int) - halo, 0), np.minimum(stop.astype(int) + halo, self.size)
            outputs = outputs_in(Window(*start.tolist(), *(stop - start).tolist()))
            for part in blocks(block.height, block.width, min(side, _MAX_PART)):
                window = part.inside(block)
                spans = zip(window.slices, self._steps, start, strict=True)
                rows, columns = ((np.arange(span.start, span.stop) + 0.5) / step - 0.5 - at for span, step, at in spans)
                yield window, _interpolated(outputs, rows, columns, 1)
