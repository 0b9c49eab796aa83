"""Labels whose classes overlap: a number for each combination of codes that a label's pixels have."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from maskwright.errors import FileError
from maskwright.schema.classes import IGNORE, MAX_COMBINATIONS, MISSING, UNKNOWN, Classes
from maskwright.support.codecs import runs

Codes = Sequence[int]
"""Of all regions at a pixel. The first is the one that would be on top in a label map."""


class Stack:
    """The codes at each pixel of a window, as regions are added."""

    def __init__(self, pixels: int) -> None:
        self.places = np.zeros(pixels, np.int32)
        """In `sets`."""
        self.sets: list[frozenset[int]] = [frozenset()]

    def add(self, code: int, inside: np.ndarray) -> None:
        """`inside` has flat positions."""
        if len(inside):
            below = self.places[inside]
            starts, lengths = runs(below)
            met, places = np.unique(below[starts], return_inverse=True)
            self.places[inside] = np.repeat(len(self.sets) + places, lengths)
            self.sets += [self.sets[place] | {code} for place in met.tolist()]


class Combinations:
    """Of one label. They are numbered as its windows meet them, and 0 is a pixel in no region."""

    def __init__(self, path: Path, *, was_sampled: bool = False) -> None:
        """If the scan has only sampled the label, as of a slide, a combination that it missed is a sliver with no label."""
        self._path, self._was_sampled = path, was_sampled
        self._numbers: dict[tuple[int, ...], int] = {(0,): 0}
        self._indices: list[int] = []

    @property
    def codes(self) -> list[Codes]:
        """By number."""
        return list(self._numbers)

    def numbers(self, stack: Stack, on_top: np.ndarray) -> np.ndarray:
        """int32. `on_top` has the window's codes as a label map has them. What is MISSING there stays so."""
        tops = on_top.ravel()
        starts, lengths = runs(stack.places, tops)
        keys = tops[starts].astype(np.int64) << 32 | stack.places[starts]
        met, places = np.unique(keys, return_inverse=True)
        numbers = [self._number(key >> 32, stack.sets[key & 0xFFFFFFFF]) for key in met.tolist()]
        if len(self._numbers) > MAX_COMBINATIONS:
            cause = f"has over {MAX_COMBINATIONS:,} combinations of classes, the limit. Use fewer classes."
            raise FileError(self._path, cause)
        return np.repeat(np.array(numbers, np.int32)[places], lengths).reshape(on_top.shape)

    def _number(self, top: int, codes: frozenset[int]) -> int:
        return top if top == MISSING else self._numbers.setdefault((top, *sorted(codes - {top})), len(self._numbers))

    def to_indices(self, numbers: np.ndarray, classes: Classes) -> np.ndarray:
        if len(self._indices) < len(self._numbers):
            self._indices += label_indices(classes, self.codes[len(self._indices) :])
        if UNKNOWN in self._indices and not self._was_sampled:
            raise FileError(self._path, "has changed since it was checked. Run the command again.")
        return np.array([*self._indices, IGNORE], np.int16).clip(min=IGNORE)[np.maximum(numbers, IGNORE)]


def classes_at(classes: Classes, codes: Codes) -> tuple[int, ...] | int:
    """The indices of a pixel's classes; or UNKNOWN; or IGNORE, if what lies on top means no label."""
    assert classes.combinations is not None
    labels = [classes.table.get(code, UNKNOWN) for code in codes]
    if UNKNOWN in labels or labels[0] == IGNORE:
        return min(labels)
    return tuple(sorted({index for label in labels if label != IGNORE for index in classes.combinations[label]}))


def label_indices(classes: Classes, combinations: Iterable[Codes]) -> list[int]:
    """For each: a label index, IGNORE or UNKNOWN."""
    known = {members: index for index, members in enumerate(classes.combinations or ())}
    found = (classes_at(classes, codes) for codes in combinations)
    return [members if isinstance(members, int) else known.get(members, UNKNOWN) for members in found]
