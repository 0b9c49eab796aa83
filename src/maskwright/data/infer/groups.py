"""Finding related files: slices, frames, tiles of one parent, one patient's scans."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.facts import SampleFacts
from maskwright.data.infer import path_words
from maskwright.data.infer.duplicates import find_copies, name_of
from maskwright.data.splits import groups as mosaics
from maskwright.data.splits.groups import as_lists, group_keys, joined, linked, members
from maskwright.data.splits.near_copies import Comparable, find_near_copies
from maskwright.schema.spec import Groups, Names
from maskwright.support.files import stem_of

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
_MIN_MEAN_SIZE = 1.5
_MIN_UNNAMED_PARENTS = 3
_MANY_PARENTS = 8
"""Fewer numbers before a counter may be years or cameras, unless it counts evenly."""
_MOSTLY = 0.6
_MIN_LENGTH = 8
"""To be judged alone. Shorter runs of names are judged together, against each other."""
_MIN_LIKENESS = 0.2
_MIN_LEAD = 0.1
"""Both are correlations of thumbnails. Among very like ones, twice as far is lead enough."""
_MIN_FRACTION_NEARER = 0.85
_BREAK = 0.25
"""Of the way from the likeness of strangers to that of neighbours. Below it, a new series starts."""
_PATIENT_WORDS = re.compile(r"patient|pat|pt|p|subject|subj|sub|participant|case|donor|animal|mouse")
_MAX_SCANS = 12
"""Of one patient, as a rule. A number that more files share is that of a site or a year."""
_MIN_PATIENTS = 3
_YEARS = range(1990, 2040)


class Numbered(NamedTuple):
    """A name, cut before the numbers that end it."""

    parent: Words
    counters: tuple[int, ...]
    is_member: bool = False
    """Whether a word such as `slice` says so."""


def words_of(images: Sequence[Path], splits: Sequence[str], root: Path) -> list[Words]:
    """Without what all names end in. A split counts only if the names start again in each."""
    names = [telling_words(path_words.folders(image, root), image) for image in images]
    while len(set(names)) > 1 and all(names) and len({name[-1] for name in names}) == 1:
        names = [name[:-1] for name in names]
    if len(set(zip(splits, names, strict=True))) > len(set(names)):
        return [(split, *name) for split, name in zip(splits, names, strict=True)]
    return names


def telling_words(folders: Sequence[str], image: Path | None = None) -> Words:
    """Those of the folders and of the image's own name."""
    stem = name_of(image)[1] if image else ""
    words = (word for name in (*folders, stem) for word in path_words.all_words(name))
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


def as_firsts(names: Sequence[Words]) -> list[Words]:
    """`x_1` becomes `x` if there is an `x`: the first of a family often has no counter. `image (1)` to `image (99)` are no family."""
    known, sizes = set(names), Counter(name[:-1] for name in names if name and name[-1].isdecimal())
    firsts = {first for first, size in sizes.items() if first in known and size < min(_MAX_SCANS, len(names) / 2)}
    return [name[:-1] if name[:-1] in firsts and name[-1].isdecimal() else name for name in names]


def named_parents(names: Sequence[Words]) -> list[Hashable] | None:
    """A key for each name, if the names alone show that files share parents."""
    for counters, are_parents in ((2, _are_cut_into_grids), (1, _are_counted_through)):
        cut = [numbered(name, counters) for name in names]
        families = defaultdict(list)
        for name in cut:
            if name.counters:
                families[name.parent].append(name)
        members = sum(map(len, families.values()))
        if len(families) > 1 and members >= _MIN_MEAN_SIZE * len(families) and are_parents(families):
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
    if with_numbers <= _MOSTLY * len(families) or len(families) < _MIN_UNNAMED_PARENTS:
        return False
    steps: Counter[int] = Counter()
    for family in families.values():
        steps.update(later - earlier for earlier, later in pairwise(sorted(name.counters[0] for name in family)))
    return len(families) >= _MANY_PARENTS or max(steps.values()) > _MOSTLY * steps.total()


