"""Which unlabelled images are relatives of held-out ones, by the grouping that the splits use."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from maskwright.data import notes
from maskwright.data.infer import path_words
from maskwright.data.infer.duplicates import find_copies, named_copies
from maskwright.data.infer.groups import Words, by_names_and_content, find_series, numbered, telling_words, words_of
from maskwright.data.infer.path_words import without_numbers
from maskwright.data.splits.groups import believable, boxes_of, group_keys, joined, linked, meetings, members
from maskwright.data.splits.near_copies import find_near_copies
from maskwright.schema.catalog import Catalog
from maskwright.schema.sample import GAP, UNLABELLED, Sample

COPY = "copy"
OVERLAP = "overlap"
GROUP = "group"
NEAR = "near"
_HELD_OUT = ("val", "test")
_FOLDERS_ABOVE = 3
"""The unlabelled folder's own name and its parents' can be a patient's, as in `case_7/ct/images`."""
_MIN_SHARED_WORDS = 2
"""One is enough at the start of a file's own name, if it is no number or is all of a labelled name."""
_ROWS_AT_ONCE = 256
_MIN_LIKENESS = 0.5
"""A correlation of thumbnails. Below it, no member of a group without an order is nearer than another."""


class _Image(NamedTuple):
    image: Path
    image_digest: str
    thumbnail: np.ndarray


class _Place(NamedTuple):
    """Where an image lies, or would lie, among the labelled ones."""

    path: Path
    split: str
    """As the data states it."""


def find_relatives(catalog: Catalog, new: Sequence[Sample], source: Path) -> dict[str, str]:
    """By name, how each relative among the `new` samples from `source` is one. The catalog has their thumbnails too."""
    labelled = sorted(catalog.samples, key=lambda sample: not _is_held_out(sample))
    if not new or not _is_held_out(labelled[0]):
        return {}
    samples = [*labelled, *new]
    images = [_Image(one.image, one.image_digest, catalog.thumbnails[one.name]) for one in samples]
    with notes.collecting(catalog.spec.root):  # What the grouping notes is for labelled data.
        copies = _copies(images)
        search = _Search(samples, images, copies, _places(catalog, labelled, new, source, copies))
        reasons: dict[int, str] = {}
        for index, reason in search.relatives(catalog, source):
            reasons.setdefault(copies[index], reason)
    return {
        one.name: reasons[copies[index]] for index, one in enumerate(new, len(labelled)) if copies[index] in reasons
    }


def _is_held_out(sample: Sample) -> bool:
    """A scene in parts is trained on too."""
    return sample.split in _HELD_OUT or sample.cut is not None


def _copies(images: Sequence[_Image]) -> list[int]:
    """`a_flip` can be a copy of `a` in any folder."""
    copies = find_copies(images)
    without_folders = [Path(one.image.name) for one in images]
    named = named_copies(images, without_folders, lambda index, other: copies[index] == copies[other])
    return joined(copies, linked(len(images), named))


def _tails(parts: Sequence[str]) -> list[Words]:
    """The telling words of a path, from each of its parts on."""
    words = telling_words(parts[:-1], Path(parts[-1]))
    lengths = [len(telling_words((folder,))) for folder in parts[:-1]]
    return [words[sum(lengths[:start]) :] for start in range(len(parts))]


class _Layout:
    """The labelled images' paths, by how each of their tails starts."""

    def __init__(self, catalog: Catalog, labelled: Sequence[Sample]) -> None:
        self._root = catalog.spec.root
        self._found: dict[tuple[Words | None, Words], dict[Words, tuple[_Place, int]]] = defaultdict(dict)
        """By a tail's form, or None for any, and its first words: for the words before it, a path and where it is cut."""
        for sample in labelled:
            place = _Place(sample.image, catalog.spec.splits.get(sample.name, ""))
            tails = _tails((*path_words.folders(sample.image, self._root), sample.image.name))
            for cut, tail in enumerate(tails):
                if cut and tail == tails[cut - 1]:
                    continue
                before, form = tails[0][: len(tails[0]) - len(tail)], without_numbers(tail)
                for length in range(len(tail) + 1):
                    self._found[form, tail[:length]].setdefault(before, (place, cut))
                    if length >= min(_MIN_SHARED_WORDS, len(tail)) or (length and not tail[0].isdecimal()):
                        self._found[None, tail[:length]].setdefault(before, (place, cut))

    def place(self, parts: Sequence[str]) -> _Place | None:
        """The longest tail of the form of a labelled one counts, or else one that starts as a labelled one does."""
        tails = _tails(parts)
        for by_form in (True, False):
            for start, tail in enumerate(tails):
                least = 0 if by_form else 1 if tail == tails[-1] else _MIN_SHARED_WORDS
                form = without_numbers(tail) if by_form else None
                keys = ((form, tail[:length]) for length in range(len(tail), least - 1, -1))
                found = next(filter(None, map(self._found.get, keys)), {})
                if tail and (() in found or len(found) == 1):  # With more, the name does not say which folder.
                    return self._moved(parts[start:], *(found.get(()) or next(iter(found.values()))))
        return None

    def _moved(self, parts: Sequence[str], beside: _Place, cut: int) -> _Place:
        folders = path_words.folders(beside.path, self._root)
        if telling_words(folders[cut:]) == telling_words(parts[:-1]):
            return beside._replace(path=beside.path.with_name(parts[-1]))
        return beside._replace(path=self._root.joinpath(*folders[:cut], *parts))


