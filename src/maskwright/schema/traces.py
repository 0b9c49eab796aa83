"""What tells a picture again, in another file or as a piece of a larger one."""

from typing import NamedTuple

import numpy as np

from maskwright.schema.cut import PackedGrid
from maskwright.schema.record import Record

_UNIT_CORNERS = np.array([[0, 1, 1, 0], [0, 0, 1, 1]])


class Footprint(NamedTuple):
    """The ground that a picture covers."""

    crs: str
    """As WKT or a code. Empty if the file names none."""
    to_map: tuple[float, ...]
    """A matrix [2, 3] from shares of the picture's width and height."""

    def on_map(self, shares: np.ndarray = _UNIT_CORNERS) -> np.ndarray:
        """Both are [2, points]."""
        matrix = np.reshape(self.to_map, (2, 3))
        return matrix[:, :2] @ shares + matrix[:, 2:]

    def in_picture(self, points: np.ndarray) -> np.ndarray:
        matrix = np.reshape(self.to_map, (2, 3))
        return np.linalg.solve(matrix[:, :2], points - matrix[:, 2:])


class Trace(Record):
    """Of an image that a run trains on."""

    digest: str = ""
    """Of its file."""
    fingerprint: str = ""
    minority: float = 0
    """The share of its labelled pixels that are not of its commonest class."""
    footprint: Footprint | None = None
    labelled: PackedGrid | None = None
    """1 where it has labels. None stands for everywhere."""
    stride: tuple[float, float] = (1, 1)
    """The share of its width and of its height that a cell of that grid takes."""
