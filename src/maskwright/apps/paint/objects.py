"""The objects of a painted image, and the patches that change them."""

from typing import NamedTuple, Self

import cv2
import numpy as np

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.ink import OBJECT_SHIFT, Ink
from maskwright.apps.paint.store import Store
from maskwright.errors import MaskwrightError
from maskwright.io.masks import bounding_box
from maskwright.schema.painting import MAX_PATCH_SIDE, NO_CLASS, Patch, Points
from maskwright.schema.window import Window, around, blocks

_MAX_PIXELS = 1 << 25
"""Of the box around an object that is edited."""


class Selection(NamedTuple):
    """Some pixels of an image."""

    window: Window
    bits: np.ndarray

    def trimmed(self) -> Self:
        box = bounding_box(self.bits.astype(bool))
        return type(self)(box.inside(self.window), self.bits[box.slices])

    def patches(self, numbers: int | np.ndarray, instance: int = 0) -> list[Patch]:
        """They give its pixels that class, or each its own, and that object."""
        values = np.where(self.bits, np.asarray(numbers, np.uint8), np.uint8(NO_CLASS))
        return [
            Patch.of(values[block.slices], block.inside(self.window), np.full(block[2:], instance))
            for block in (blocks(*self.window[2:], MAX_PATCH_SIDE) if values.any() else ())
        ]


class Instance(NamedTuple):
    region: Selection
    number: int
    """Of its class."""


class Objects:
    def __init__(self, store: Store, gallery: Gallery, ink: Ink) -> None:
        self._store, self._gallery, self._ink = store, gallery, ink

    def find(self, key: str, wanted: int) -> Instance | None:
        boxes = [
            shape.data[0] if shape.kind == "patch" else self._ink.box(stroke)
            for stroke in self._store.of_image(key).values()
            for shape in self._ink.shapes(stroke)
            if shape.instance == wanted
        ]
        if not (wanted and boxes):
            return None
        window = around(boxes).shared_with(self._gallery.size(key).whole)
        if window is None:
            return None
        if window.area > _MAX_PIXELS:
            raise MaskwrightError(f"An object that spans over {_MAX_PIXELS:,} pixels cannot be edited. Paint over it.")
        codes = self._ink.codes(key, window)
        bits = codes >> OBJECT_SHIFT == wanted
        return Instance(Selection(window, bits).trimmed(), int(codes[bits][0]) & 0xFF) if bits.any() else None

    def get(self, key: str, wanted: int) -> Instance:
        found = self.find(key, wanted)
        if found is None:
            raise MaskwrightError("That object is no longer there. Select another.")
        return found

    def at(self, key: str, x: float, y: float) -> dict[str, object]:
        """The object at a point, with its class and its box."""
        pixel = Window(int(y // 1), int(x // 1), 1, 1).shared_with(self._gallery.size(key).whole)
        code = int(self._ink.codes(key, pixel)[0, 0]) if pixel else 0
        found = self.find(key, code >> OBJECT_SHIFT)
        return {"object": code >> OBJECT_SHIFT, "number": code & 0xFF, "window": found and found.region.window}

    def removal(self, key: str, region: Selection) -> list[Patch]:
        """The patches that give an object's pixels the class that lies under it, or else no label."""
        erased = [patch.replace(erases=True) for patch in region.patches(1)]
        return erased + region.patches(self._ink.under_objects(key, region.window))

    def free_part(self, key: str, outline: Patch, own: int) -> Selection:
        """The pixels of an outline that belong to no object but its `own`."""
        if outline.window.shared_with(self._gallery.size(key).whole) != outline.window:
            raise MaskwrightError("That outline reaches beyond the image. Reload the page.")
        try:
            bits = outline.unpacked() > 0
        except ValueError as error:
            raise MaskwrightError(f"The outline's {error}. Click again.") from None
        bits &= np.isin(self._ink.codes(key, outline.window) >> OBJECT_SHIFT, (0, own))
        if not bits.any():
            raise MaskwrightError("All of that belongs to other objects. Select one to change or delete it.")
        return Selection(outline.window, bits).trimmed()


def cut_off(region: Selection, points: Points) -> Selection:
    """The smaller of the two sides that a line cuts a region into. Crumbs and the line itself go to the nearer side."""
    line = np.zeros(region.window[2:], np.uint8)
    path = np.floor(points).astype(np.int32) - (region.window.left, region.window.top)
    cv2.polylines(line, [path.astype(np.int32)], False, (1,), lineType=cv2.LINE_4)
    count, pieces, statistics, centres = cv2.connectedComponentsWithStats((region.bits & (line == 0)).view(np.uint8))
    sides = np.zeros(count, np.uint8)
    if count > cv2.connectedComponents(region.bits.astype(np.uint8))[0]:
        at_line = np.setdiff1d(pieces[cv2.dilate(line, np.ones((3, 3), np.uint8)) > 0], 0)
        sides[at_line[np.argsort(-statistics[at_line, cv2.CC_STAT_AREA])[:2]]] = 1, 2
    else:  # It may pass between the parts of an object that was merged.
        (across, down), offsets = path[-1] - path[0], centres[1:] - path[0]
        sides[1:] = 1 + (across * offsets[:, 1] > down * offsets[:, 0])
    if not {1, 2} <= set(sides.tolist()):
        raise MaskwrightError("That line does not cut the object in two. Draw it all the way across.")
    to_first, to_second = (
        cv2.distanceTransform((sides[pieces] != side).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        for side in (1, 2)
    )
    halves = region.bits & (to_second < to_first), region.bits & (to_second >= to_first)
    return Selection(region.window, min(halves, key=np.count_nonzero)).trimmed()


def parts_of_objects(objects: np.ndarray, is_labelled: np.ndarray, window: Window, whole: Window) -> np.ndarray:
    """The pixels of predicted objects that would be counted twice: those mostly labelled, or cut by the window."""
    sizes = np.bincount(objects.ravel())
    is_part = 2 * np.bincount(objects[is_labelled], minlength=len(sizes)) >= sizes
    for plane, span, length in zip((objects, objects.T), window.slices, whole[2:], strict=True):
        is_part[plane[0]] |= span.start > 0
        is_part[plane[-1]] |= span.stop < length
    is_part[0] = False
    return is_part[objects]