def _parts(sample: Sample, source: Path) -> tuple[str, ...]:
    return sample.image.parts[max(1, len(source.parts) - _FOLDERS_ABOVE) :]


def _places(
    catalog: Catalog, labelled: Sequence[Sample], new: Sequence[Sample], source: Path, copies: list[int]
) -> dict[int, _Place]:
    """By position among both. A new image whose name is like no labelled one has none."""
    places = {index: _Place(one.image, catalog.spec.splits.get(one.name, "")) for index, one in enumerate(labelled)}
    layout = _Layout(catalog, labelled)
    moved = {index: layout.place(_parts(one, source)) for index, one in enumerate(new, len(labelled))}

    # Bare counters, as in `frame_7`, are those of another film where they are taken by other images.
    taken = {_words(place.path): copies[index] for index, place in reversed(places.items())}
    are_bare = len({numbered(words).parent for words in taken}) == 1
    for in_folder in members([one.image.parent for one in new]):
        found = {index: place for index in (len(labelled) + one for one in in_folder) if (place := moved[index])}
        alike = [taken[name] == copies[index] for index in found if (name := _words(found[index].path)) in taken]
        if not are_bare or sum(alike) >= len(alike) / 2:
            places |= found
    return places


def _words(path: Path) -> Words:
    return telling_words(path_words.folders(path, notes.root()), path)


