"""Strokes as shapes for the one rasteriser. The page, `check` and training all draw these."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial

import cv2
import numpy as np

from maskwright.schema.painting import NO_CLASS, Patch, Stroke
from maskwright.schema.sample import Shape
from maskwright.schema.window import Window

_LONGEST_PIECE = 256
"""In pixels. A brush's path is drawn in pieces, so that a long one needs no large canvas."""
_PIECES_KEPT = 2048
_Path = tuple[tuple[int, int], ...]


def shapes_of(stroke: Stroke, names: Mapping[int, str]) -> Iterator[Shape]:
    """`names` has that of each class number that is drawn."""
    for patch in stroke.patches:
        for number in _numbers_in(patch):
            if number in names:
                yield Shape(names[number], "patch", (patch.window, partial(_pixels_with, number, patch)))
    if stroke.number not in names:
        return
    if stroke.tool == "polygon":
        ring = [*stroke.points, stroke.points[0]]
        yield Shape(names[stroke.number], "pixels", {"type": "Polygon", "coordinates": [ring]})
    elif stroke.tool == "brush":
        for piece in _pieces(stroke):
            bits = partial(_under_brush, piece, stroke.width)
            yield Shape(names[stroke.number], "patch", (_around(piece, stroke.width), bits))


def box_of(stroke: Stroke) -> Window:
    """It changes nothing outside of this."""
    corners = [(math.floor(x), math.floor(y)) for x, y in stroke.points]
    for top, left, height, width in (patch.window for patch in stroke.patches):
        corners += [(left, top), (left + width, top + height)]
    return _around(tuple(corners) or ((0, 0),), stroke.width)


_unpacked = lru_cache(maxsize=4)(Patch.unpacked)


def _numbers_in(patch: Patch) -> list[int]:
    counts = cv2.calcHist([_unpacked(patch)], [0], None, [256], [0, 256])
    return [number for number in np.flatnonzero(counts).tolist() if number != NO_CLASS]


def _pixels_with(number: int, patch: Patch) -> np.ndarray:
    return _unpacked(patch) == number


def _pieces(stroke: Stroke) -> Iterator[_Path]:
    """Those that can reach the image."""
    points = np.array(stroke.points)
    travelled = np.concatenate([[0], np.hypot(*np.diff(points, axis=0).T).cumsum()])
    starts = np.arange(0, max(travelled[-1], 1), _LONGEST_PIECE)
    for axis, side in zip(points.T, stroke.size[::-1], strict=True):
        is_near = np.abs(np.interp(starts, travelled, axis) - side / 2) <= side / 2 + _LONGEST_PIECE + stroke.width + 1
        starts = starts[is_near]
    for start in starts:
        stop = start + _LONGEST_PIECE
        places = [start, *travelled[(travelled > start) & (travelled < stop)], stop]
        x, y = (np.floor(np.interp(places, travelled, axis)).astype(int).tolist() for axis in points.T)
        yield tuple(zip(x, y, strict=True))


def _around(path: _Path, width: float) -> Window:
    reach = math.ceil(width / 2)
    (left, right), (top, bottom) = ((min(axis) - reach, max(axis) + reach) for axis in zip(*path, strict=True))
    return Window(top, left, bottom - top + 1, right - left + 1)


@lru_cache(maxsize=_PIECES_KEPT)
def _under_brush(path: _Path, width: float) -> np.ndarray:
    """The pixels within half its width of a pixel that the path goes through."""
    box = _around(path, width)
    is_off_path = np.ones((box.height, box.width), np.uint8)
    cv2.polylines(is_off_path, [np.array(path, np.int32) - (box.left, box.top)], False, (0,))
    return cv2.distanceTransform(is_off_path, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= width / 2
