"""Copies that are known by name, as `a_rot_3` is of `a`. The pixels must agree: `black_rot_3` is a disease of vines."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, islice
from pathlib import Path
from string import digits

from maskwright.support.names import stem_of

_ROBOFLOW_MARK = re.compile(r"\.rf\.[0-9a-f]{16,}$", re.IGNORECASE)
_AUGMENTATION_MARK = re.compile(
    r"[ _-](aug(mented)?|[hv]?flip(ped)?|rot(ated?)?|mirror(ed)?|copy)[ _-]?\d*$", re.IGNORECASE
)
_MOST_PAIRS_TRIED = 6
_PAIRS_OF_A_LARGE_FAMILY = 2
"""So many must match, so that one picture that was saved twice does not speak for hundreds."""
_FAMILIES_THAT_PROVE_A_HABIT = 8

Name = tuple[Path | None, str]
"""A folder and a stem."""
Family = dict[str, int]
"""For each mark that follows one name, such as `_rot_3`, the position of a picture. The original's mark is empty."""


def name_of(image: Path) -> Name:
    """Roboflow's copies, `a.rf.<hash>`, have one name. It spreads them over folders, so that name has no folder."""
    stem = _ROBOFLOW_MARK.sub("", stem_of(image))
    return (image.parent if stem == stem_of(image) else None), stem


def families(images: Sequence[Path]) -> list[Family]:
    """One mark at a time: `a_rot_1_flip` is in the family of `a_rot_1`, and that is in the family of `a`."""
    found: dict[Name, Family] = defaultdict(dict)
    shortest_first = sorted(range(len(images)), key=lambda index: len(stem_of(images[index])))
    for index in shortest_first:
        folder, stem = name_of(images[index])
        found[folder, stem].setdefault("", index)
        while mark := _AUGMENTATION_MARK.search(stem):
            stem = stem[: mark.start()]
            found[folder, stem].setdefault(mark.group(), index)
    return [family for family in found.values() if len(family) > 1]


def confirmed_families(images: Sequence[Path], match: Callable[[int, int], bool]) -> Iterator[Family]:
    """Those whose pictures `match`. Copies that are changed past recognition are carried by the others.

    Once several families with the same marks are confirmed, a script made them, and the rest are not read.
    """
    confirmed: Counter[tuple[str, ...]] = Counter()
    refuted: Counter[tuple[str, ...]] = Counter()
    for family in families(images):
        marks = tuple(sorted(mark.rstrip(digits) for mark in family))
        is_habit = confirmed[marks] >= _FAMILIES_THAT_PROVE_A_HABIT * (1 + refuted[marks])
        if is_habit or _members_match(list(family.values()), match):
            confirmed[marks] += 1
            yield family
        else:
            refuted[marks] += 1


def _members_match(members: list[int], match: Callable[[int, int], bool]) -> bool:
    needed = _PAIRS_OF_A_LARGE_FAMILY if len(members) > _MOST_PAIRS_TRIED else 1
    for first, second in islice(combinations(members, 2), _MOST_PAIRS_TRIED):
        needed -= match(first, second)
        if not needed:
            return True
    return False