class _Search:
    """Among the labelled samples, and after them the unlabelled ones."""

    def __init__(self, samples: list[Sample], images: list[_Image], copies: list[int], places: dict[int, _Place]):
        self._samples, self._images, self._copies, self._places = samples, images, copies, places
        self._is_held = np.array([_is_held_out(sample) for sample in samples])
        self._splits = np.array([sample.split for sample in samples])
        self._boxes = boxes_of(believable([sample.footprint for sample in samples]))
        paths, splits = zip(*places.values(), strict=True)
        self._names = dict(zip(places, words_of(paths, splits, notes.root()), strict=True))

        names = {index: numbered(words) for index, words in self._names.items()}
        series = find_series(list(names.values()), [images[index].thumbnail for index in names])
        placed = list(names)
        in_order = [placed[run[0]] for run in series]
        in_order += [index for index in placed if samples[index].membership.place is not None]
        parents = {names[index].parent for index in in_order}
        frames = {index: name for index, name in names.items() if name.counters and name.parent in parents}
        everyone = range(len(samples))
        self._series = np.array(joined([frames[index].parent if index in frames else index for index in everyone]))
        self._counters = np.array([frames[index].counters[0] if index in frames else 0 for index in everyone], float)

    def relatives(self, catalog: Catalog, source: Path) -> Iterator[tuple[int, str]]:
        """Their positions, the closest kind first. Copies of these are relatives too."""
        held = np.flatnonzero(self._is_held).tolist()
        yield from ((index, COPY) for index in held)
        yield from ((index, COPY) for index in self._named_after(held))
        for first, second in find_near_copies(self._images).clear:
            if self._is_held[first] != self._is_held[second]:
                yield (second if self._is_held[first] else first), NEAR
        meeting = list(meetings(self._boxes))
        for first, second, overlaps in meeting:
            if overlaps and self._is_held[first] != self._is_held[second]:
                yield (second if self._is_held[first] else first), OVERLAP

        # Each kind of group is judged alone, so that a blank slice in two patients does not make them one.
        if pattern := catalog.options.group or catalog.spec.related.pattern:
            groups = members(self._by_pattern(pattern, source))
        else:
            groups = members(linked(len(self._samples), [(first, second) for first, second, _ in meeting]))
            groups += self._by_names_and_content(list(self._places))
            # One odd name can undo a rule that all names must follow.
            known = [words for index, words in self._names.items() if self._splits[index] != UNLABELLED]
            starts = {without_numbers(words[:_MIN_SHARED_WORDS]) for words in known}
            usual = [
                index for index, words in self._names.items() if without_numbers(words[:_MIN_SHARED_WORDS]) in starts
            ]
            if len(usual) < len(self._places):
                groups += self._by_names_and_content(usual)
        for group in [*groups, *self._as_stated(catalog)]:
            yield from self._in_group(np.array(group))

    def _named_after(self, held: list[int]) -> Iterator[int]:
        """As `town_256_512` and `town_dark` are after `town`."""
        originals = {self._names[index] for index in held}
        for index, words in self._names.items():
            if self._splits[index] == UNLABELLED and any(words[:end] in originals for end in range(1, len(words))):
                yield index

    def _by_pattern(self, pattern: str, source: Path) -> list[Hashable]:
        """An unlabelled image is tried where it would lie, in its own folder, and with the folders above that."""
        tried = [(index, notes.name(place.path)) for index, place in self._places.items()]
        for index in np.flatnonzero(self._splits == UNLABELLED).tolist():
            sample = self._samples[index]
            tried += [(index, notes.name(sample.image, source)), (index, "/".join(_parts(sample, source)))]
        keys = group_keys(pattern, [name for _, name in tried])
        known = {key for (index, _), key in zip(tried, keys, strict=True) if self._splits[index] != UNLABELLED}
        found = {index: key for (index, _), key in zip(tried[::-1], keys[::-1], strict=True) if key in known}
        return [(found[index],) if index in found else index for index in range(len(self._samples))]

    def _by_names_and_content(self, placed: list[int]) -> list[list[int]]:
        images = [self._images[index]._replace(image=self._places[index].path) for index in placed]
        copies = joined([self._copies[index] for index in placed])
        evidence = by_names_and_content(images, copies, [self._places[index].split for index in placed])
        return [[placed[member] for member in group] for group in members(evidence.keys)]

    def _as_stated(self, catalog: Catalog) -> list[list[int]]:
        """The data's own groups, each with the unlabelled images whose names start as only its members' do."""
        position = {sample.name: index for index, sample in enumerate(self._samples)}
        starting = defaultdict(list)
        for index, words in self._names.items():
            for end in range(1, len(words) + 1):
                starting[words[:end]].append(index)
        groups = []
        for names in (*catalog.spec.related.groups, *catalog.spec.related.series):
            stated = {position[name] for name in names if name in position}
            found = starting[tuple(os.path.commonprefix([self._names[index] for index in stated]))]
            if found and stated == {index for index in found if self._splits[index] != UNLABELLED}:
                groups.append(found)
        return groups

    def _in_group(self, group: np.ndarray) -> Iterator[tuple[int, str]]:
        held = group[self._is_held[group]]
        new, trained, gap = (group[self._splits[group] == split] for split in (UNLABELLED, "train", GAP))
        if not len(held) or not len(new):
            return
        if not len(trained):
            yield from ((index, GROUP) for index in new.tolist())
            return
        for distances in (self._on_map, self._in_series, self._by_likeness):
            to_held, to_trained = (_least(distances, new, others) for others in (held, trained))
            of_gap = _least(distances, gap[:0] if distances == self._by_likeness else gap, held)
            is_near = (to_held < to_trained) | (to_held <= of_gap[np.isfinite(of_gap)].max(initial=-1))
            yield from ((index, NEAR) for index in new[is_near].tolist())
            new = new[np.isinf(to_held)]

    def _on_map(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Distances [rows, columns], as the next two give. They are infinite where this measure says nothing."""
        return np.nan_to_num(cdist(self._boxes[rows].mean(1), self._boxes[columns].mean(1)), nan=np.inf)

    def _in_series(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        apart = np.abs(self._counters[rows, None] - self._counters[columns])
        return np.where(self._series[rows, None] == self._series[columns], apart, np.inf)

    def _by_likeness(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        first, second = (
            np.array([self._images[index].thumbnail.ravel() for index in side], np.float32) for side in (rows, columns)
        )
        likeness = first @ second.T / first.shape[1]
        return np.where(likeness < _MIN_LIKENESS, np.inf, 1 - likeness)


def _least(
    distances: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """For each of the rows, the distance to the nearest of the columns."""
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    return np.concatenate([[], *(distances(rows[start : start + _ROWS_AT_ONCE], columns).min(1) for start in starts)])
