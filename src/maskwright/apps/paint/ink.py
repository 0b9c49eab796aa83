"""The classes and objects that an image's strokes make, for any window; and the flood fill.

A pixel's *code* has its class number in bits 0 to 7, AREA in bit 8, and the id of its object above those.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.rendering import DisplaySettings, Renderer, Square, shrunk
from maskwright.apps.paint.store import Store
from maskwright.data.formats.painting import box_of, shapes_of
from maskwright.errors import FileError, MaskwrightError
from maskwright.io.masks import bounding_box
from maskwright.io.rasterise import draw
from maskwright.schema.painting import NO_CLASS, Mark, Painting, Patch, Stroke
from maskwright.schema.sample import Shape
from maskwright.schema.window import Window, around
from maskwright.support.codecs import histogram

AREA = 1 << 8
"""Set where a pixel was not painted with the brush. The page lets the image show through it."""
OBJECT_SHIFT = 9
_ON_TOP = np.uint32(1 << 31)
_EVERY_CLASS = {number: str(number) for number in range(AREA)}
_DRAWN_PIXELS_KEPT = 1 << 25
_COUNTED_SIDE = 1024
_COUNTS_KEPT = 4096
_FILL_SIDE = 2048
_FILL_TOLERANCE = 14
"""In levels of the image as it is shown."""


class _Shown(NamedTuple):
    """All of a painting's classes that bears on the codes."""

    numbers: frozenset[int]
    background: int

    @classmethod
    def of(cls, painting: Painting) -> "_Shown":
        return cls(frozenset([NO_CLASS, *(one.number for one in painting.active)]), painting.background)


class _Drawn(NamedTuple):
    strokes: dict[int, Stroke]
    """That the image had then."""
    shown: _Shown
    codes: np.ndarray


