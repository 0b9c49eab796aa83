"""Rasterising strokes: for the page, for the live model, and for the flood fill."""

import math

import cv2
import numpy as np

from maskwright.datasets.painted.shapes import box_of, shapes_of
from maskwright.errors import FileError, MaskwrightError
from maskwright.painting.gallery import Gallery
from maskwright.painting.pictures import DisplaySettings, Renderer, Square, shrunk
from maskwright.painting.store import Store
from maskwright.rasters.drawing import draw
from maskwright.schema.painting import NO_CLASS, Mark, Patch, Stroke
from maskwright.schema.sample import Shape
from maskwright.schema.window import Window

_AREA = 1 << 8
"""Added to the class number of a pixel that was not painted with the brush. The page lets the image show through it."""
_FILL_SIDE = 2048
_FILL_TOLERANCE = 14
"""In levels of the image as it is shown."""


class Ink:
    """The label map that an image's strokes make, drawn for any window."""

    def __init__(self, store: Store, gallery: Gallery) -> None:
        self._store, self._gallery = store, gallery
        self._boxes: dict[str, Window] = {}
        self._shapes: dict[str, list[Shape]] = {}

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
        strokes = self._store.of_image(key).values()
        if any(stroke.size != self._gallery.size(key) for stroke in strokes):
            raise FileError(
                self._gallery.name(key), "has another size than it was painted at. Put the earlier file back."
            )
        drawn = {NO_CLASS, *(one.number for one in self._store.painting.active)}
        coded = [pair for one in strokes if self.box(one).shared_with(window) for pair in self._coded(one, drawn)]
        return draw(coded, window).astype(np.uint16) if coded else np.zeros(window[2:], np.uint16)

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
