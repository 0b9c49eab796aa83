"""What the files of shapes in a folder hold, and which images they label."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from maskwright.datasets.shapes.base import ShapeFile, file_name
from maskwright.datasets.shapes.formats import ShapeReader
from maskwright.datasets.shapes.listed_names import ImageIndex, has_upload_prefixes
from maskwright.errors import count, some
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label
from maskwright.schema.spec import LabelFile, LabelFormat, LabelSpec


class Pairing(NamedTuple):
    images: list[Path]
    candidates: dict[Path, list[Label]]
    """By image. A step may change them."""
    chosen: bool
    """Whether a flag chose the images."""

    def labels_from(self, file: Path) -> dict[Path, Label]:
        """By image."""
        return {image: label for image, labels in self.candidates.items() for label in labels if label.path == file}


@dataclass
class Drawings:
    reader: ShapeReader
    by_file: dict[Path, Label] = field(default_factory=dict)
    """Files that label one image, which their own name points to."""
    listed: dict[Path, dict[str, Label]] = field(default_factory=dict)
    """Files that label many images, and name each."""
    categories: dict[Path, list[str]] = field(default_factory=dict)
    """The class names that a file declares, in its order."""
    last_steps: list[Callable[[Pairing], None]] = field(default_factory=list)
    """What a format can do only when the images are known, such as finding the order of runs."""

    @property
    def found(self) -> bool:
        return bool(self.by_file or self.listed or self.last_steps)

    def add(self, file: ShapeFile, settings: LabelFormat) -> None:
        spec = LabelSpec(settings, (LabelFile(file.path),))
        if file.images is None:
            self.by_file[file.path] = self.reader.label(spec)
        else:
            self.listed[file.path] = {name: self.reader.label(replace(spec, key=name)) for name in file.images}
        self.categories[file.path] = file.categories

    def pair_listed(
        self, images: list[Path], candidates: dict[Path, list[Label]], notes: Notes, *, chosen: bool
    ) -> None:
        """Add the labels of `listed` to the candidates of the images that they name, and take the last steps.

        A file may label images that are not here if the images were `chosen`, or if none of its images is here.
        """
        pairing = Pairing(images, candidates, chosen)
        if self.listed:
            index = ImageIndex(images, notes.root)
            absent = {path: _pair_file(path, labels, index, pairing, notes) for path, labels in self.listed.items()}
            if candidates:
                for path, names in absent.items():
                    _report_absent(path, names, len(self.listed[path]), pairing, notes)
            else:
                self._report_that_no_image_is_here(notes)
        for step in self.last_steps:
            step(pairing)

    def _report_that_no_image_is_here(self, notes: Notes) -> None:
        """Many tools export their labels without the images."""
        for path, labels in self.listed.items():
            names = some(map(file_name, labels))
            message = f"This file labels {count(len(labels), 'image')}, and none is here: {names}. Add the images."
            notes.error("unpaired", message, path)


def _pair_file(path: Path, labels: dict[str, Label], index: ImageIndex, pairing: Pairing, notes: Notes) -> list[str]:
    """Gives the names whose images are not here."""
    were_uploaded = has_upload_prefixes(labels)
    names_by_image: dict[Path, list[str]] = {}
    absent = []
    for name in labels:
        fits = index.named(name, path)
        if not fits:
            fits = index.named_before_upload(name, path, has_prefix=were_uploaded)
            if fits:
                notes.assume(f"The names in {notes.name(path)} are matched without what an upload changed in them.")
        if len(fits) == 1:
            names_by_image.setdefault(fits[0], []).append(name)
        elif fits:
            notes.error("duplicate", f"{name} could be any of these images. Give each a name of its own.", path, *fits)
        else:
            absent.append(name)
    for image, names in names_by_image.items():
        if all(labels[name] == labels[names[0]] for name in names[1:]):
            pairing.candidates.setdefault(image, []).append(labels[names[0]])
        else:
            message = f"{some(names)} have different labels, and all fit this image. Name each image as it is listed."
            notes.error("duplicate", message, path, image)
    return absent


def _report_absent(path: Path, absent: list[str], listed: int, pairing: Pairing, notes: Notes) -> None:
    if not absent:
        return
    message = f"Labels for images that are not here: {some(map(file_name, absent))}."
    if pairing.chosen or len(absent) == listed:
        notes.assume(f"{notes.name(path)} also labels {count(len(absent), 'image')} not here or not chosen.")
        if len(absent) == listed:
            notes.leave_out("label(s) of images that are not here or not chosen", path)
    elif is_a_sample_of_the_set(len(absent), listed, all_are_labelled=all(map(pairing.candidates.get, pairing.images))):
        notes.warn("unpaired", f"{message} The folder seems to hold a part of the set, and that part is used.", path)
    else:
        notes.error("unpaired", f"{message} Add them.", path)


def is_a_sample_of_the_set(absent: int, listed: int, *, all_are_labelled: bool) -> bool:
    """With 15 of 62 images here, all labelled, someone took a part. With 61, or beside unlabelled ones, files are lost."""
    return all_are_labelled and absent > listed / 2
