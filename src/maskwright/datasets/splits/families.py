"""Which files are related: copies, slices, frames, tiles of one parent, one patient's scans."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.splits import mosaics
from maskwright.datasets.splits.duplicates import find_copies
from maskwright.datasets.splits.groups import as_lists, group_keys, joined, linked, members
from maskwright.datasets.splits.name_families import named_parents, numbered, words_of
from maskwright.datasets.splits.patients import named_patients, patients_of
from maskwright.datasets.splits.series import find_series
from maskwright.schema.catalog import Notes
from maskwright.schema.spec import Groups, Names


class _Evidence(NamedTuple):
    keys: Sequence[Hashable]
    """Shared by related files."""
    source: str
    series: Sequence[Sequence[int]] = ()
    mosaics: Sequence[Sequence[int]] = ()


def find_groups(scanned: Sequence[SampleFacts], splits: Sequence[str], pattern: str | None, notes: Notes) -> Groups:
    """`pattern` is that of --group."""
    names = [notes.name(facts.image) for facts in scanned]
    copies = find_copies(scanned)
    if pattern:
        evidence = _Evidence(group_keys(pattern, names, notes), "--group")
    elif all(facts.picture.scan for facts in scanned):
        stated = [facts.picture.scan.patient for facts in scanned if facts.picture.scan]
        evidence = _Evidence(patients_of([facts.image for facts in scanned], stated, notes.root), "their patients")
    else:
        boxes = mosaics.boxes_of(mosaics.believable([facts.picture.footprint for facts in scanned]))
        by_place = linked(len(scanned), [(first, second) for first, second, _ in mosaics.meetings(boxes)])
        runs = [mosaics.across(tiles, boxes) for tiles in members(by_place) if len(tiles) > 1]
        evidence = _Evidence(by_place, "their places on the map", mosaics=runs)
        if sum(map(len, runs)) < len(scanned) / 2:
            by_name = _by_names_and_content(scanned, copies, splits, notes)
            if len(set(by_name.keys)) < len(scanned):
                evidence = by_name._replace(keys=joined(by_place, by_name.keys))

    groups = joined(copies, evidence.keys)
    if groups != copies:
        _say_groups(groups, copies, names, evidence.source, notes)

    def named(runs: Sequence[Sequence[int]]) -> tuple[Names, ...]:
        return tuple(tuple(names[index] for index in run) for run in runs)

    return Groups(
        as_lists(evidence.keys, names), as_lists(copies, names), named(evidence.series), named(evidence.mosaics)
    )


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
        return _Evidence(in_series, "their likeness as slices or frames", series)
    return _Evidence(joined(parents, in_series), "their names", series)


def _name_kinds_of_copies(parents: Sequence[Hashable], copies: list[int]) -> bool:
    """As in `rot90_01` and `rot180_01`, where most pictures turn up under several first words."""
    spread = [len({parents[index] for index in same}) > 1 for same in members(copies)]
    return sum(spread) > len(spread) / 2


def _say_groups(groups: list[int], copies: list[int], names: Sequence[str], source: str, notes: Notes) -> None:
    other, first = next((index, first) for index, first in enumerate(groups) if first != copies[index])
    sizes = sorted(map(len, members(groups)))
    spread = f"{sizes[0]:,}" if sizes[0] == sizes[-1] else f"{sizes[0]:,} to {sizes[-1]:,}"
    remedy = "" if source == "--group" else " --group sets other groups."
    if len(sizes) == 1:
        notes.assume(f"By {source}, all {spread} files are one group.{remedy}")
        return
    notes.assume(
        f"By {source}, the files form {len(sizes):,} groups of {spread}. "
        f"Those of one, as {names[first]} and {names[other]}, belong in one split.{remedy}"
    )
