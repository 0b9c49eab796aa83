"""Rectangles of pixels, and how an image is cut into them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_BLOCK_SIDE = 2560
_MAX_BANDS_IN_FULL_BLOCKS = 16
_MAX_VALUES = 1 << 25
"""In a tile, pixels times classes and bands. Predicting holds about five float32 copies of them."""
_COPIES_OF_A_BAND = 2
"""For each copy of a class's logits: bands are also read ahead, and normalised."""


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    @property
    def area(self) -> int:
        return self.height * self.width

    def in_strips(self, side: int = _BLOCK_SIDE) -> list["Window"]:
        """From the top, each no larger than a square block of this side."""
        rows = max(1, side**2 // self.width)
        tops = range(0, self.height, rows)
        return [Window(top, 0, min(rows, self.height - top), self.width).inside(self) for top in tops]

    def centre(self, side: int) -> "Window":
        """With no side longer than this."""
        height, width = min(side, self.height), min(side, self.width)
        return Window((self.height - height) // 2, (self.width - width) // 2, height, width).inside(self)

    def shared_with(self, other: "Window") -> "Window | None":
        top, left = max(self.top, other.top), max(self.left, other.left)
        height = min(self.top + self.height, other.top + other.height) - top
        width = min(self.left + self.width, other.left + other.width) - left
        return Window(top, left, height, width) if height > 0 and width > 0 else None

    def seen_from(self, outer: "Window") -> "Window":
        """The reverse of `inside`."""
        return Window(self.top - outer.top, self.left - outer.left, self.height, self.width)

    def inside(self, outer: "Window") -> "Window":
        """This window, which counts from the corner of `outer`, in the coordinates that `outer` has."""
        return Window(outer.top + self.top, outer.left + self.left, self.height, self.width)


def window_of(box: Iterable[slice]) -> Window:
    """The reverse of `slices`."""
    rows, columns = box
    return Window(rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start)


def around(windows: Iterable[Window]) -> Window:
    """The smallest that contains them all."""
    tops, lefts, bottoms, rights = zip(*((y, x, y + h, x + w) for y, x, h, w in windows), strict=True)
    return Window(min(tops), min(lefts), max(bottoms) - min(tops), max(rights) - min(lefts))


def spans(length: int, most: int, overlap: int = 0) -> list[tuple[int, int]]:
    """The start and size of the fewest equal stretches, of at most `most`, that cover `length` with this overlap."""
    if not 0 <= overlap < most:
        raise ValueError(f"an overlap of {overlap} does not fit tiles of {most}")
    if length <= most:
        return [(0, length)]
    number = math.ceil((length - overlap) / (most - overlap))
    size = math.ceil((length + (number - 1) * overlap) / number)
    return [(index * (length - size) // (number - 1), size) for index in range(number)]


def tiles(height: int, width: int, most: int, overlap: int = 0) -> list[Window]:
    """Equal windows that cover an image. Neighbours can share a pixel more than `overlap`."""
    return [Window(y, x, h, w) for y, h in spans(height, most, overlap) for x, w in spans(width, most, overlap)]


def blocks(height: int, width: int, most: int = _BLOCK_SIDE) -> list[Window]:
    """Windows that contain each pixel exactly once, and are small enough to hold in memory."""

    def cuts(length: int) -> list[tuple[int, int]]:
        number = math.ceil(length / most)
        edges = [index * length // number for index in range(number + 1)]
        return [(edges[index], edges[index + 1] - edges[index]) for index in range(number)]

    return [Window(y, x, h, w) for y, h in cuts(height) for x, w in cuts(width)]


def middle(windows: list[Window]) -> Window:
    """For rules that look at one block of an image."""
    return windows[len(windows) // 2]


def max_tile(classes: int, bands: int) -> int:
    """The side of the largest tile that a laptop's memory holds with ease."""
    return math.isqrt(_MAX_VALUES // (classes + _COPIES_OF_A_BAND * bands))


def block_side(bands: int) -> int:
    """The side of the largest block that memory holds with this many bands.

    It is the same for any usual number, because stored runs go on exactly only in the blocks that they began with.
    """
    return _BLOCK_SIDE if bands <= _MAX_BANDS_IN_FULL_BLOCKS else max_tile(0, bands)


def strips(height: int, width: int, bands: int) -> list[Window]:
    """The usual blocks, cut into strips if there are many bands. Their pixels come in the same order either way."""
    return [strip for block in blocks(height, width) for strip in block.in_strips(block_side(bands))]
