"""The images that the cells of a split list mean."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold
from maskwright.rasters.raster import SUFFIXES
from maskwright.schema.sample import Label
from maskwright.support.names import stem_of, suffix_of
from maskwright.volumes.opening import MEDICAL_SUFFIXES

_MOST_COLUMNS = 16
_LISTED_SUFFIXES = (*SUFFIXES, *MEDICAL_SUFFIXES, ".txt", ".json")
"""Those of images and labels. Any other dot is part of the stem, as in `scan.v2`."""


class Match(NamedTuple):
    cell: str
    images: list[Path]


class _Merit(NamedTuple):
    """How likely a column is the one that names the images. Earlier fields count first."""

    names_an_image: bool
    is_more_than_numbers: bool
    is_no_row_index: bool
    images_named: int


class ImageLookup:
    def __init__(self, pairs: dict[Path, Label], root: Path) -> None:
        self._pairs = pairs
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_number: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image, label in pairs.items():
            for stem in {fold(stem_of(image)), fold(stem_of(label.path))}:
                self._by_stem[stem].append(image)
            numbers = re.findall(r"\d+", stem_of(image))
            if len(numbers) == 1:
                self._by_number[numbers[0].lstrip("0")].append(image)
            folders = tuple(map(fold, path_words.folders(image, root)))
            for depth in range(1, len(folders) + 1):
                self._by_folder[folders[:depth]].append(image)

    def best_column(self, rows: list[list[str]]) -> list[Match]:
        """The filled cells of the column that names images: the second in `3,01.jpg`, even if `03.jpg` exists.

        Among columns of numbers, a first column without a title comes last: it is the row index that pandas writes.
        """
        width = min(max(map(len, rows), default=0), _MOST_COLUMNS)
        best: list[Match] = []
        best_merit = None
        for column in range(width):
            cells = [row[column] if column < len(row) else "" for row in rows]
            matches = [Match(cell, self.named(cell)) for cell in cells if cell]
            merit = _merit(matches, is_untitled_first_column=column == 0 and not cells[0])
            if best_merit is None or merit > best_merit:
                best, best_merit = matches, merit
        return best

    def named(self, cell: str) -> list[Path]:
        """By the stem of the image or its label, or else by its only number: a spreadsheet turns `007` into `7`.

        Between namesakes, the folders in the cell decide.
        """
        listed = _as_path(cell)
        stem = stem_of(listed) if suffix_of(listed) in _LISTED_SUFFIXES else listed.name
        images = self._by_stem.get(stem) or self._numbered(stem)
        shared = {image: self._count_shared_folders(listed, image) for image in images}
        most = max(shared.values(), default=0)
        return [image for image in images if shared[image] == most]

    def in_folder(self, cell: str) -> list[Path]:
        """The images under a folder, as in `train: ../north/images`. A folder that holds all of them is no split."""
        folders = tuple(part for part in _as_path(cell).parts if part != "..")
        images = self._by_folder.get(folders, [])
        return images if len(images) < len(self._pairs) else []

    def _numbered(self, stem: str) -> list[Path]:
        number = re.fullmatch(r"'?(\d+)(\.0+)?", stem)
        return self._by_number.get(number[1].lstrip("0"), []) if number else []

    def _count_shared_folders(self, listed: PurePosixPath, image: Path) -> int:
        parts = map(fold, (*image.parts, *self._pairs[image].path.parts))
        return len(set(listed.parts[:-1]).intersection(parts))


def _merit(matches: list[Match], *, is_untitled_first_column: bool) -> _Merit:
    hits = [match.cell for match in matches if match.images]
    are_numbers = all(cell.isdecimal() for cell in hits)
    return _Merit(
        names_an_image=bool(hits),
        is_more_than_numbers=not are_numbers,
        is_no_row_index=not (are_numbers and is_untitled_first_column),
        images_named=len(hits),
    )


def _as_path(cell: str) -> PurePosixPath:
    return PurePosixPath(fold(cell.replace("\\", "/")))
