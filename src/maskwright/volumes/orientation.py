"""The one orientation inside Maskwright: slices run to the head, rows to the back, and columns to the patient's left."""

from itertools import permutations
from typing import NamedTuple, Self

import numpy as np

from maskwright.schema.volume import Spacing
from maskwright.volumes.base import Grid

_FRAME_AXES = (2, 1, 0)
"""The axis of DICOM's frame along which slices, rows and columns run."""


class Orientation(NamedTuple):
    """Axes are only reordered and reversed, so no value changes. An oblique grid stays oblique."""

    order: tuple[int, ...]
    """The stored axis that becomes each one."""
    reversed_axes: tuple[int, ...]
    """Counted after the reordering."""

    @classmethod
    def of(cls, grid: Grid) -> Self:
        steps = grid.affine[:3, :3]
        directions = steps / np.linalg.norm(steps, axis=0)
        order = max(permutations(range(3)), key=lambda order: np.abs(directions[_FRAME_AXES, order]).sum())
        return cls(order, tuple(np.flatnonzero(directions[_FRAME_AXES, order] < 0).tolist()))

    def apply(self, stored: np.ndarray) -> np.ndarray:
        """Further axes, such as the bands, stay last."""
        return np.flip(np.moveaxis(stored, self.order, range(3)), self.reversed_axes)

    def undo(self, reoriented: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.flip(reoriented, self.reversed_axes), range(3), self.order)

    def stored_places(self, places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """[points, 3] in a reoriented volume of this shape, as the file counts them."""
        is_reversed = np.isin(range(3), self.reversed_axes)
        return np.where(is_reversed, np.array(shape) - 1 - places, places)[:, np.argsort(self.order)]

    def spacing(self, stored: Spacing) -> Spacing:
        slices, rows, columns = (stored[axis] for axis in self.order)
        return slices, rows, columns

    def grid(self, stored: Grid) -> Grid:
        slices, rows, columns = shape = [stored.shape[axis] for axis in self.order]
        affine = stored.affine[:, [*self.order, 3]]
        for axis in self.reversed_axes:
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return stored._replace(shape=(slices, rows, columns), affine=affine)


VIEWS = (Orientation((0, 1, 2), ()), Orientation((1, 0, 2), (1,)), Orientation((2, 0, 1), (0, 1)))
"""Slices across each axis as radiologists view them: from the feet, from the front, and from the left.

These are rotations and not mirror images, so oblique slices look alike whichever axis they are nearest to.
"""
