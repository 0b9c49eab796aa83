"""The images of a folder, with their band files put together, and the images that fit each label's name."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from maskwright.datasets.accounting import warn_of_masks_among_images
from maskwright.datasets.layout.band_files import Stacks, find_band_files
from maskwright.datasets.layout.owners import Matches
from maskwright.datasets.layout.pairing import match_names
from maskwright.datasets.layout.roles import Roles
from maskwright.datasets.layout.segments import with_lone_volume, with_series_of_labels
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.text import fold
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Sources
from maskwright.support.names import stem_of

_MOST_PAIRED_BY_POSITION = 32


@dataclass(frozen=True)
class Pictures:
    images: dict[Path, Sources]
    """Without their labels."""
    masks: list[Path]
    matches: Matches


def may_pair_by_position(matches: Matches) -> bool:
    return len(matches) <= _MOST_PAIRED_BY_POSITION and not any(matches.values())


def match_pictures(roles: Roles, drawings: Drawings, notes: Notes) -> Pictures:
    labels = [*roles.masks, *drawings.by_file]
    listed = {PurePosixPath(fold(name.replace("\\", "/"))).stem for names in drawings.listed.values() for name in names}

    def match(images: Collection[Path]) -> Matches:
        return with_lone_volume(with_series_of_labels(match_names(labels, images, notes.root), images), images)

    def labelled(images: list[Path], matches: Matches | None = None) -> Collection[Path]:
        matches = match(images) if matches is None else matches
        by_name = {fits[0] for fits in matches.values() if len(fits) == 1}
        return [image for image in images if image in by_name or fold(stem_of(image)) in listed]

    matches = match(roles.images)
    has_label = set(labelled(roles.images, matches))
    unlabelled = [image for image in roles.images if image not in has_label]
    by_position = bool(labels) and may_pair_by_position(matches)
    stacks = find_band_files(unlabelled, labelled, notes, by_position=by_position) if unlabelled else {}
    if not stacks:
        return Pictures({image: Sources((image,)) for image in roles.images}, roles.masks, matches)

    rest = beside_no_stack(unlabelled, stacks, notes)
    images = stacks | {image: Sources((image,)) for image in (*has_label, *rest)}
    images = {path: images[path] for path in sorted(images, key=str)}
    return Pictures(images, roles.masks, match(images))


def beside_no_stack(images: list[Path], stacks: Stacks, notes: Notes) -> list[Path]:
    """A product of bands also holds quality layers, previews and coarser copies, which are no further images."""
    bands = {path for stack in stacks.values() for path in stack.images}
    folders = {path.parent for path in bands}
    warn_of_masks_among_images([path for path in images if path.parent in folders and path not in bands], notes)
    notes.leave_out(
        "picture(s) beside the files of the bands", *(p for p in images if p.parent in folders and p not in bands)
    )
    return [path for path in images if path.parent not in folders]
