"""Which files are related: copies, slices, frames, tiles of one parent, one patient's scans."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple

from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.splits import mosaics
from maskwright.datasets.splits.duplicates import joined, linked
from maskwright.datasets.splits.name_families import named_parents, numbered, words_of
from maskwright.datasets.splits.patients import named_patients, patients_of
from maskwright.datasets.splits.series import find_series
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Kin
from maskwright.schema.scores import LEAST_GROUPS
from maskwright.schema.traces import Footprint

_FRAMES_THAT_COUNT_AS_ONE = 8


class Relation(NamedTuple):
    group: str
    kin: Kin
    footprint: Footprint | None


class _Evidence(NamedTuple):
    keys: Sequence[Hashable]
    """Shared by related files."""
    source: str
    runs: Sequence[Sequence[int]] = ()
    """The series or mosaics among them, each in its order."""
    run_that_counts_as_one: int = 1


def find_relations(
    scanned: Sequence[SampleFacts], copies: list[int], splits: Sequence[str], pattern: str | None, notes: Notes
) -> list[Relation]:
    """`copies` is shared by the files that show one picture, and `pattern` is that of --group."""
    names = [notes.name(facts.image) for facts in scanned]
    footprints = mosaics.believable([facts.picture.footprint for facts in scanned])
    boxes = mosaics.boxes_of(footprints)
    meetings = list(mosaics.meetings(boxes))
    overlaps = defaultdict(set)
    for first, second, _ in filter(lambda meeting: meeting.overlaps, meetings):
        overlaps[first].add(names[second])
        overlaps[second].add(names[first])

    if pattern:
        evidence = _Evidence(group_keys(pattern, names, notes), "--group")
    elif all(facts.picture.scan for facts in scanned):
        stated = [facts.picture.scan.patient for facts in scanned if facts.picture.scan]
        evidence = _Evidence(patients_of([facts.image for facts in scanned], stated, notes.root), "their patients")
    else:
        by_place = linked(len(scanned), [(first, second) for first, second, _ in meetings])
        runs = [mosaics.across(members, boxes) for members in _members(by_place) if len(members) > 1]
        evidence = _Evidence(by_place, "their places on the map", runs)
        if sum(map(len, runs)) < len(scanned) / 2:
            by_name = _by_names_and_content(scanned, copies, splits, notes)
            if len(set(by_name.keys)) < len(scanned):
                evidence = by_name._replace(keys=joined(by_place, by_name.keys))

    groups = joined(copies, evidence.keys)
    if groups != copies:
        _say_groups(groups, copies, names, evidence.source, notes)
    places = {index: place for place, index in enumerate(chain(*evidence.runs))}
    units = groups if len(set(groups)) >= LEAST_GROUPS else _shorter_units(evidence, copies)
    return [
        Relation(
            names[groups[index]],
            Kin(names[copies[index]], names[units[index]], places.get(index), frozenset(overlaps[index])),
            footprints[index],
        )
        for index in range(len(scanned))
    ]


def group_keys(pattern: str, names: Sequence[str], notes: Notes) -> list[Hashable]:
    """The parentheses of the pattern count, if it has any."""
    matches = [re.search(pattern, name) for name in names]
    if not any(matches):
        raise notes.stop("group", f"--group {pattern} matches no image's path, such as {names[0]}.")
    unmatched = [notes.root / name for name, match in zip(names, matches, strict=True) if not match]
    if unmatched:
        notes.warn("group", "--group does not match these paths, so each is a group of its own.", *unmatched)
    return [(match.groups() or match.group()) if match else index for index, match in enumerate(matches)]


def _by_names_and_content(
    scanned: Sequence[SampleFacts], copies: list[int], splits: Sequence[str], notes: Notes
) -> _Evidence:
    images = [facts.image for facts in scanned]
    patients = named_patients(images, notes.root)
    if patients and len(set(patients)) < len(patients):
        return _Evidence(patients, "the patients in their names")

    names = words_of(images, splits, notes.root)
    parents = named_parents(names)
    series = find_series([numbered(name) for name in names], [facts.thumbnail for facts in scanned])
    in_series = linked(len(images), [(run[0], index) for run in series for index in run])
    if parents is None or _name_kinds_of_copies(parents, copies):
        return _Evidence(in_series, "their likeness as slices or frames", series, _FRAMES_THAT_COUNT_AS_ONE)
    return _Evidence(joined(parents, in_series), "their names", series, _FRAMES_THAT_COUNT_AS_ONE)


def _name_kinds_of_copies(parents: Sequence[Hashable], copies: list[int]) -> bool:
    """As in `rot90_01` and `rot180_01`, where most pictures turn up under several first words."""
    spread = [len({parents[index] for index in members}) > 1 for members in _members(copies)]
    return sum(spread) > len(spread) / 2


def _members(keys: Sequence[Hashable]) -> list[list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return list(found.values())


def _shorter_units(evidence: _Evidence, copies: list[int]) -> list[int]:
    """Too few series give no interval. Stretches of them give one that holds for these series."""
    keys = list(evidence.keys)
    for number, run in enumerate(evidence.runs):
        for place, index in enumerate(run):
            keys[index] = "stretch", number, place // evidence.run_that_counts_as_one
    return joined(copies, keys)


def _say_groups(groups: list[int], copies: list[int], names: Sequence[str], source: str, notes: Notes) -> None:
    other, first = next((index, first) for index, first in enumerate(groups) if first != copies[index])
    sizes = sorted(map(len, _members(groups)))
    spread = f"{sizes[0]:,}" if sizes[0] == sizes[-1] else f"{sizes[0]:,} to {sizes[-1]:,}"
    remedy = "" if source == "--group" else " --group sets other groups."
    if len(sizes) == 1:
        notes.assume(f"By {source}, all {spread} files are one group.{remedy}")
        return
    notes.assume(
        f"By {source}, the files form {len(sizes):,} groups of {spread}. "
        f"Those of one, as {names[first]} and {names[other]}, belong in one split.{remedy}"
    )
