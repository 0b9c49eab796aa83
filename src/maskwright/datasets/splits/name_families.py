"""What a file's name says of its parent: `liver_12` for `liver_12_slice_034.png`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.layout import path_words
from maskwright.datasets.splits.named_copies import name_of

Words = tuple[str, ...]

_OF_MEMBERS = frozenset(
    ["slice", "sl", "frame", "tile", "patch", "part", "crop", "chip", "section", "page", "plane", "view", "z", "t"]
)
_OF_COUNTERS = _OF_MEMBERS | frozenset(["x", "y", "r", "c", "f", "row", "col", "column"])
_OF_PARENTS = frozenset(
    [
        "patient",
        "subject",
        "donor",
        "video",
        "vid",
        "seq",
        "sequence",
        "clip",
        "scene",
        "slide",
        "wsi",
        "volume",
        "vol",
        "stack",
    ]
)
_SIDES = {"l": "0", "left": "0", "os": "0", "r": "1", "right": "1", "od": "1"}
"""A person's two eyes."""
_MEANINGLESS = path_words.KNOWN - _OF_MEMBERS
_LEAST_MEAN_SIZE = 1.5
_LEAST_UNNAMED_PARENTS = 3
_MANY_PARENTS = 8
"""Fewer numbers before a counter may be years or cameras, unless it counts evenly."""
_MOSTLY = 0.6


class Numbered(NamedTuple):
    """A name, cut before the numbers that end it."""

    parent: Words
    counters: tuple[int, ...]
    is_member: bool = False
    """Whether a word such as `slice` says so."""


def words_of(images: Sequence[Path], splits: Sequence[str], root: Path) -> list[Words]:
    """Without what all names end in. A split counts only if the names start again in each."""
    names = [_telling_words(image, root) for image in images]
    while len(set(names)) > 1 and all(names) and len({name[-1] for name in names}) == 1:
        names = [name[:-1] for name in names]
    if len(set(zip(splits, names, strict=True))) > len(set(names)):
        return [(split, *name) for split, name in zip(splits, names, strict=True)]
    return names


def _telling_words(image: Path, root: Path) -> Words:
    _, stem = name_of(image)
    words = (word for name in (*path_words.folders(image, root), stem) for word in path_words.all_words(name))
    return tuple(word for word in words if word not in _MEANINGLESS)


def numbered(words: Words, counters: int = 1) -> Numbered:
    """A name that does not end in so many numbers has no counters, and is its own parent."""
    rest, found, is_member = list(words), [], False
    if len(rest) > 1 and rest[-1] in _SIDES and rest[-2].isdecimal():
        rest[-1:] = "view", _SIDES[rest[-1]]
    for _ in range(counters):
        if not rest or not rest[-1].isdecimal():
            return Numbered(words, ())
        found.append(int(rest.pop()))
        if rest and rest[-1] in _OF_COUNTERS:
            is_member |= rest.pop() in _OF_MEMBERS
    return Numbered(tuple(rest), tuple(reversed(found)), is_member)


def named_parents(names: Sequence[Words]) -> list[Hashable] | None:
    """A key for each name, if the names alone show that files share parents."""
    for counters, are_parents in ((2, _are_cut_into_grids), (1, _are_counted_through)):
        cut = [numbered(name, counters) for name in names]
        families = defaultdict(list)
        for name in cut:
            if name.counters:
                families[name.parent].append(name)
        members = sum(map(len, families.values()))
        if len(families) > 1 and members >= _LEAST_MEAN_SIZE * len(families) and are_parents(families):
            return [name.parent if name.counters else index for index, name in enumerate(cut)]
    return None


def _are_cut_into_grids(families: dict[Words, list[Numbered]]) -> bool:
    """`town_0_256` and `town_256_256`: nearly each row has each column."""

    def is_grid(family: list[Numbered]) -> bool:
        rows, columns = (len(set(values)) for values in zip(*(name.counters for name in family), strict=True))
        return min(rows, columns) > 1 and len(family) > _MOSTLY * rows * columns

    return sum(map(is_grid, families.values())) > _MOSTLY * len(families)


def _are_counted_through(families: dict[Words, list[Numbered]]) -> bool:
    """`a7_01` and `a7_02`, or `anna_slice_1`. Not `cat_01` and `dog_01`, whose first words are kinds."""
    is_said = [family[0].is_member or not _OF_PARENTS.isdisjoint(parent) for parent, family in families.items()]
    if sum(is_said) > _MOSTLY * len(families):
        return True
    with_numbers = sum(any(map(str.isdecimal, parent)) for parent in families)
    if with_numbers <= _MOSTLY * len(families) or len(families) < _LEAST_UNNAMED_PARENTS:
        return False
    steps: Counter[int] = Counter()
    for family in families.values():
        steps.update(later - earlier for earlier, later in pairwise(sorted(name.counters[0] for name in family)))
    return len(families) >= _MANY_PARENTS or max(steps.values()) > _MOSTLY * steps.total()
