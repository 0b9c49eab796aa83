"""The Click tool: SAM encodes the part in view in the background, and then outlines objects from clicks and boxes."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import cv2
import numpy as np
import torch

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.lru import LruCache
from maskwright.apps.paint.rendering import DisplaySettings, Renderer
from maskwright.errors import MaskwrightError
from maskwright.inference.annotation_formats import PredictedRegion
from maskwright.io.masks import bounding_box
from maskwright.models.sam import BOTTOM_RIGHT, INSIDE, OUTSIDE, TOP_LEFT, Point, Sam, advice_without_extra
from maskwright.schema.painting import MAX_PATCH_SIDE, Coordinate, Patch
from maskwright.schema.record import Record
from maskwright.schema.window import Window

INPUT_SIDE = 1024
_CLOSE_VIEW_SIDE = 128
"""Up to this, half the input side still gives a logit for each pixel, and is five times as fast."""
MAX_VIEW_SIDE = 8192
MAX_CLICKS = 32
_VIEWS_KEPT = 6
_MAX_SPECK = 0.01
"""Of an outline's area. A smaller part or hole is dropped, unless it was clicked on."""
_LOADING = "The Click tool is loading its model. The first time, that is a download of 156 MB."
Box = tuple[Coordinate, Coordinate, Coordinate, Coordinate]


class View(Record):
    image: str
    window: Window
    display: DisplaySettings = DisplaySettings()


class Prompt(View):
    """In the image's pixels, from its top left corner."""

    points: tuple[tuple[Coordinate, Coordinate, Literal[0, 1]], ...] = ()
    """x, y, and whether that is in the object, in the order of the clicks."""
    box: Box | None = None
    """x and y of two opposite corners."""


class EncodedView:
    """Outlines the objects in one window."""

    def __init__(self, sam: Sam, rgb: np.ndarray, window: Window) -> None:
        side = INPUT_SIDE // 2 if max(window[2:]) <= _CLOSE_VIEW_SIDE else INPUT_SIDE
        self._sam, self._embedding, self._window = sam, sam.encode(rgb, side), window
        self._logits: LruCache[tuple[Point, ...], np.ndarray] = LruCache(2 * MAX_CLICKS)

    def outline(self, clicks: tuple[Point, ...], box: Box | None = None) -> tuple[Window, np.ndarray] | None:
        """The object's bounding box in the image, and its mask there."""
        points = _in_view(clicks, box, self._window)
        logits = None
        # Each click corrects the mask of those before it, which is in the cache as a rule.
        for number in range(2 if box else 1, len(points) + 1):
            so_far = points[:number]
            if so_far not in self._logits:
                self._logits[so_far] = self._sam.decode(self._embedding, so_far, logits)
            logits = self._logits[so_far]
        assert logits is not None
        return _in_pixels(_cleaned(logits, points), self._window)


def _in_view(clicks: tuple[Point, ...], box: Box | None, window: Window) -> tuple[Point, ...]:
    """The box's corners and then the clicks, from 0 to 1 across the window."""
    if len(clicks) > MAX_CLICKS:
        raise MaskwrightError(
            f"An outline takes at most {MAX_CLICKS} clicks. Correct it with the brush and the eraser."
        )
    if not box and not (clicks and clicks[0][2] == INSIDE):
        raise MaskwrightError("Click on an object first, or draw a box around it.")
    top, left, height, width = window
    points = [((x - left) / width, (y - top) / height, label) for x, y, label in clicks]
    if not all(0 <= x <= 1 and 0 <= y <= 1 for x, y, _ in points):
        raise MaskwrightError(
            "A click lies outside the part in view. Bring all of the object into view, and start again."
        )
    if box:
        (x0, y0), (x1, y1) = np.sort((np.reshape(box, (2, 2)) - (left, top)) / (width, height), 0).clip(0, 1).tolist()
        if x0 == x1 or y0 == y1:
            raise MaskwrightError("That box is outside the view. Draw it around the object.")
        points = [(x0, y0, TOP_LEFT), (x1, y1, BOTTOM_RIGHT), *points]
    return tuple(points)


def _cleaned(logits: np.ndarray, points: tuple[Point, ...]) -> np.ndarray:
    """Without specks and small holes."""
    side, area = len(logits), np.count_nonzero(logits > 0)
    for label, sign in ((INSIDE, 1), (OUTSIDE, -1)):
        _, parts, stats, _ = cv2.connectedComponentsWithStats((sign * logits > 0).view(np.uint8))
        is_small = stats[:, cv2.CC_STAT_AREA] < _MAX_SPECK * area
        clicked = [parts[int(y * (side - 1e-3)), int(x * (side - 1e-3))] for x, y, kind in points if kind == label]
        is_small[[0, *clicked]] = False
        logits = np.where(is_small[parts], -logits, logits)
    return logits


