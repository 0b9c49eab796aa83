"""Groups of related images: each sample's place among its relatives, from those that a spec states."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from maskwright.datasets.scan.facts import SampleFacts
from maskwright.datasets.splits import mosaics
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Kin
from maskwright.schema.scores import LEAST_GROUPS
from maskwright.schema.spec import Groups, Names
from maskwright.schema.traces import Footprint

_FRAMES_THAT_COUNT_AS_ONE = 8


class Relation(NamedTuple):
    group: str
    kin: Kin
    footprint: Footprint | None


def relations(scanned: Sequence[SampleFacts], names: Sequence[str], related: Groups) -> list[Relation]:
    """Equal files are always copies, and overlaps follow from the places on the map."""
    position = {name: index for index, name in enumerate(names)}

    def present(lists: Iterable[Names]) -> list[list[int]]:
        return [[position[name] for name in listed if name in position] for listed in lists]

    def keys(lists: Iterable[Names]) -> list[int]:
        return linked(len(names), ((found[0], index) for found in present(lists) for index in found))

    copies = joined([facts.image_digest for facts in scanned], keys(related.copies))
    groups = joined(copies, keys((*related.groups, *related.series, *related.mosaics)))
    runs = [(run, _FRAMES_THAT_COUNT_AS_ONE) for run in present(related.series)]
    runs += [(run, 1) for run in present(related.mosaics)]
    places = {index: place for place, index in enumerate(index for run, _ in runs for index in run)}
    units = groups if len(set(groups)) >= LEAST_GROUPS else joined(copies, _stretches(groups, runs))

    footprints = mosaics.believable([facts.picture.footprint for facts in scanned])
    overlaps = defaultdict(set)
    for first, second, do_overlap in mosaics.meetings(mosaics.boxes_of(footprints)):
        if do_overlap:
            overlaps[first].add(names[second])
            overlaps[second].add(names[first])
    return [
        Relation(
            names[groups[index]],
            Kin(names[copies[index]], names[units[index]], places.get(index), frozenset(overlaps[index])),
            footprints[index],
        )
        for index in range(len(names))
    ]


def _stretches(groups: list[int], runs: list[tuple[list[int], int]]) -> list[Hashable]:
    """Too few series give no interval. Stretches of them, of the given lengths, give one that holds for these series."""
    keys: list[Hashable] = list(groups)
    for number, (run, length) in enumerate(runs):
        for place, index in enumerate(run):
            keys[index] = number, place // length
    return keys


def as_lists(keys: Sequence[Hashable], names: Sequence[str]) -> tuple[Names, ...]:
    """The names that share a key, without those that stand alone."""
    return tuple(tuple(names[index] for index in found) for found in members(keys) if len(found) > 1)


def members(keys: Sequence[Hashable]) -> list[list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return list(found.values())


def group_keys(pattern: str, names: Sequence[str], notes: Notes) -> list[Hashable]:
    """The parentheses of the pattern count, if it has any."""
    matches = [re.search(pattern, name) for name in names]
    if not any(matches):
        raise notes.stop("group", f"--group {pattern} matches no image's path, such as {names[0]}.")
    unmatched = [notes.root / name for name, match in zip(names, matches, strict=True) if not match]
    if unmatched:
        notes.warn("group", "--group does not match these paths, so each is a group of its own.", *unmatched)
    return [(match.groups() or match.group()) if match else index for index, match in enumerate(matches)]


def joined(*partitions: Sequence[Hashable]) -> list[int]:
    """For each position, the first one that it is linked to, through keys that they share in any of the lists."""
    return linked(len(partitions[0]), sharing_a_key(*partitions))


def linked(size: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """For each of so many positions, the first one that these links lead to."""
    groups = DisjointSet(range(size))
    for index, other in links:
        groups.merge(index, other)
    return firsts(groups)


def sharing_a_key(*partitions: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Each position with the first one that has its key, list by list."""
    for keys in partitions:
        first_with: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            yield index, first_with.setdefault(key, index)


def firsts(groups: DisjointSet) -> list[int]:
    first_under: dict[int, int] = {}
    return [first_under.setdefault(groups[index], index) for index in range(len(groups))]
