"""Rectangles of pixels, and how a picture is cut into them."""

import math
from typing import NamedTuple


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

    def inside(self, outer: "Window") -> "Window":
        """This window, which counts from the corner of `outer`, in the coordinates that `outer` has."""
        return Window(outer.top + self.top, outer.left + self.left, self.height, self.width)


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
    """Equal windows that cover a picture. Neighbours can share a pixel more than `overlap`."""
    return [Window(y, x, h, w) for y, h in spans(height, most, overlap) for x, w in spans(width, most, overlap)]


def blocks(height: int, width: int, most: int = 2560) -> list[Window]:
    """Windows that hold each pixel exactly once, and are small enough to hold in memory."""

    def cuts(length: int) -> list[tuple[int, int]]:
        number = math.ceil(length / most)
        edges = [index * length // number for index in range(number + 1)]
        return [(edges[index], edges[index + 1] - edges[index]) for index in range(number)]

    return [Window(y, x, h, w) for y, h in cuts(height) for x, w in cuts(width)]
