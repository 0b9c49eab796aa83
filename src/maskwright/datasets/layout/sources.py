"""From a folder's files to one label for each labelled image. `find_layout` has the steps in order."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from maskwright.datasets.layout.candidates import find_candidates
from maskwright.datasets.layout.globs import select_all, suggest_flags
from maskwright.datasets.layout.listing import is_raster
from maskwright.datasets.layout.rivals import one_label_each
from maskwright.datasets.layout.roles import Roles, assign_roles
from maskwright.datasets.shapes.formats import read_drawings
from maskwright.errors import count
from maskwright.schema.catalog import DataError, DataOptions, Notes
from maskwright.schema.sample import Label, Sources


@dataclass(frozen=True)
class Layout:
    labels: dict[Path, Label]
    """By image."""
    categories: list[str]
    """The class names that files of shapes declare, in their order."""

    @property
    def sources(self) -> list[Sources]:
        return [Sources((image,), label) for image, label in self.labels.items()]

    @property
    def is_drawn(self) -> bool:
        return any(label.shapes is not None for label in self.labels.values())

    @property
    def names_are_places(self) -> bool:
        """YOLO gives a class by its place in a list."""
        return all(label.path.suffix.lower() == ".txt" for label in self.labels.values())

    @property
    def names_in_use(self) -> set[str]:
        return {shape.name for label in self.labels.values() for shape in label.shapes or ()}


def find_layout(files: list[Path], options: DataOptions, notes: Notes) -> Layout:
    chosen_images = select_all(notes.root, files, options.images, "--images")
    chosen_labels = select_all(notes.root, files, options.masks, "--masks")
    drawings = read_drawings(chosen_labels or files, notes, options.class_field)
    roles = assign_roles(
        _rasters(files),
        _rasters(chosen_images) if chosen_images else None,
        _rasters(chosen_labels) if chosen_labels else None,
        notes,
        need_masks=not drawings.found,
    )
    if not roles.images or not (roles.masks or drawings.found):
        raise _nothing_to_pair(roles, files, notes)

    candidates = find_candidates(roles.images, roles.masks, drawings, notes, images_chosen=bool(chosen_images))
    labels = one_label_each(candidates, notes)
    _check_pairs(labels, roles, notes)
    unlabelled = [image for image in roles.images if image not in candidates]
    if unlabelled:
        notes.warn("unlabelled", f"{count(len(unlabelled), 'image')} without a label will not be used.", *unlabelled)
    image, label = next(iter(labels.items()))
    notes.assume(f"{count(len(labels), 'pair')}, such as {notes.name(image)} with {notes.name(label.path)}.")

    used = {label.path for label in labels.values()}
    declared = (name for path, names in drawings.categories.items() if path in used for name in names)
    return Layout(labels, list(dict.fromkeys(declared)))


def _rasters(files: list[Path]) -> list[Path]:
    return [path for path in files if is_raster(path)]


def _nothing_to_pair(roles: Roles, files: list[Path], notes: Notes) -> DataError:
    labels = "no labels" if roles.images else count(len(roles.masks), "mask")
    message = f"Found {count(len(roles.images), 'image')} and {labels}."
    for suffix, number in Counter(path.suffix.lower() for path in files if not is_raster(path)).most_common(1):
        if number > 1:
            message += f" {number} {suffix} files are in no format that is read: export masks, or COCO."
    return notes.stop("layout", f"{message} Otherwise name them with --images and --masks, each a folder or a glob.")


def _check_pairs(labels: dict[Path, Label], roles: Roles, notes: Notes) -> None:
    if not labels:
        message = (
            f"No label fits an image such as {notes.name(roles.images[0])} by name. "
            "Give each pair a common name or number, or name the files with --images and --masks."
        )
        raise notes.stop("layout", message)
    if len({label.shapes is None for label in labels.values()}) > 1:
        choices = suggest_flags("--masks", [(image, label.path) for image, label in labels.items()], notes)
        raise notes.stop("ambiguous", f"Some labels are masks and some are shapes. {choices}")