def find_series(names: Sequence[Numbered], thumbnails: Sequence[np.ndarray]) -> list[list[int]]:
    """The positions of each series' members, in its order."""
    by_parent = defaultdict(list)
    for index in sorted(range(len(names)), key=names.__getitem__):
        if names[index].counters:
            by_parent[names[index].parent].append(index)
    long = [[run] for run in by_parent.values() if len(run) >= _MIN_LENGTH]
    short = [run for run in by_parent.values() if 1 < len(run) < _MIN_LENGTH]

    found = []
    for runs in [*long, short]:
        if sum(len(run) - 1 for run in runs) < _MIN_LENGTH - 1:
            continue
        near, far = _likeness(runs, thumbnails)
        lead = np.median(near) - np.median(far)
        is_clear = lead >= min(_MIN_LEAD, max(1 - np.median(near), _MIN_LEAD / 10))
        if np.median(near) < _MIN_LIKENESS or not is_clear or (near > far).mean() < _MIN_FRACTION_NEARER:
            continue
        if len(by_parent) > 1:
            found += runs
        else:  # Several stacks may have been numbered through.
            breaks = np.flatnonzero(near < np.median(far) + _BREAK * lead) + 1
            found += [part.tolist() for part in np.split(runs[0], breaks)]
    return found


