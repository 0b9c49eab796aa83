"""Which image a file of labels means by a name, a path or an address."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.shapes.base import file_name, listed_path
from maskwright.datasets.text import fold

_UPLOAD_PREFIX = re.compile(r"([0-9a-f]{8})(?:(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})?(?:-|__)(?=.)")
"""Label Studio puts a random prefix before the name of each file that is uploaded."""


def has_upload_prefixes(names: Iterable[str]) -> bool:
    """Whether the names start like `5e2cfa6e-a.jpg`. If all start like `20240131-a.jpg`, those are dates."""
    matches = (_UPLOAD_PREFIX.match(file_name(name)) for name in names)
    return any(match and not match[1].isdecimal() for match in matches)


def _as_uploaded(stem: str) -> str:
    """An upload turns `my cat (2)` into `my_cat_2`."""
    return re.sub(r"[^-\w.]", "", stem.strip().replace(" ", "_"))


def _without_prefix(stem: str) -> str:
    match = _UPLOAD_PREFIX.match(stem)
    return stem[match.end() :] if match else stem


class ImageIndex:
    def __init__(self, images: list[Path], root: Path) -> None:
        self._images, self._root = images, root
        self._by_stem = defaultdict(list)
        for image in images:
            self._by_stem[fold(image.stem)].append(image)

    def named(self, name: str, file: Path) -> list[Path]:
        """The images that fit a name in `file` equally well."""
        for listed in (PurePosixPath(fold(str(listed_path(name)))), PurePosixPath(fold(unquote(name)))):
            for stem in _possible_stems(listed):
                if stem in self._by_stem:
                    return closest_namesakes(self._by_stem[stem], listed, file, self._root)
        return []

    def named_before_upload(self, name: str, file: Path, *, has_prefix: bool) -> list[Path]:
        """`5e2cfa6e-my_cat.jpg` is `my cat.jpg`, and the reverse. It is never `77aa01bc-my_cat.jpg`."""
        listed = PurePosixPath(fold(str(listed_path(name))))
        for stem in _possible_stems(listed):
            if has_prefix:
                namesakes = self._by_uploaded_stem.get(_as_uploaded(_without_prefix(stem)))
            else:
                namesakes = self._uploaded_by_first_stem.get(_as_uploaded(stem))
            if namesakes:
                return closest_namesakes(namesakes, listed, file, self._root)
        return []

    @cached_property
    def _by_uploaded_stem(self) -> dict[str, list[Path]]:
        by_stem: dict[str, list[Path]] = defaultdict(list)
        for stem, images in self._by_stem.items():
            by_stem[_as_uploaded(stem)] += images
        return by_stem

    @cached_property
    def _uploaded_by_first_stem(self) -> dict[str, list[Path]]:
        by_stem: dict[str, list[Path]] = defaultdict(list)
        if has_upload_prefixes(self._by_stem):
            for stem, images in self._by_stem.items():
                by_stem[_without_prefix(stem)] += images
        return by_stem


def _possible_stems(listed: PurePosixPath) -> tuple[str, ...]:
    """A name may lack its suffix. The end of `1.2.276.5` is none, so that name never means `1.2.276.png`."""
    if is_raster(Path(listed.name)):
        return listed.stem, listed.name
    if listed.suffix[1:2].isalpha():
        return listed.name, listed.stem
    return (listed.name,)


class _Closeness(NamedTuple):
    """How well an image fits a listed name. Earlier fields count first."""

    is_in_the_files_split: bool
    folders_as_listed: int
    has_the_listed_suffix: bool
    folders_shared_with_the_file: int


def closest_namesakes(images: list[Path], listed: PurePosixPath, file: Path, root: Path) -> list[Path]:
    """Of images with one stem, those that `file` most likely means by the name `listed`.

    `a.jpg` in `train.json` is `train/a.jpg` rather than `extra/a.jpg`, and never `test/a.jpg`.
    """
    file_split = path_words.split_named(file.stem) or path_words.split_of_folders(file, root)
    closeness = {}
    for image in images:
        image_split = path_words.split_of_folders(image, root)
        if file_split and image_split and file_split != image_split:
            continue
        if are_numbered_siblings(listed.parent.name, fold(image.parent.name)):
            continue
        folders_from_the_end = zip(reversed(image.parts[:-1]), reversed(listed.parts[:-1]), strict=False)
        closeness[image] = _Closeness(
            is_in_the_files_split=file_split is not None and image_split == file_split,
            folders_as_listed=sum(fold(folder) == listed_folder for folder, listed_folder in folders_from_the_end),
            has_the_listed_suffix=image.suffix.lower() == listed.suffix,
            folders_shared_with_the_file=len(image.parts) - len(path_words.folders(image, file.parent)),
        )
    best = max(closeness.values(), default=None)
    return [image for image in closeness if closeness[image] == best]


def are_numbered_siblings(folder: str, other: str) -> bool:
    """`batch1` and `batch2` differ only in a number, so they hold different pictures under the same names."""
    return folder != other and re.sub(r"\d+", "#", folder) == re.sub(r"\d+", "#", other)
