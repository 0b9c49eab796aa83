"""Along which axes each level of the 3-D network halves and filters. The planner asks too, so this loads no torch."""

from typing import NamedTuple

import numpy as np

from maskwright.schema.volume import Shape3, Spacing

_ALIKE = 1.9
"""An axis takes part if its cells are less than this many times as long as the shortest."""


class Level(NamedTuple):
    stride: Shape3
    """From the level above, or from the voxels."""
    kernel: Shape3


def levels_of(spacing: Spacing, number: int) -> list[Level]:
    cells = np.array(spacing)
    levels = []
    for _ in range(number):
        stride = np.where(cells < _ALIKE * cells.min(), 2, 1)
        cells = cells * stride
        kernel = np.where((cells < _ALIKE * cells.min()) | (stride > 1), 3, 1)
        levels.append(Level(tuple(stride.tolist()), tuple(kernel.tolist())))
    return levels


def multiple_of(levels: list[Level]) -> Shape3:
    """The sides of the deepest cell, in voxels."""
    slices, rows, columns = np.prod([level.stride for level in levels], axis=0).tolist()
    return slices, rows, columns
