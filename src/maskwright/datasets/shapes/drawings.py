"""What the files of shapes in a folder hold."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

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

    @property
    def found(self) -> bool:
        return bool(self.by_file or self.listed)

    def pair_listed(
        self, images: list[Path], candidates: dict[Path, list[Label]], notes: Notes, *, chosen: bool
    ) -> None:
        """Add the labels of `listed` to the candidates of the images that they name."""
        by_stem = defaultdict(list)
        for image in images if self.listed else ():
            by_stem[fold(image.stem)].append(image)
        for path, labels in self.listed.items():
            absent = []
            for name, label in labels.items():
                wanted = PurePosixPath(fold(name.replace("\\", "/")))
                fits = _closest(by_stem.get(wanted.stem) or by_stem.get(wanted.name, []), wanted, path, notes.root)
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


def _closest(images: list[Path], wanted: PurePosixPath, source: Path, root: Path) -> list[Path]:
    """The images of the file's split whose path ends most like `wanted`, and then those nearest to the file."""
    split = path_words.split_named(source.stem) or path_words.split_of_folders(source, root)

    def closeness(image: Path) -> tuple[bool, int, bool, int]:
        own = [fold(part) for part in image.parts[:-1]]
        ending = sum(a == b for a, b in zip(reversed(own), reversed(wanted.parts[:-1]), strict=False))
        near = len(image.parts) - len(path_words.folders(image, source.parent))
        same_split = split is not None and path_words.split_of_folders(image, root) == split
        return same_split, ending, image.suffix.lower() == wanted.suffix, near

    def contradicts(image: Path) -> bool:
        """Whether the names of splits or of numbered folders say that this is another picture of the same name."""
        listed, own = wanted.parent.name, fold(image.parent.name)
        twins = listed != own and re.sub(r"\d+", "#", listed) == re.sub(r"\d+", "#", own)
        return twins or (split is not None and path_words.split_of_folders(image, root) not in (None, split))

    images = [image for image in images if not contradicts(image)]
    best = max(map(closeness, images), default=None)
    return [image for image in images if closeness(image) == best]
