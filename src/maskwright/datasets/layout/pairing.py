"""Finding each label's image by name. Position in a listing is never used.

Names are compared in four rounds, each only for labels that are still unpaired: as they are; without usual words
such as `mask`; without parts that recur on one side and never occur on the other (`_1stHO`); and without such
words inside parts (`t` in `t001`). A number is dropped only if every image has it and no label does,
and leading zeros only if nothing pairs otherwise. Folders decide between equal names.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold

_SMALL = 4
_NO_PLACE = (path_words.KNOWN - path_words.SECONDARY) | {"tr", "ts"}
_MOST_COMPARED = 64


@dataclass(frozen=True, slots=True)
class _File:
    path: Path
    chunks: tuple[str, ...]
    place: tuple[str, ...]
    split: str | None
    family: object


def _describe(path: Path, root: Path) -> _File:
    folders = path_words.folders(path, root)
    place = tuple(word for folder in folders for word in path_words.all_words(folder) if word not in _NO_PLACE)
    split = path_words.split_of_folders(path, root) or path_words.split_named(path.stem)
    family = (path_words.folder_pattern(path, root), path.suffix.lower())
    return _File(path, tuple(path_words.chunks(path.stem)), place, split, family)


class _Side:
    """The images, or the labels."""

    def __init__(self, paths: Iterable[Path], root: Path, *, are_images: bool) -> None:
        self._are_images = are_images
        self.files = [_describe(path, root) for path in paths]
        self.sizes = Counter(file.family for file in self.files)
        self.uses = Counter((file.family, part) for file in self.files for part in self._parts(file))
        self.vocabulary = {part for _, part in self.uses}
        self.places = {word for file in self.files for word in file.place}

    @staticmethod
    def _parts(file: _File) -> set[str]:
        return {fold(chunk) for chunk in file.chunks} | {
            word for chunk in file.chunks for word in path_words.words(chunk)
        }

    def _is_marker(self, file: _File, part: str, other: "_Side") -> bool:
        if part in other.vocabulary:
            return False
        size = self.sizes[file.family]
        if part.isdigit():  # Only one side may lose a number, or `tile1_5` would meet `tile2_5`.
            return self._are_images and size > 1 and self.uses[file.family, part] == size
        return size <= _SMALL or self.uses[file.family, part] >= max(2, size / 6)

    def key(self, file: _File, level: int, other: "_Side") -> tuple[str, bool]:
        """The name as round `level` compares it, and whether that dropped anything but usual words."""
        if level == 0:
            return fold(file.path.stem), False
        kept, dropped = [], False
        for chunk in file.chunks:
            words = [word for word in path_words.words(chunk) if word not in path_words.KNOWN]
            shares_number = any(word.isdigit() and len(word) > 1 and word in other.vocabulary for word in words)
            last = len(file.chunks) == 1 or (level >= 3 and shares_number)
            if level >= 2 and words and not last and self._is_marker(file, fold(chunk), other):
                dropped = True
                continue
            plain = [word for word in words if level < 3 or not self._is_marker(file, word, other)]
            dropped |= plain != words
            kept += plain
        return "".join(
            f"/{word.lstrip('0') if level == 4 else word}/" if word.isdigit() else word for word in kept
        ), dropped


def match_names(labels: Iterable[Path], images: Iterable[Path], root: Path) -> dict[Path, list[Path]]:
    """The images that fit each label equally well: none, one, or several if the names leave it open."""
    ours, theirs = _Side(labels, root, are_images=False), _Side(images, root, are_images=True)
    shared_places = ours.places & theirs.places
    found: dict[Path, list[Path]] = {file.path: [] for file in ours.files}
    plain_pairs = False
    for level in range(5):
        waiting = [file for file in ours.files if not found[file.path]]
        if not waiting or (level == 4 and any(found.values())):
            break
        index = _Index(((theirs.key(file, level, ours), file) for file in theirs.files), shared_places)
        taken = {paths[0] for paths in found.values() if len(paths) == 1}
        for label in waiting:
            key, dropped = ours.key(label, level, theirs)
            fits = index.find(key, label) if key or level == 1 else []
            if not key and not fits and level == 1:
                fits = index.only_one_in(label.place)  # `case/mask.png` beside `case/scan.png`
            # Where other pairs need no guess, two different leftover names are two orphans, not a pair.
            guess = [file for file in fits if dropped and index.dropped[file.path] and file.path not in taken]
            found[label.path] = [file.path for file in fits if not (plain_pairs and file in guess)]
        plain_pairs |= level < 2 and any(found.values())
    return found


class _Index:
    def __init__(self, keyed: Iterable[tuple[tuple[str, bool], _File]], shared_places: set[str]) -> None:
        self._shared = shared_places
        self.dropped: dict[Path, bool] = {}
        self._by_name: dict[str, list[_File]] = defaultdict(list)
        self._by_both: dict[object, list[_File]] = defaultdict(list)
        self._by_place: dict[object, list[_File]] = defaultdict(list)
        for (key, dropped), file in keyed:
            self.dropped[file.path] = dropped
            self._by_name[key].append(file)
            self._by_both[key, self._place(file)].append(file)
            self._by_place[file.place].append(file)
        self._repeats = any(len({file.place for file in files}) > 1 for files in self._by_name.values())

    def _place(self, file: _File) -> tuple[str, ...]:
        return tuple(word for word in file.place if word.isdigit() or word in self._shared)

    def only_one_in(self, place: tuple[str, ...]) -> list[_File]:
        return self._by_place[place] if len(self._by_place[place]) <= _SMALL else []

    def find(self, key: str, label: _File) -> list[_File]:
        def same_split(files: list[_File]) -> list[_File]:
            fitting = [file for file in files if None in (file.split, label.split) or file.split == label.split]
            return [file for file in fitting if file.split == label.split] or fitting

        fits = same_split(self._by_both.get((key, self._place(label)), []))
        named = self._by_name.get(key, [])
        if fits or len(named) > _MOST_COMPARED:
            return fits
        own = set(self._place(label))
        nested = [file for file in named if own <= set(self._place(file)) or own >= set(self._place(file))]
        return same_split(nested if self._repeats else named)
