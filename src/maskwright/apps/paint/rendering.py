"""Images and strokes as the page shows them, in squares at any zoom level; and the flood fill."""

import io
import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, NamedTuple

import cv2
import numpy as np
from PIL import Image
from pydantic import Field

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.store import Store
from maskwright.data.formats.painting import box_of, shapes_of
from maskwright.errors import FileError, MaskwrightError
from maskwright.io.rasterise import draw
from maskwright.schema.painting import NO_CLASS, Mark, Patch, Stroke
from maskwright.schema.record import Record
from maskwright.schema.sample import Shape
from maskwright.schema.spec import shown_bands
from maskwright.schema.window import Window

SQUARE = 512
"""The side of a square on the screen. At level n, it shows 2 ** n times as many pixels of the image."""
_MAX_LEVEL = 9
_READ_SIDE = 2048
_SQUARES_KEPT = 128
_DRAWN_PIXELS_KEPT = 1 << 25
_THUMBNAIL_SIDE = 160
_MAX_THUMBNAIL_PIXELS = 6000
"""Along a side. Of a larger scene, the thumbnail shows the middle."""
_STRETCHED_PERCENTILES = (1, 99.5)
_MID_GREY = 127.5
Shown = tuple[int, ...]
_AREA = 1 << 8
"""Added to the class number of a pixel that was not painted with the brush. The page lets the image show through it."""
_FILL_SIDE = 2048
_FILL_TOLERANCE = 14
"""In levels of the image as it is shown."""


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


def shrunk(
    read: Callable[[Window], np.ndarray], window: Window, step: int, shrink: Callable[[np.ndarray, int], np.ndarray]
) -> np.ndarray:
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
        self._range = lru_cache(_SQUARES_KEPT)(self._measure_range)

    def usual_bands(self) -> Shown:
        bands = self._gallery.kind.bands
        return tuple(shown_bands(bands.names, bands.count))

    def _read(self, key: str, window: Window, step: int, shown: Shown) -> np.ndarray:
        bands = self._gallery.kind.bands
        if not all(0 <= band < bands.count for band in shown):
            raise MaskwrightError(f"These images have the bands 1 to {bands.count}.")
        chosen = bands.replace(chosen=shown)
        return shrunk(lambda part: self._gallery.pixels(key, part, chosen), window, step, _averaged)

    def _measure_range(self, key: str, shown: Shown) -> np.ndarray:
        """[2, bands]: the values that are black and white. An 8-bit photo is shown as it is."""
        values = np.zeros((0, 3))
        if not self._gallery.kind.bands.is_photo:
            values = self._gallery.middle_pixels(key)[..., shown].reshape(-1, len(shown))
            values = values[np.isfinite(values).all(1)]
        return np.percentile(values, _STRETCHED_PERCENTILES, 0) if len(values) else np.array([[0], [255]])

    def rgb(self, key: str, window: Window, step: int, display: DisplaySettings) -> np.ndarray:
        shown = display.bands or self.usual_bands()
        values = self._values(key, window, step, shown)
        black, white = self._range(key, shown).astype(np.float32)
        levels = 2 * (values - black) / np.where(white > black, white - black, 1) - 1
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
        return size.whole if max(size) <= _MAX_THUMBNAIL_PIXELS else size.middle(_READ_SIDE)

    def thumbnail(self, key: str) -> bytes:
        window = self.thumbnail_window(key)
        return _encoded(self.rgb(key, window, math.ceil(max(window[2:]) / _THUMBNAIL_SIDE), DisplaySettings()), "JPEG")


def _encoded(rgb: np.ndarray, kind: str) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(rgb).save(stream, kind, compress_level=1)
    return stream.getvalue()


class _Drawn(NamedTuple):
    numbers: list[int]
    """Of the strokes that the image had then."""
    classes: set[int]
    codes: np.ndarray


