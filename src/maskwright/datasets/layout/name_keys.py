"""What is left of a file's name when images and labels are compared."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold
from maskwright.support.names import stem_of, suffix_of

FEW_FILES = 4
"""Among so few, nothing can be told from how often a part recurs."""
_MOST_MARKERS = 6
"""A marker is on at least one in so many files of its family, so a family may have several: `_left`, `_right`."""
_NOT_A_PLACE = (path_words.KNOWN - path_words.SECONDARY) | {"tr", "ts"}


class Round(IntEnum):
    """Each round disregards more of a name than the one before."""

    EXACT = 0
    WITHOUT_USUAL_WORDS = 1
    """`a_mask` is `a`."""
    WITHOUT_MARKERS = 2
    """`a_1stHO` is `a`."""
    WITHOUT_MARKERS_INSIDE_CHUNKS = 3
    """`t001` is `001`."""
    WITHOUT_LEADING_ZEROS = 4
    """`001` is `1`."""


class Key(NamedTuple):
    text: str
    lost_a_marker: bool = False


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    chunks: tuple[str, ...]
    place: tuple[str, ...]
    """The words of its folders that tell neither role nor split: `tile`, `1` for `train/Tile 1/masks`."""
    split: str | None
    family: Hashable
    """Shared by files with one suffix in folders that are named alike."""

    @classmethod
    def of(cls, path: Path, root: Path) -> "File":
        folder_words = (word for folder in path_words.folders(path, root) for word in path_words.all_words(folder))
        return cls(
            path,
            chunks=tuple(path_words.chunks(stem_of(path))),
            place=tuple(word for word in folder_words if word not in _NOT_A_PLACE),
            split=path_words.split_of_folders(path, root) or path_words.split_named(stem_of(path)),
            family=(path_words.folder_pattern(path, root), suffix_of(path).lower()),
        )

    @property
    def parts(self) -> set[str]:
        """The chunks of its name, and the words in them."""
        words = {word for chunk in self.chunks for word in path_words.words(chunk)}
        return words | {fold(chunk) for chunk in self.chunks}


class Side:
    """The images, or the labels."""

    def __init__(self, paths: Iterable[Path], root: Path, *, are_images: bool) -> None:
        self.files = [File.of(path, root) for path in paths]
        self._are_images = are_images
        self._family_sizes = Counter(file.family for file in self.files)
        self._uses = Counter((file.family, part) for file in self.files for part in file.parts)
        self.vocabulary = {part for _, part in self._uses}
        self.place_words = {word for file in self.files for word in file.place}

    def is_marker(self, part: str, file: File, other: "Side") -> bool:
        """A part that recurs on this side and never occurs on the other, as `vessels` in `1_vessels`, `2_vessels`.

        A number is one only if every image has it, as in `case_1_0000`. If labels could lose a number too,
        `tile1_5` would meet `tile2_5`.
        """
        if part in other.vocabulary:
            return False
        family_size, uses = self._family_sizes[file.family], self._uses[file.family, part]
        if part.isdigit():
            return self._are_images and family_size > 1 and uses == family_size
        return family_size <= FEW_FILES or uses >= max(2, family_size / _MOST_MARKERS)

    def key(self, file: File, round_: Round, other: "Side") -> Key:
        """The name as this round compares it."""
        if round_ == Round.EXACT:
            return Key(fold(stem_of(file.path)))
        unusual: list[str] = []
        kept: list[str] = []
        for chunk in file.chunks:
            words = [word for word in path_words.words(chunk) if word not in path_words.KNOWN]
            unusual += words
            kept += self._without_markers(chunk, words, file, round_, other)
        return Key("".join(_spelling(word, round_) for word in kept), lost_a_marker=kept != unusual)

    def _without_markers(self, chunk: str, words: list[str], file: File, round_: Round, other: "Side") -> list[str]:
        """A chunk is not dropped whole if it is all of the name, or holds a number that the other side has too."""
        if round_ < Round.WITHOUT_MARKERS:
            return words
        looks_inside = round_ >= Round.WITHOUT_MARKERS_INSIDE_CHUNKS
        shares_a_number = any(word.isdigit() and len(word) > 1 and word in other.vocabulary for word in words)
        is_needed = len(file.chunks) == 1 or (looks_inside and shares_a_number)
        if not is_needed and self.is_marker(fold(chunk), file, other):
            return []
        if looks_inside:
            return [word for word in words if not self.is_marker(word, file, other)]
        return words


def _spelling(word: str, round_: Round) -> str:
    """Numbers are set off, so that `1_23` and `12_3` stay apart."""
    if not word.isdigit():
        return word
    number = word.lstrip("0") if round_ == Round.WITHOUT_LEADING_ZEROS else word
    return f"/{number}/"
