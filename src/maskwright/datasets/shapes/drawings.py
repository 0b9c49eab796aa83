"""What the files of shapes in a folder hold, and which images the names in them mean."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold
from maskwright.errors import count, some
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label


@dataclass
class Drawings:
    by_file: dict[Path, Label] = field(default_factory=dict)
    """Files that label one image, which their own name points to."""
    listed: dict[Path, dict[str, Label]] = field(default_factory=dict)
    """Files that label many images, and name each."""
    categories: dict[Path, list[str]] = field(default_factory=dict)
    """The class names that a file declares, in its order."""

    @property
    def found(self) -> bool:
        return bool(self.by_file or self.listed)

    def pair_listed(
        self, images: list[Path], candidates: dict[Path, list[Label]], notes: Notes, *, chosen: bool
    ) -> None:
        """Add the labels of `listed` to the candidates of the images that they name.

        A file may label images that are not here if the images were `chosen`, or if none of its images is here.
        """
        if not self.listed:
            return
        by_stem = defaultdict(list)
        for image in images:
            by_stem[fold(image.stem)].append(image)
        for path, labels in self.listed.items():
            absent = []
            for name, label in labels.items():
                listed = PurePosixPath(fold(name.replace("\\", "/")))
                namesakes = by_stem.get(listed.stem) or by_stem.get(listed.name, [])
                fits = closest_namesakes(namesakes, listed, path, notes.root)
                if len(fits) == 1:
                    candidates[fits[0]].append(label)
                elif fits:
                    notes.error("duplicate", f"{name} could be any of these images. Choose with --images.", path, *fits)
                else:
                    absent.append(name)
            if absent and (chosen or len(absent) == len(labels)):
                notes.assume(f"{notes.name(path)} also labels {count(len(absent), 'image')} not here or not chosen.")
            elif absent:
                notes.error("unpaired", f"Labels for images that are not here: {some(absent)}. Add them.", path)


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
