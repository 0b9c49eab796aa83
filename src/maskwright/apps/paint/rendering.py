"""Images as the page shows them, in squares at any zoom level."""

import io
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, NamedTuple

import cv2
import numpy as np
from PIL import Image
from pydantic import Field

from maskwright.apps.paint.gallery import Gallery
from maskwright.errors import MaskwrightError
from maskwright.io.raster import Read
from maskwright.schema.record import Record
from maskwright.schema.spec import Bands, shown_bands
from maskwright.schema.window import Window

SQUARE = 512
"""The side of a square on the screen. At level n, it shows 2 ** n times as many pixels of the image."""
_MAX_LEVEL = 9
_READ_SIDE = 2048
_SQUARES_KEPT = 128
_THUMBNAIL_SIDE = 160
_MAX_THUMBNAIL_PIXELS = 6000
"""Along a side. Of a larger scene, the thumbnail shows the middle."""
_STRETCHED_PERCENTILES = (1, 50, 99.5)
_MIN_GAMMA = 0.5
_MID_GREY = 127.5
Shown = tuple[int, ...]


class Square(Record):
    """The address of one square of an image's zoom pyramid."""

    image: str
    level: Annotated[int, Field(ge=0, le=_MAX_LEVEL)]
    row: Annotated[int, Field(ge=0)]
    column: Annotated[int, Field(ge=0)]

    def window(self, gallery: Gallery) -> Window:
        side = SQUARE << self.level
        found = Window(self.row * side, self.column * side, side, side).shared_with(gallery.size(self.image).whole)
        if found is None:
            raise MaskwrightError("That square lies outside the image.")
        return found


class DisplaySettings(Record):
    """How an image is shown. The model never sees this."""

    bands: tuple[int, int, int] | None = None
    """Those for red, green and blue, from 0."""
    contrast: Annotated[float, Field(ge=0.05, le=20)] = 1
    brightness: Annotated[float, Field(ge=-1, le=1)] = 0
    stretch_to: Window | None = None
    """The part of the image whose values fill the range from black to white. Without it, all of the image."""


class _Stretch(NamedTuple):
    black: np.ndarray
    white: np.ndarray
    """Both have a value for each band."""
    gamma: float = 1


def shrunk(read: Read, window: Window, step: int, shrink: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
    """A window of any size, read in parts of which each is made `step` times smaller."""
    side = max(_READ_SIDE // step, 1) * step

    def part(top: int, left: int) -> np.ndarray:
        place = Window(top, left, min(side, window.height - top), min(side, window.width - left))
        return shrink(read(place.inside(window)), step)

    rows = [[part(top, left) for left in range(0, window.width, side)] for top in range(0, window.height, side)]
    return np.concatenate([np.concatenate(row, 1) for row in rows])


def _averaged(pixels: np.ndarray, step: int) -> np.ndarray:
    height, width, _ = pixels.shape
    return cv2.resize(pixels, (math.ceil(width / step), math.ceil(height / step)), interpolation=cv2.INTER_AREA)


class Renderer:
    """Renders windows of the gallery's images as 8-bit RGB."""

    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self._values = lru_cache(_SQUARES_KEPT)(self._read)
        self._stretch = lru_cache(_SQUARES_KEPT)(self._measure_stretch)

    def usual_bands(self) -> Shown:
        bands = self._gallery.traits.bands
        return tuple(shown_bands(bands.names, bands.count))

    def _bands(self, shown: Shown) -> Bands:
        bands = self._gallery.traits.bands
        if not all(0 <= band < bands.count for band in shown):
            raise MaskwrightError(f"These images have the bands 1 to {bands.count}.")
        return bands.replace(chosen=shown)

    def _read(self, key: str, window: Window, step: int, shown: Shown) -> np.ndarray:
        bands = self._bands(shown)
        return shrunk(lambda part: self._gallery.pixels(key, part, bands), window, step, _averaged)

    def _measure_stretch(self, key: str, shown: Shown, window: Window | None) -> _Stretch:
        """An 8-bit photo is shown as it is, unless there is a `window`. Where clouds are the white, a gamma lifts the rest."""
        values = np.zeros((0, len(shown)))
        window = window and window.shared_with(self._gallery.size(key).whole)
        if window or not self._gallery.traits.bands.is_photo:
            values = self._gallery.sample(key, window, self._bands(shown))
            values = values[np.isfinite(values).all(1)]
        if not len(values):
            return _Stretch(np.zeros(1, np.float32), np.full(1, 255, np.float32))
        black, median, white = np.percentile(values, _STRETCHED_PERCENTILES, 0).astype(np.float32)
        white = np.where(white > black, white, np.maximum(values.max(0), black + 1)).astype(np.float32)
        usual = np.clip(np.mean((median - black) / (white - black)), 0.01, 0.5)
        return _Stretch(black, white, max(math.log(0.5, usual), _MIN_GAMMA))

    def rgb(self, key: str, window: Window, step: int, display: DisplaySettings) -> np.ndarray:
        shown = display.bands or self.usual_bands()
        read = self._values if max(window[2:]) <= SQUARE * step else self._read  # Larger ones would fill the memory.
        values = read(key, window, step, shown)
        black, white, gamma = self._stretch(key, shown, display.stretch_to)
        levels = 2 * np.maximum((values - black) / (white - black), 0) ** gamma - 1
        return (
            np.nan_to_num(_MID_GREY * (1 + (levels + display.brightness) * display.contrast))
            .clip(0, 255)
            .round()
            .astype(np.uint8)
        )

    def square(self, square: Square, display: DisplaySettings) -> bytes:
        return _encoded(self.rgb(square.image, square.window(self._gallery), 1 << square.level, display), "PNG")

    def thumbnail_window(self, key: str) -> Window:
        size = self._gallery.size(key)
        return size.whole if max(size) <= _MAX_THUMBNAIL_PIXELS else size.whole.centre(_READ_SIDE)

    def thumbnail(self, key: str) -> bytes:
        window = self.thumbnail_window(key)
        return _encoded(self.rgb(key, window, math.ceil(max(window[2:]) / _THUMBNAIL_SIDE), DisplaySettings()), "JPEG")


def _encoded(rgb: np.ndarray, kind: str) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(rgb).save(stream, kind, compress_level=1)
    return stream.getvalue()