class Ink:
    def __init__(self, store: Store, gallery: Gallery) -> None:
        self._store, self._gallery = store, gallery
        self._boxes: dict[str, Window] = {}
        self._shapes: dict[str, list[Shape]] = {}
        self._drawn: dict[tuple[str, Window], _Drawn] = {}
        """The latest last."""
        self._lock = threading.Lock()
        self._objects_in = lru_cache(_COUNTS_KEPT)(self._find_objects)

    def box(self, stroke: Stroke) -> Window:
        if stroke.id not in self._boxes:
            self._boxes[stroke.id] = box_of(stroke)
        return self._boxes[stroke.id]

    def shapes(self, stroke: Stroke) -> list[Shape]:
        """Each is named by its class number."""
        if stroke.id not in self._shapes:
            self._shapes[stroke.id] = list(shapes_of(stroke, _EVERY_CLASS))
        return self._shapes[stroke.id]

    def _coded(self, strokes: Iterable[Stroke], window: Window, shown: _Shown) -> list[tuple[Stroke, Shape, int]]:
        found = []
        for stroke in strokes:
            for shape in self.shapes(stroke) if self.box(stroke).shared_with(window) else ():
                if (number := int(shape.name)) in shown.numbers:
                    instance = 0 if number == shown.background else shape.instance or 0
                    flag = 0 if stroke.tool == "brush" else AREA
                    found.append((stroke, shape, number and number | flag | instance << OBJECT_SHIFT))
        return found

    def codes(self, key: str, window: Window) -> np.ndarray:
        """Read-only uint32. If the window was drawn lately, only the part that has changed since is drawn again."""
        strokes = self._store.of_image(key)
        if {stroke.size for stroke in strokes.values()} - {self._gallery.size(key)}:
            raise FileError(
                self._gallery.name(key), "has another size than it was painted at. Put the earlier file back."
            )
        shown = _Shown.of(self._store.painting)
        with self._lock:
            last = self._drawn.pop((key, window), None)
        if last is None or last.shown != shown:
            last = _Drawn({}, shown, np.zeros(window[2:], np.uint32))
        codes, changed = last.codes, sorted(strokes.keys() ^ last.strokes.keys())
        boxes = [box for n in changed if (box := self.box(strokes.get(n) or last.strokes[n]).shared_with(window))]
        if boxes:
            is_on_top, part, codes = changed[0] > max(last.strokes, default=0), around(boxes), codes.copy()
            coded = self._coded(map(strokes.__getitem__, changed if is_on_top else strokes), part, shown)
            over = draw([(shape, code + 1) for _, shape, code in coded], part)  # The eraser's code is 0.
            slices = part.seen_from(window).slices
            codes[slices] = np.where(over, (over - 1).view(np.uint32), codes[slices] if is_on_top else 0)
        codes.flags.writeable = False
        with self._lock:
            self._drawn[key, window] = _Drawn(strokes, shown, codes)
            while sum(kept.area for _, kept in self._drawn) > _DRAWN_PIXELS_KEPT:
                del self._drawn[next(iter(self._drawn))]
        return codes

    def numbers(self, key: str, window: Window) -> np.ndarray:
        """uint8: each pixel's class number, or NO_CLASS."""
        return self.codes(key, window).astype(np.uint8)

    def under_objects(self, key: str, window: Window) -> np.ndarray:
        """The class numbers if there were no objects. Those that were loaded or accepted lie on the background."""
        shown = _Shown.of(self._store.painting)
        coded = [
            (shape, shown.background if code >> OBJECT_SHIFT else code)
            for stroke, shape, code in self._coded(self._store.of_image(key).values(), window, shown)
            if not code >> OBJECT_SHIFT or stroke.origin in ("file", "model")
        ]
        return draw(coded, window).astype(np.uint8)

    def objects(self, key: str) -> set[int]:
        """The ids of those that still have a pixel. Only the blocks whose strokes have changed are looked at again."""
        strokes = self._store.of_image(key)
        with_objects = {number for number, one in strokes.items() if any(shape.instance for shape in self.shapes(one))}
        if not with_objects:
            return set()
        whole, shown, side = self._gallery.size(key).whole, _Shown.of(self._store.painting), _COUNTED_SIDE
        by_block = defaultdict(list)
        for number, stroke in strokes.items():
            if box := self.box(stroke).shared_with(whole):
                for corner in product(*(range(part.start - part.start % side, part.stop, side) for part in box.slices)):
                    by_block[corner].append(number)
        return set().union(
            *(
                self._objects_in(key, Window(top, left, side, side).shared_with(whole), tuple(numbers), shown)
                for (top, left), numbers in by_block.items()
                if not with_objects.isdisjoint(numbers)
            )
        )

    def _find_objects(self, key: str, block: Window, *_: object) -> set[int]:
        return set((histogram(self.codes(key, block))[0] >> OBJECT_SHIFT).tolist()) - {0}

    def square(self, square: Square) -> np.ndarray:
        """However far it is shrunk, no stroke is lost."""
        window = square.window(self._gallery)
        return shrunk(lambda part: self.codes(square.image, part), window, 1 << square.level, _topmost)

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
        box = bounding_box(region)
        return Patch.of(region[box.slices] * mark.number, box.inside(window))


def _topmost(codes: np.ndarray, step: int) -> np.ndarray:
    """Of each `step` by `step` pixels: a brush before an area, and an object before what is none."""
    if step == 1:
        return codes
    ranked = np.where((codes != 0) & (codes & AREA == 0), codes | _ON_TOP, codes)
    ranked = np.pad(ranked, [(0, -side % step) for side in codes.shape])
    rows = ranked.reshape(-1, step, ranked.shape[1]).max(1)
    return np.maximum.reduce([rows[:, start::step] for start in range(step)]) & ~_ON_TOP


def _flooded(values: np.ndarray, seed: tuple[int, int], tolerance: int, walls: np.ndarray | None = None) -> np.ndarray:
    reached = 2
    mask = np.pad(np.zeros(values.shape[:2], bool) if walls is None else walls, 1).astype(np.uint8)
    flags = 4 | reached << 8 | cv2.FLOODFILL_FIXED_RANGE | cv2.FLOODFILL_MASK_ONLY
    cv2.floodFill(values, mask, seed, (0,), (tolerance,) * 3, (tolerance,) * 3, flags)
    return np.ascontiguousarray(mask[1:-1, 1:-1] == reached)