def _likeness(runs: list[list[int]], thumbnails: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each but the last of a run: to the next, and to the one that is half of all files away."""
    order = [index for run in runs for index in run]
    has_next = np.array([index != run[-1] for run in runs for index in run])
    rows = np.stack([thumbnails[index].ravel() for index in order]).astype(np.float32)
    near, far = ((rows * np.roll(rows, -lag, 0)).mean(1) for lag in (1, len(order) // 2))
    return near[has_next], far[has_next]


def patients_of(images: Sequence[Path], stated: Sequence[str], root: Path) -> list[Hashable]:
    """A key for each image. `stated` has the IDs from headers, which anonymisers may have made all alike."""
    if all(stated) and len(set(stated)) > 1:
        return list(stated)

    named = named_patients(images, root)
    if named:
        return named

    names = [_words(image, root) for image in images]
    has_years = all(int(word) in _YEARS for words in names for word in words if word.isdecimal() and len(word) == 4)
    for starts in zip(*(_up_to_numbers(words, has_years=has_years) for words in names), strict=False):
        sizes = Counter(starts)
        if len(sizes) >= _MIN_PATIENTS and len(images) / len(sizes) <= _MAX_SCANS:
            return list(starts)
    return list(images)


def named_patients(images: Sequence[Path], root: Path) -> list[Hashable]:
    """A key for each image, or none at all unless each name has a patient, and they are not all one."""
    named = [_up_to_patient(_words(image, root)) for image in images]
    return list(named) if all(named) and len(set(named)) > 1 else []


def _words(image: Path, root: Path) -> tuple[str, ...]:
    names = (*path_words.folders(image, root), stem_of(image))
    return tuple(word for name in names for word in path_words.all_words(name))


def _up_to_patient(words: tuple[str, ...]) -> tuple[str, ...]:
    """`patient`, `7` for `train/patient7/frame1`. A site's folder before it stays, since each may count from 1."""
    for place in range(1, len(words)):
        if words[place].isdecimal() and _PATIENT_WORDS.fullmatch(words[place - 1]):
            return tuple(word for word in words[: place + 1] if word not in path_words.KNOWN | {"tr", "ts"})
    return ()


def _up_to_numbers(words: Words, *, has_years: bool) -> Iterator[Words]:
    """The start of a name, up to each of its numbers in turn. A year is none, unless the name ends in it."""
    for place, word in enumerate(words):
        if word.isdecimal() and not (has_years and len(word) == 4 and word != words[-1]):
            yield words[: place + 1]


class _Evidence(NamedTuple):
    keys: Sequence[Hashable]
    """Shared by related files."""
    source: str
    series: Sequence[Sequence[int]] = ()
    mosaics: Sequence[Sequence[int]] = ()


def find_groups(scanned: Sequence[SampleFacts], splits: Sequence[str], pattern: str | None) -> Groups:
    """`pattern` is that of --group."""
    names = [notes.name(facts.image) for facts in scanned]
    copies, near = find_copies(scanned), find_near_copies(scanned)
    if pattern:
        evidence = _Evidence(group_keys(pattern, names), "--group")
    elif all(facts.raster.scan for facts in scanned):
        stated = [facts.raster.scan.patient for facts in scanned if facts.raster.scan]
        evidence = _Evidence(patients_of([facts.image for facts in scanned], stated, notes.root()), "their patients")
    else:
        boxes = mosaics.boxes_of(mosaics.believable([facts.raster.footprint for facts in scanned]))
        by_place = linked(len(scanned), [(first, second) for first, second, _ in mosaics.meetings(boxes)])
        runs = [mosaics.across(tiles, boxes) for tiles in members(by_place) if len(tiles) > 1]
        evidence = _Evidence(by_place, "their places on the map", mosaics=runs)
        if sum(map(len, runs)) < len(scanned) / 2:
            by_name = by_names_and_content(scanned, near.joining(copies), splits)
            if len(set(by_name.keys)) < len(scanned):
                evidence = by_name._replace(keys=joined(by_place, by_name.keys))

    copies = _without_neighbours(copies, evidence.series)
    groups = joined(copies, evidence.keys)
    if not pattern and (regrouped := joined(near.joining(groups))) != groups:
        source = "their content" if groups == copies else f"{evidence.source} and their content"
        groups, evidence = regrouped, evidence._replace(keys=regrouped, source=source)
    if groups != copies:
        _say_groups(groups, copies, names, evidence.source)

    def named(runs: Sequence[Sequence[int]]) -> tuple[Names, ...]:
        return tuple(tuple(names[index] for index in run) for run in runs)

    return Groups(
        as_lists(evidence.keys, names), as_lists(copies, names), named(evidence.series), named(evidence.mosaics)
    )


def _without_neighbours(copies: list[int], series: Sequence[Sequence[int]]) -> list[int]:
    """Serial sections can each pass for a copy of the next."""
    whole = {index for run in series if len({copies[index] for index in run}) < len(run) / 2 for index in run}
    return joined([(index,) if index in whole else first for index, first in enumerate(copies)])


def by_names_and_content(scanned: Sequence[Comparable], copies: list[int], splits: Sequence[str]) -> _Evidence:
    images = [facts.image for facts in scanned]
    patients = named_patients(images, notes.root())
    if patients and len(set(patients)) < len(patients):
        return _Evidence(patients, "the patients in their names")

    names = words_of(images, splits, notes.root())
    firsts = as_firsts(names)
    parents = named_parents(firsts) or (list(firsts) if firsts != names else None)
    series = find_series([numbered(name) for name in names], [facts.thumbnail for facts in scanned])
    in_series = linked(len(images), [(run[0], index) for run in series for index in run])
    if parents is None or _name_kinds_of_copies(parents, copies):
        return _Evidence(in_series, "their similarity as slices or frames", series)
    return _Evidence(joined(parents, firsts, in_series), "their names", series)


def _name_kinds_of_copies(parents: Sequence[Hashable], copies: list[int]) -> bool:
    """As in `rot90_01` and `rot180_01`, or the exposures `exp1_17` and `exp2_18`, where most images turn up under several first words."""
    spread = [len({parents[index] for index in same}) > 1 for same in members(copies)]
    return sum(spread) > len(spread) / 2


def _say_groups(groups: list[int], copies: list[int], names: Sequence[str], source: str) -> None:
    other, first = next((index, first) for index, first in enumerate(groups) if first != copies[index])
    sizes = sorted(map(len, members(groups)))
    spread = f"{sizes[0]:,}" if sizes[0] == sizes[-1] else f"{sizes[0]:,} to {sizes[-1]:,}"
    remedy = "" if source == "--group" else " --group sets other groups."
    if len(sizes) == 1:
        notes.assume(f"By {source}, all {spread} files are one group.{remedy}")
        return
    notes.assume(
        f"By {source}, the files form {len(sizes):,} groups of {spread}. "
        f"For example, {names[first]} and {names[other]} stay in one split.{remedy}"
    )
