"""Telling YOLO's pose files from its polygons. A line of either is a class and a row of numbers from 0 to 1."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from maskwright.datasets.text import read_start, read_text
from maskwright.errors import FileError

_SETTINGS_BYTES = 64 << 10
_BOX = 4
_VISIBILITIES = (0, 1, 2)
_MARGIN = 0.6
"""How far from its box's centre a key point may lie, as a share of the box's size."""
_MOST_LINES = 0.8


def are_poses(labels: Iterable[Path], files: list[Path]) -> bool:
    """All lines are equally long, and either the settings have a `kpt_shape` or most lines look like poses."""
    lines = _equally_long_lines(labels)
    if not lines:
        return False
    settings = (path for path in files if path.suffix.lower() in (".yaml", ".yml"))
    if any("\nkpt_shape:" in "\n" + read_start(path, _SETTINGS_BYTES) for path in settings):
        return True
    return sum(map(looks_like_a_pose, lines)) >= _MOST_LINES * len(lines)


def looks_like_a_pose(numbers: np.ndarray) -> bool:
    """A box's centre and size, and then points in that box, each perhaps with a visibility of 0, 1 or 2.

    A small polygon can look like that too, but then its second corner, which stands where the size would, is in the box.
    """
    centre, size, rest = numbers[:2], numbers[2:_BOX], numbers[_BOX:]

    def are_in_the_box(points: np.ndarray) -> bool:
        placed = points[points.any(axis=1)]  # A point that is not seen lies at 0 0.
        return len(placed) > 0 and bool((np.abs(placed - centre) <= _MARGIN * size).all())

    if len(rest) % 3 == 0 and np.isin(rest[2::3], _VISIBILITIES).all():
        return are_in_the_box(rest.reshape(-1, 3)[:, :2])
    if len(rest) % 2 or len(rest) < 4:
        return False
    return are_in_the_box(rest.reshape(-1, 2)) and not are_in_the_box(size[None])


def _equally_long_lines(labels: Iterable[Path]) -> list[np.ndarray]:
    """Without their class. Empty as soon as two differ in length, as polygons soon do."""
    lines: list[np.ndarray] = []
    for path in labels:
        try:
            found = [line.split()[1:] for line in read_text(path).replace(",", ".").split("\n") if line.strip()]
            lines += [np.array(numbers, np.float64) for numbers in found]
        except (FileError, ValueError):  # Reading the file names its fault.
            return []
        if any(len(numbers) != len(lines[0]) for numbers in found):
            return []
    return lines
