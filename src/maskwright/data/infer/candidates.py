"""Every label that could be each image's, by name or by place, and the labels that fit none or several."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from maskwright.data import notes
from maskwright.data.formats.base import ShapeFile, file_name
from maskwright.data.formats.features import fit_to_image
from maskwright.data.formats.shapes import ShapeReader
from maskwright.data.infer import path_words
from maskwright.data.infer.globs import suggest_flags
from maskwright.data.infer.images import Stacks, channels_of_cases, find_band_files, usual_band_names
from maskwright.data.infer.mask_forms import with_lone_volume, with_series_of_labels
from maskwright.data.infer.pairing import (
    ImageIndex,
    Matches,
    has_upload_prefixes,
    images_of_cases,
    images_to_choose_from,
    match_names,
    with_owners,
)
from maskwright.data.infer.roles import Roles
from maskwright.data.infer.unused_files import warn_of_masks_among_images
from maskwright.data.listing import is_image_file
from maskwright.data.text import fold
from maskwright.errors import FileError, count, some
from maskwright.io.images import open_image
from maskwright.io.opening import grid_of, is_medical, open_raster, zarr_around
from maskwright.io.raster import Raster
from maskwright.io.volume import VolumeRaster, are_same
from maskwright.schema.sample import Label, Sources
from maskwright.schema.spec import LabelFile, LabelFormat, LabelSpec
from maskwright.support.files import stem_of

_MAX_PAIRED_BY_POSITION = 32
Candidates = dict[Path, list[Label]]
"""By image."""


def images_under(label: Label, images: list[Sources]) -> list[Path]:
    """The georeferenced images that a label lies on. A label with no place of its own fits only a lone scene."""
    lone = len(images) == 1
    fits = []
    for sources in images:
        try:
            with open_image(sources.images) as image:
                if isinstance(image, VolumeRaster):
                    fits += [sources.path] if lone or _is_on_grid(label, image) else []
                    continue
                if image.geo is None or image.geo.transform is None:
                    return [sources.path] if lone and label.shapes else []
                if _lies_on(label, image, lone=lone):
                    fits.append(sources.path)
        except FileError:  # The scan names the file and the cause.
            continue
    return fits


def _lies_on(label: Label, image: Raster, *, lone: bool) -> bool:
    assert image.geo is not None
    if label.shapes is not None:
        return bool(fit_to_image(label, image).shapes)
    with open_raster(label.path) as mask:
        if mask.whole != image.whole:
            return False
        if mask.geo is None or not mask.geo.transform:
            return lone
        return bool(mask.geo.transform.almost_equals(image.geo.transform))


def _is_on_grid(label: Label, image: VolumeRaster) -> bool:
    grid = grid_of(label.path)
    return grid is not None and grid.is_placed and image.grid.is_placed and are_same(grid, image.grid)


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

    def pair_listed(self, images: list[Path], candidates: dict[Path, list[Label]], *, chosen: bool) -> None:
        """Add the labels of `listed` to the candidates of the images that they name, and take the last steps.

        A file may label images that are not here if the images were `chosen`, or if none of its images is here.
        """
        pairing = Pairing(images, candidates, chosen)
        if self.listed:
            index = ImageIndex(images, notes.root())
            absent = {path: _pair_file(path, labels, index, pairing) for path, labels in self.listed.items()}
            for path, names in absent.items():
                if candidates:
                    _report_absent(path, names, len(self.listed[path]), pairing)
                else:  # Many tools export their labels without the images.
                    shown, number = some(map(file_name, self.listed[path])), count(len(self.listed[path]), "image")
                    notes.error(
                        "unpaired", f"This file labels {number}, and none is here: {shown}. Add the images.", path
                    )
        for step in self.last_steps:
            step(pairing)


def _pair_file(path: Path, labels: dict[str, Label], index: ImageIndex, pairing: Pairing) -> list[str]:
    """Gives the names whose images are not here."""
    were_uploaded = has_upload_prefixes(labels)
    names_by_image: dict[Path, list[str]] = {}
    absent = []
    for name in labels:
        fits = index.named(name, path)
        if not fits:
            fits = index.named(name, path, has_prefix=were_uploaded)
            if fits:
                notes.assume(f"The names in {notes.name(path)} are matched without their upload prefixes.")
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
            message = f"{some(names)} have different labels, and all match this image. Name each image as it is listed."
            notes.error("duplicate", message, path, image)
    return absent


def _report_absent(path: Path, absent: list[str], listed: int, pairing: Pairing) -> None:
    if not absent:
        return
    message = f"Labels for images that are not here: {some(map(file_name, absent))}."
    if pairing.chosen or len(absent) == listed:
        notes.assume(f"{notes.name(path)} also labels {count(len(absent), 'image')} not here or not chosen.")
        if len(absent) == listed:
            notes.leave_out("label(s) of images that are not here or not chosen", path)
    # With 15 of 62 images here, all labelled, someone took a part. With 61, or beside unlabelled ones, files are lost.
    elif len(absent) > listed / 2 and all(map(pairing.candidates.get, pairing.images)):
        notes.warn("unpaired", f"{message} The folder seems to be a subset, and only that is used.", path)
    else:
        notes.error("unpaired", f"{message} Add them.", path)


def may_pair_by_position(matches: Matches) -> bool:
    return len(matches) <= _MAX_PAIRED_BY_POSITION and not any(matches.values())


def match_images(roles: Roles, drawings: Drawings) -> tuple[Stacks, Matches]:
    """The images, with the files of bands put together, and those that fit each label by name."""
    labels = [*roles.masks, *drawings.by_file]
    listed = {PurePosixPath(fold(name.replace("\\", "/"))).stem for names in drawings.listed.values() for name in names}

    def match(images: Collection[Path]) -> Matches:
        inside = {label: [image] if image in images else [] for label in labels if (image := zarr_around(label))}
        by_name = match_names([label for label in labels if label not in inside], images, notes.root())
        return {**with_series_of_labels(by_name, images), **inside}

    def labelled(images: list[Path], matches: Matches | None = None) -> Collection[Path]:
        matches = match(images) if matches is None else matches
        by_name = {fits[0] for fits in matches.values() if len(fits) == 1}
        return [image for image in images if image in by_name or fold(stem_of(image)) in listed]

    matches = match(roles.images)
    has_label = set(labelled(roles.images, matches))
    unlabelled = [image for image in roles.images if image not in has_label]
    cases = images_to_choose_from(matches, roles.masks, roles.images, notes.root())
    by_position = bool(cases or (labels and may_pair_by_position(matches)))
    stacks = find_band_files(unlabelled, labelled, by_position=by_position) if unlabelled else {}
    bands = {path for stack in stacks.values() for path in stack.images}
    if set().union(*cases.values()) - bands and not any(usual_band_names(path, notes.root()) for path in bands):
        stacks = channels_of_cases(cases.values())
    if not stacks:
        return {image: Sources((image,)) for image in roles.images}, matches

    rest = beside_no_stack(unlabelled, stacks)
    images = stacks | {image: Sources((image,)) for image in (*has_label, *rest)}
    images = {path: images[path] for path in sorted(images, key=str)}
    return images, match(images)


def beside_no_stack(images: list[Path], stacks: Stacks) -> list[Path]:
    """A product of bands also holds quality layers, previews and coarser copies, which are no further images."""
    bands = {path for stack in stacks.values() for path in stack.images}
    folders = {path.parent for path in bands}
    beside = [path for path in images if path.parent in folders and path not in bands]
    warn_of_masks_among_images(beside)
    notes.leave_out("image(s) beside the band files", *beside)
    return [path for path in images if path.parent not in folders]


def find_candidates(sources: Stacks, matches: Matches, drawings: Drawings, *, images_chosen: bool) -> Candidates:
    """With `images_chosen` by a flag, labels of other images are no fault."""
    labels = {path: drawings.by_file.get(path) or Label(path) for path in matches}
    images, masks = list(sources), [path for path in matches if path not in drawings.by_file]
    matches = dict(with_owners(matches, masks, images, notes.root()))
    if len(images) == 1 and not images_of_cases(labels, images, notes.root()):
        matches = with_lone_volume(matches, images)
    candidates: Candidates = defaultdict(list)
    cases = images_to_choose_from(matches, masks, images, notes.root())
    by_position = may_pair_by_position(matches)
    # The volumes of different cases often lie on one grid.
    near = cases | images_of_cases(filter(is_medical, labels if by_position else ()), images, notes.root())
    for path, label in labels.items():
        if not matches[path] and (by_position or path in cases):
            under = images_under(label, [sources[image] for image in near.get(path, images)])
            # Shapes label every image under them, and so does a mask on a map if the images were chosen.
            if under and (label.shapes is not None or (images_chosen and is_image_file(path))):
                notes.assume(f"{notes.name(path)} labels every image that it overlaps on the map.")
                for image in under:
                    candidates[image].append(label)
                del matches[path]
                continue
            matches[path] = under or cases.get(path, [])
        if len(matches[path]) == 1:
            candidates[matches[path][0]].append(label)
    drawings.pair_listed(images, candidates, chosen=images_chosen)

    _report_contested({path: fits for path, fits in matches.items() if len(fits) > 1}, len(labels), sources)
    orphans = [path for path, fits in matches.items() if not fits]
    _report_orphans(orphans, candidates, images_chosen=images_chosen)
    return candidates


def _report_contested(contested: Matches, labels: int, sources: Stacks) -> None:
    """Labels that fit several images. If most do, there are several sets of images."""
    if len(contested) > labels / 2:
        rivals = [(label, sources[image].images) for label, fits in contested.items() for image in fits]
        message = f"Several images match each label. {suggest_flags('--images', rivals)}"
        raise notes.stop("ambiguous", message, *next(iter(contested.values())))
    if contested:
        message = f"Several images match {count(len(contested), 'label')}. Keep one for each, or choose with --images."
        notes.error("duplicate", message, *(path for label, fits in contested.items() for path in (label, *fits)))


def _report_orphans(orphans: list[Path], candidates: Candidates, *, images_chosen: bool) -> None:
    harmless = orphans if images_chosen else _of_another_kind(orphans, candidates, notes.root())
    if harmless:
        notes.leave_out("label(s) of no chosen image", *harmless)
        example = notes.name(harmless[0])
        notes.assume(f"Left out {count(len(harmless), 'label')} of no chosen image, such as {example}.")
    unexplained = sorted(set(orphans) - set(harmless))
    if unexplained:
        message = f"{count(len(unexplained), 'label')} with no image of that name. Add or rename the images."
        notes.error("unpaired", message, *unexplained)


def _of_another_kind(orphans: list[Path], candidates: Candidates, root: Path) -> list[Path]:
    """Instance, edge or key-point labels, in folders from which no label is used."""
    in_use = {path_words.folder_pattern(label.path, root) for labels in candidates.values() for label in labels}
    if not in_use:
        return []
    secondary = [path for path in orphans if path_words.words_in(path, root) & {*path_words.SECONDARY, "keypoints"}]
    return [path for path in secondary if path_words.folder_pattern(path, root) not in in_use]
