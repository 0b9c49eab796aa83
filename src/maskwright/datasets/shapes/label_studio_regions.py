"""The geometry of a Label Studio region. Its coordinates are percentages of the image's width and height."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from maskwright.datasets.shapes import outlines
from maskwright.rasters.drawing import Runs
from maskwright.schema.sample import Shape

GEOMETRY_KEYS = ("rle", "points", "x", "y", "width", "height", "radiusX", "radiusY", "rotation")
_UNREAD_TOOLS = {"imageDataURL": "Bitmask", "vertices": "Vector"}
_CHANNELS = 4
"""A brush stores RGBA, and its stroke is in the alpha."""


def has_geometry(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in ("rle", "points", "x", *_UNREAD_TOOLS))


def image_size(value: dict[str, Any]) -> tuple[int, int] | None:
    if value.get("original_height") and value.get("original_width"):
        return int(value["original_height"]), int(value["original_width"])
    return None


def shape_of(value: dict[str, Any]) -> tuple[Shape, float] | None:
    """The region without a name, and its share of the image. None if it has no area."""
    for key, tool in _UNREAD_TOOLS.items():
        if key in value:
            raise ValueError(f"regions of the {tool} tool are not read, though a COCO or PNG export of them is")
    if "rle" in value:
        height, width = _needed_size(value)
        runs = brush_runs(bytes(list(value["rle"])), height * width)
        return (Shape("", "runs", runs), runs.area / (height * width)) if runs.area else None
    points = _outline(value)
    if points is None:
        return None
    return Shape("", "relative", (points / 100).tolist()), outlines.area(points / 100)


def _outline(value: dict[str, Any]) -> np.ndarray | None:
    """A rectangle turns about its top left corner, and an ellipse about its centre. Both are at `x` and `y`."""
    if "points" in value:
        return outlines.checked(value["points"]) if len(value["points"]) > 2 else None
    x, y = float(value["x"]), float(value["y"])
    if "radiusX" in value:
        points = outlines.ellipse(x, y, value["radiusX"], value["radiusY"])
    elif "height" in value:
        points = outlines.box(x, y, x + value["width"], y + value["height"])
    else:
        return None
    if value.get("rotation"):
        scale = np.array(_needed_size(value)[::-1])  # Angles hold in pixels, and not in percentages.
        points = outlines.rotated(points * scale, value["rotation"], about=scale * (x, y)) / scale
    return outlines.checked(points)


def _needed_size(value: dict[str, Any]) -> tuple[int, int]:
    size = image_size(value)
    if size is None:
        raise KeyError("original_width")
    return size


def brush_runs(data: bytes, pixels: int) -> Runs:
    """Where a brush is over half as opaque as at its most. Its edges are smoothed, so that is its true outline."""
    start, spans = 0, []
    for level, length in _levels(data, pixels * _CHANNELS):
        first, end = start // _CHANNELS, (start + length) // _CHANNELS  # The pixels whose alpha is among these.
        if level and end > first:
            spans.append((first, end - first, level))
        start += length
    starts, lengths, levels = np.array(spans, np.int64).reshape(-1, 3).T
    inside = 2 * levels > levels.max(initial=0)
    return Runs(starts[inside], lengths[inside], down_columns=False)


def _levels(data: bytes, expected: int) -> Iterator[tuple[int, int]]:
    """Each value, and how often it repeats.

    The stream of bits starts with the count of values, the bits of a value, and four choices for the bits of a length.
    Each block then says whether it repeats one value or lists several, which choice it takes, and its length.
    """
    bits = _Bits(data)
    if bits.take(32) != expected:
        raise ValueError("a brush mask does not have the size of its image")
    value_bits = bits.take(5) + 1
    length_bits = [bits.take(4) + 1 for _ in range(4)]
    done = 0
    while done < expected:
        repeats = bits.take(1)
        length = bits.take(length_bits[bits.take(2)]) + 1
        if repeats:
            yield bits.take(value_bits), length
        else:
            yield from ((bits.take(value_bits), 1) for _ in range(length))
        done += length


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._digits = (np.unpackbits(np.frombuffer(data, np.uint8)) + ord("0")).tobytes()
        self._place = 0

    def take(self, number: int) -> int:
        digits = self._digits[self._place : self._place + number]
        if len(digits) < number:
            raise ValueError("a brush mask is cut short")
        self._place += number
        return int(digits, 2)
