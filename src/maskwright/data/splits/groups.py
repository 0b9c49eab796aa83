"""Groups of related images, as a spec states them and as their places on the map show."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from maskwright.data import notes
from maskwright.data.facts import SampleFacts
from maskwright.data.splits.near_copies import find_near_copies
from maskwright.io.geo import moved_between
from maskwright.schema.metrics import MIN_GROUPS
from maskwright.schema.sample import GroupMembership, Sample
from maskwright.schema.spec import Groups, Names
from maskwright.schema.splits import Footprint

_MAX_AT_ONE_PLACE = 32
"""More files with the very same place have had it copied into them."""
_SLACK = 0.02
"""Of a side. Tiles that adjoin can share a pixel, or lack one."""
_FRAMES_THAT_COUNT_AS_ONE = 8


class Meeting(NamedTuple):
    first: int
    second: int
    overlaps: bool


def believable(footprints: Sequence[Footprint | None]) -> list[Footprint | None]:
    uses = Counter(footprints)
    return [footprint if uses[footprint] <= _MAX_AT_ONE_PLACE else None for footprint in footprints]


def boxes_of(footprints: Sequence[Footprint | None], crs: str | None = None) -> np.ndarray:
    """[files, 2, 2]: the least and the largest x and y, in `crs` or else the commonest. NaN without a place."""
    if crs is None:
        crs = max(uses := Counter(one.crs for one in footprints if one), key=uses.__getitem__, default="")
    boxes = np.full((len(footprints), 2, 2), np.nan)
    for index, footprint in enumerate(footprints):
        if footprint:
            corners = moved_between(footprint.on_map(), footprint.crs, crs)
            boxes[index] = corners.min(1), corners.max(1)
    return boxes


def shared_sides(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[others, 2]: how much of the smaller one's width and height two boxes share. Below 0, they lie apart."""
    shared = np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])
    return shared / np.minimum(box[1] - box[0], others[:, 1] - others[:, 0])


def overlap(sides: np.ndarray) -> np.ndarray:
    return sides.min(1) > _SLACK


def meetings(boxes: np.ndarray) -> Iterator[Meeting]:
    """Each pair that overlaps or adjoins."""
    placed = np.flatnonzero(~np.isnan(boxes[:, 0, 0]))
    from_west = placed[np.argsort(boxes[placed, 0, 0], kind="stable")]
    wests = boxes[from_west, 0, 0]
    for rank, index in enumerate(from_west.tolist()):
        west, east = boxes[index, :, 0]
        later = from_west[rank + 1 : np.searchsorted(wests, east + _SLACK * (east - west), side="right")]
        sides = shared_sides(boxes[index], boxes[later])
        meets = sides.min(1) >= -_SLACK
        for other, overlaps in zip(later[meets].tolist(), overlap(sides[meets]).tolist(), strict=True):
            yield Meeting(index, other, overlaps)


def across(members: Sequence[int], boxes: np.ndarray) -> list[int]:
    """In the order of their places along the mosaic's longer side."""
    centres = boxes[list(members)].mean(1)
    axis = int(np.ptp(centres, axis=0).argmax())
    return [members[rank] for rank in np.lexsort((centres[:, 1 - axis], centres[:, axis]))]


class Relation(NamedTuple):
    group: str
    membership: GroupMembership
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
    units = groups if len(set(groups)) >= MIN_GROUPS else joined(copies, _stretches(groups, runs))

    footprints = believable([facts.raster.footprint for facts in scanned])
    overlaps = _partners(((first, second) for first, second, do in meetings(boxes_of(footprints)) if do), names)
    near = find_near_copies(scanned).clear
    strays = _partners(((first, second) for first, second in near if groups[first] != groups[second]), names)
    return [
        Relation(
            names[groups[index]],
            GroupMembership(
                names[copies[index]], names[units[index]], places.get(index), overlaps[index], strays[index]
            ),
            footprints[index],
        )
        for index in range(len(names))
    ]


def _partners(pairs: Iterable[tuple[int, int]], names: Sequence[str]) -> dict[int, frozenset[str]]:
    found = defaultdict(set)
    for first, second in pairs:
        found[first].add(names[second])
        found[second].add(names[first])
    return defaultdict(frozenset, {index: frozenset(partners) for index, partners in found.items()})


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


def group_numbers(samples: Sequence[Sample], enough: int) -> np.ndarray:
    """Each one's group. Fewer than `enough` groups, such as one long film, are cut into so many runs of neighbours."""
    names, numbers = np.unique([sample.group for sample in samples], return_inverse=True)
    return numbers if len(names) >= enough else np.arange(len(samples)) * enough // len(samples)


def group_keys(pattern: str, names: Sequence[str]) -> list[Hashable]:
    """The parentheses of the pattern count, if it has any."""
    matches = [re.search(pattern, name) for name in names]
    if not any(matches):
        raise notes.stop("group", f"--group {pattern} matches no image's path, such as {names[0]}.")
    unmatched = [notes.root() / name for name, match in zip(names, matches, strict=True) if not match]
    if unmatched:
        notes.warn("group", "--group does not match these paths, so each is a group of its own.", *unmatched)
    return [(match.groups() or match.group()) if match else index for index, match in enumerate(matches)]


def joined(*partitions: Sequence[Hashable]) -> list[int]:
    """For each position, the first one that it is linked to, through keys that they share in any of the lists."""
    return linked(len(partitions[0]), sharing_a_key(*partitions))


def linked(size: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """For each of so many positions, the first one that these links lead to."""
    ends = np.array(list(links), int).reshape(-1, 2).T
    _, components = connected_components(coo_array((np.ones(ends.shape[1]), ends), shape=(size, size)), directed=False)
    return np.unique(components, return_index=True)[1][components].tolist()


def sharing_a_key(*partitions: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Each position with an earlier one, the first that has its key, list by list."""
    for keys in partitions:
        first_with: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            if (first := first_with.setdefault(key, index)) != index:
                yield index, first