class Ink:
    """The label map that an image's strokes make, drawn for any window."""

    def __init__(self, store: Store, gallery: Gallery) -> None:
        self._store, self._gallery = store, gallery
        self._boxes: dict[str, Window] = {}
        self._shapes: dict[str, list[Shape]] = {}
        self._drawn: dict[tuple[str, Window], _Drawn] = {}
        """The latest last."""
        self._lock = threading.Lock()

    def box(self, stroke: Stroke) -> Window:
        if stroke.id not in self._boxes:
            self._boxes[stroke.id] = box_of(stroke)
        return self._boxes[stroke.id]

    def _coded(self, stroke: Stroke, drawn: set[int]) -> list[tuple[Shape, int]]:
        if stroke.id not in self._shapes:
            every_class = {number: str(number) for number in range(_AREA)}
            self._shapes[stroke.id] = list(shapes_of(stroke, every_class))
        flag = 0 if stroke.tool == "brush" else _AREA
        numbered = ((shape, int(shape.name)) for shape in self._shapes[stroke.id])
        return [(shape, number and number + flag) for shape, number in numbered if number in drawn]

    def _codes(self, key: str, window: Window) -> np.ndarray:
        """Read-only. If the window was drawn lately and nothing was undone since, only the new strokes are drawn."""
        strokes = self._store.of_image(key)
        if {stroke.size for stroke in strokes.values()} - {self._gallery.size(key)}:
            raise FileError(
                self._gallery.name(key), "has another size than it was painted at. Put the earlier file back."
            )
        numbers, classes = list(strokes), {NO_CLASS, *(one.number for one in self._store.painting.active)}
        with self._lock:
            last = self._drawn.pop((key, window), None)
        if last is None or last.classes != classes or last.numbers != numbers[: len(last.numbers)]:
            last = _Drawn([], classes, np.zeros(window[2:], np.uint16))
        new = (strokes[number] for number in numbers[len(last.numbers) :])
        coded = [pair for one in new if self.box(one).shared_with(window) for pair in self._coded(one, classes)]
        codes = last.codes
        if coded:
            over = draw([(shape, code + 1) for shape, code in coded], window)  # The eraser's code is 0.
            codes = np.where(over, (over - 1).astype(np.uint16), codes)
        codes.flags.writeable = False
        with self._lock:
            self._drawn[key, window] = _Drawn(numbers, classes, codes)
            while sum(kept.area for _, kept in self._drawn) > _DRAWN_PIXELS_KEPT:
                del self._drawn[next(iter(self._drawn))]
        return codes

    def numbers(self, key: str, window: Window) -> np.ndarray:
        """uint8: each pixel's class number, or NO_CLASS."""
        return (self._codes(key, window) % _AREA).astype(np.uint8)

    def square(self, square: Square) -> np.ndarray:
        """uint16. However far it is shrunk, no stroke is lost."""
        window = square.window(self._gallery)
        return shrunk(lambda part: self._codes(square.image, part), window, 1 << square.level, _largest)

    def flood(self, key: str, mark: Mark, renderer: Renderer, display: DisplaySettings) -> Patch:
        """What strokes enclose around the mark's point, or the strokes that it lies on. Or else what looks like it."""
        x, y = map(math.floor, mark.points[0]) if mark.points else (-1, -1)
        whole = self._gallery.size(key).whole
        if not whole.shared_with(Window(y, x, 1, 1)) or mark.number == NO_CLASS:
            raise MaskwrightError("Choose a class, and click inside the image to fill.")
        window = Window(y - _FILL_SIDE // 2, x - _FILL_SIDE // 2, _FILL_SIDE, _FILL_SIDE).shared_with(whole) or whole
        seed = x - window.left, y - window.top
        numbers = self.numbers(key, window)
        region = _flooded(numbers, seed, 0)
        sides_reached = sum(side.any() for side in (region[0], region[-1], region[:, 0], region[:, -1]))
        if numbers[seed[::-1]] == NO_CLASS and sides_reached > 2:
            rgb = cv2.medianBlur(renderer.rgb(key, window, 1, display), 3)
            region = _flooded(rgb, seed, _FILL_TOLERANCE, walls=~region)
        left, top, width, height = cv2.boundingRect(region.view(np.uint8))
        box = Window(top, left, height, width)
        return Patch.of(region[box.slices] * mark.number, box.inside(window))


def _largest(codes: np.ndarray, step: int) -> np.ndarray:
    return np.ascontiguousarray(cv2.dilate(codes, np.ones((step, step), np.uint8), anchor=(0, 0))[::step, ::step])


def _flooded(values: np.ndarray, seed: tuple[int, int], tolerance: int, walls: np.ndarray | None = None) -> np.ndarray:
    reached = 2
    mask = np.pad(np.zeros(values.shape[:2], bool) if walls is None else walls, 1).astype(np.uint8)
    flags = 4 | reached << 8 | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY
    cv2.floodFill(values, mask, seed, (0,), (tolerance,) * 3, (tolerance,) * 3, flags)
    return np.ascontiguousarray(mask[1:-1, 1:-1] == reached)