def _in_pixels(logits: np.ndarray, window: Window) -> tuple[Window, np.ndarray] | None:
    """Only the object's surroundings are enlarged, since the window may be huge."""
    cells = bounding_box(logits > 0)
    if not cells.area:
        return None
    down, across = window.height / len(logits), window.width / len(logits)
    top, left = math.floor((cells.top - 1) * down), math.floor((cells.left - 1) * across)
    around = Window(top, left, math.ceil((cells.height + 2) * down) + 1, math.ceil((cells.width + 2) * across) + 1)
    around = around.shared_with(window.seen_from(window)) or around
    to_cells = [[1 / across, 0, (around.left + 0.5) / across - 0.5], [0, 1 / down, (around.top + 0.5) / down - 0.5]]
    flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (around.width, around.height)
    inside = cv2.warpAffine(logits, np.array(to_cells), size, flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0
    box = bounding_box(inside)
    return (box.inside(around).inside(window), np.ascontiguousarray(inside[box.slices])) if box.area else None


class Clicks:
    """What the page asks of the Click tool. The model is loaded when the first view is wished for."""

    def __init__(self, gallery: Gallery, renderer: Renderer, device: torch.device) -> None:
        self._gallery, self._renderer, self._device = gallery, renderer, device
        self._sam: Sam | None = None
        self._advice = advice_without_extra()
        """Why the tool cannot be used."""
        self._views: LruCache[View, EncodedView | Exception] = LruCache(_VIEWS_KEPT)
        self._wish: View | None = None
        """The latest view that was asked for, until it is encoded."""
        self._lock = threading.Lock()
        self._decoder = ThreadPoolExecutor(1)

    def state(self) -> dict[str, str]:
        if self._advice:
            return {"status": "missing", "advice": self._advice}
        if self._wish and not self._sam:
            return {"status": "loading", "advice": _LOADING}
        return {"status": "ready", "advice": ""}

    def view(self, view: View) -> dict[str, bool]:
        return {"ready": self._encoded(view) is not None}

    def outline(self, prompt: Prompt) -> dict[str, Any]:
        encoded = self._encoded(View(image=prompt.image, window=prompt.window, display=prompt.display))
        if encoded is None:
            return {"ready": False}
        found = self._decoder.submit(encoded.outline, prompt.points, prompt.box).result()
        if found is None:
            return {"ready": True, "patch": None, "rings": []}
        box, inside = found
        if max(box[2:]) > MAX_PATCH_SIDE:
            raise MaskwrightError(f"An outline may span {MAX_PATCH_SIDE:,} pixels. Zoom in, or draw a polygon.")
        rings = [ring.astype(int).tolist() for ring in PredictedRegion(0, box, inside).rings()]
        return {"ready": True, "patch": Patch.of(inside, box).model_dump(include={"window", "packed"}), "rings": rings}

    def _encoded(self, view: View) -> EncodedView | None:
        """None if it is still to be encoded, which then comes next. A failure is raised once, so it can be tried again."""
        if self._advice:
            raise MaskwrightError(self._advice)
        if view.window.shared_with(self._gallery.size(view.image).whole) != view.window:
            raise MaskwrightError("That part lies outside the image.")
        if max(view.window[2:]) > MAX_VIEW_SIDE:
            raise MaskwrightError(f"The Click tool looks at up to {MAX_VIEW_SIDE:,} pixels across. Zoom in.")
        with self._lock:
            found = self._views.pop(view, None)
            if isinstance(found, Exception):
                raise found
            if found:
                self._views[view] = found
            else:
                is_idle, self._wish = self._wish is None, view
                if is_idle:  # A daemon, since Ctrl+C must not wait for a download.
                    threading.Thread(target=self._encode_wishes, daemon=True).start()
            return found

    def _encode_wishes(self) -> None:
        try:
            sam = self._sam = self._sam or Sam.pretrained(self._device)
        except Exception as error:  # Also whatever a broken install of transformers raises.
            self._advice = f"{error} Then start `paint` again, to use the Click tool."
            return
        while view := self._wish:
            found: EncodedView | Exception
            try:
                step = max(1, max(view.window[2:]) // INPUT_SIDE)
                found = EncodedView(sam, self._renderer.rgb(view.image, view.window, step, view.display), view.window)
            except Exception as error:  # The next request for this view raises it.
                found = error
            with self._lock:
                self._views[view] = found
                if self._wish == view:
                    self._wish = None
                    return
