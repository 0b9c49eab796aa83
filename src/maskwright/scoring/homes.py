"""The part of a scene that each instance belongs to, so that one on a border is scored once, and whole."""

from functools import cached_property

import numpy as np

_PART_BITS = 16


class PartAssignment:
    """Assigns each instance to the part that holds most of it. Add all windows before asking."""

    def __init__(self) -> None:
        self._keys = [np.zeros(1, np.int64)]
        """An instance's number, with a part in the low bits."""
        self._pixels = [np.ones(1, np.int64)]

    def add(self, numbers: np.ndarray, parts: np.ndarray) -> None:
        inside = numbers > 0
        keys, pixels = np.unique(numbers[inside].astype(np.int64) << _PART_BITS | parts[inside], return_counts=True)
        self._keys.append(keys)
        self._pixels.append(pixels)

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """0 for the number 0."""
        known, parts = self._assigned
        return parts[np.searchsorted(known, numbers)]

    @cached_property
    def _assigned(self) -> tuple[np.ndarray, np.ndarray]:
        keys, inverse = np.unique(np.concatenate(self._keys), return_inverse=True)
        pixels = np.bincount(inverse, np.concatenate(self._pixels))
        numbers, parts = np.divmod(keys[np.argsort(-pixels, kind="stable")], 1 << _PART_BITS)
        known, largest = np.unique(numbers, return_index=True)
        return known, parts[largest]
