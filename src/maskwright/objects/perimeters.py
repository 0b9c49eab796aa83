"""Perimeters as scikit-image estimates them: along the middles of the pixels at each object's edge."""

from itertools import product

import numpy as np

_REACH = 2
"""Rows on either side that bear on a pixel's share: its neighbours, and whether those are at the edge."""
_SIDES = ((-1, 0), (1, 0), (0, -1), (0, 1))
_CORNERS = tuple(product((-1, 1), repeat=2))

# A pixel's share of straight and of slanted steps, by its neighbours at the edge: [at its sides, at its corners].
_STRAIGHT, _SLANTED = np.zeros((2, 5, 5))
_STRAIGHT[2:4, :3] = 1
_SLANTED[0, 2] = _SLANTED[1, 3] = 1
_STRAIGHT[1, 1:3] = _SLANTED[1, 1:3] = 0.5


class PerimeterMeter:
    """Takes the rows of a numbered mask from the top."""

    def __init__(self, width: int, count: int) -> None:
        self._steps = np.zeros((count + 1, 3))
        self._held = np.zeros((2 * _REACH, width + 2 * _REACH), np.int32)

    def add(self, numbers: np.ndarray) -> None:
        rows = np.concatenate([self._held, np.pad(numbers, [(0, 0), (_REACH, _REACH)])])
        self._held = rows[-2 * _REACH :].copy()

        inner = rows[1:-1, 1:-1]
        is_edge = (rows[:-2, 1:-1] != inner) | (rows[2:, 1:-1] != inner)
        is_edge |= (rows[1:-1, :-2] != inner) | (rows[1:-1, 2:] != inner)
        edges = inner * is_edge
        down, across = (place + 1 for place in np.nonzero(edges[1:-1, 1:-1]))
        own = edges[down, across]

        def at_the_edge(offsets: tuple[tuple[int, ...], ...]) -> np.ndarray:
            return np.sum([edges[down + y, across + x] == own for y, x in offsets], axis=0)

        sides, corners = at_the_edge(_SIDES), at_the_edge(_CORNERS)
        straight = _STRAIGHT[sides, corners]
        vertical = straight * at_the_edge(_SIDES[:2]) / sides.clip(min=1)
        np.add.at(self._steps, own, np.column_stack([vertical, straight - vertical, _SLANTED[sides, corners]]))

    def finish(self) -> np.ndarray:
        """[objects, 3]: each one's steps down, across and slanted."""
        self.add(np.zeros((_REACH, self._held.shape[1] - 2 * _REACH), np.int32))
        return self._steps[1:]
