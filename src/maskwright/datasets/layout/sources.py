"""From a folder's files to one label for each labelled image. `find_layout` has the steps in order."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from maskwright.datasets.accounting import unread_labels, warn_of_masks_among_images
from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.candidates import find_candidates
from maskwright.datasets.layout.cutouts import are_cutouts, with_cutouts
from maskwright.datasets.layout.globs import select_all, suggest_flags
from maskwright.datasets.layout.kinds import Kind, only_pictures, only_volumes, with_series
from maskwright.datasets.layout.legends import with_legends
from maskwright.datasets.layout.listing import is_picture, is_raster
from maskwright.datasets.layout.missing import empty_labels
from maskwright.datasets.layout.own_predictions import UNEDITED, without_own_predictions
from maskwright.datasets.layout.pairing import match_names
from maskwright.datasets.layout.pictures import match_pictures, may_pair_by_position
from maskwright.datasets.layout.planes import with_planes
from maskwright.datasets.layout.position import images_under
from maskwright.datasets.layout.rivals import one_label_each
from maskwright.datasets.layout.roles import Roles, assign_roles, split_roles
from maskwright.datasets.layout.segments import declared_segments, with_segments
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.shapes.finders import read_drawings
from maskwright.datasets.shapes.formats import ShapeReader
from maskwright.errors import MaskwrightError, count
from maskwright.schema.catalog import DataError, DataOptions, Notes
from maskwright.schema.mask_forms import Segments
from maskwright.schema.sample import Label, Sources
from maskwright.support.names import suffix_of


@dataclass(frozen=True)
class Layout:
    sources: list[Sources]
    categories: list[str]
    """The class names that files of shapes declare, in their order."""
    shapes: ShapeReader
    """It has parsed those files."""

    @property
    def labels(self) -> dict[Path, Label]:
        """By image."""
        return {sources.path: sources.label for sources in self.sources if sources.label}


def find_layout(files: list[Path], options: DataOptions, notes: Notes) -> Layout:
    chosen_images = select_all(notes.root, files, options.images, "--images")
    chosen_labels = select_all(notes.root, files, options.masks, "--masks")
    listed = [*files, *chosen_images, *chosen_labels]
    medical = set(listed).difference(only_pictures(listed))
    if not medical:
        may_be_empty = options.missing_labels == "background" and not options.masks
        return _layout_of(files, chosen_images, chosen_labels, options, notes, may_be_empty=may_be_empty)

    failures: dict[Kind, MaskwrightError] = {}
    for kind in (only_pictures, only_volumes, with_series):
        trial = Notes(notes.root)
        try:
            counted, images, labels = kind(files), kind(chosen_images), kind(chosen_labels)
            if (chosen_images and not images) or (chosen_labels and not labels):
                continue
            layout = _layout_of(counted, images, labels, options, trial)
        except MaskwrightError as error:
            failures[kind] = error
        else:
            notes.add(trial)
            _account_for_other_kind(sorted(set(files).difference(counted)), kind, options, notes)
            return layout
    are_most_medical = len(medical) >= sum(map(is_picture, files))
    raise failures.get(only_volumes if are_most_medical else only_pictures) or _nothing_chosen(failures, notes)


def _nothing_chosen(failures: Mapping[Kind, MaskwrightError], notes: Notes) -> MaskwrightError:
    return failures.get(with_series) or notes.stop("layout", "--images or --masks names no image or label.")


def _account_for_other_kind(others: list[Path], kind: Kind, options: DataOptions, notes: Notes) -> None:
    if kind is not only_pictures:
        notes.leave_out("picture(s) beside the volumes", *filter(is_picture, others))
        notes.consulted.update(others)
        return
    notes.leave_out("file(s) of volumes beside the pictures", *others)
    if not options.masks:
        message = "The pictures are read, and these volumes are not. To read them, name them with --images and --masks."
        notes.warn("unused-labels", message, *others)


def _layout_of(
    files: list[Path],
    chosen_images: list[Path],
    chosen_labels: list[Path],
    options: DataOptions,
    notes: Notes,
    *,
    may_be_empty: bool = False,
) -> Layout:
    """If all images `may_be_empty`, a folder of images alone needs no label."""
    files = without_own_predictions(files, chosen_labels, notes)
    chosen_images = [path for path in chosen_images if path not in notes.left_out]
    drawings = read_drawings(
        chosen_labels or files,
        notes,
        options.class_field,
        gives_way=lambda others: (others.found and not options.masks) or _has_masks(files, chosen_labels, notes.root),
    )
    roles = assign_roles(
        _rasters(files),
        _rasters(chosen_images) if options.images else None,
        _rasters(chosen_labels) if options.masks else None,
        notes,
        need_masks=not drawings.found,
    )
    not_read = [path for path in files if path not in drawings.by_file and path not in drawings.listed]
    are_all_empty = may_be_empty and set(roles.images) == set(files)
    if not roles.images or not (roles.masks or drawings.found or are_all_empty):
        raise _nothing_to_pair(roles, drawings, not_read, options, notes)

    pictures = match_pictures(roles, drawings, notes)
    candidates = find_candidates(pictures, drawings, notes, images_chosen=bool(options.images))
    labels = one_label_each(candidates, options, notes)
    if not are_all_empty:
        _check_pairs(labels, roles, not_read, options, notes)
    labels = with_mask_forms(labels, files, options, notes)

    unlabelled = [image for image in pictures.images if image not in candidates]
    example = next(iter(labels), None)
    labels |= empty_labels(unlabelled, labels, files, options, notes)
    warn_of_masks_among_images([image for image in unlabelled if image not in labels], notes)
    if example:
        shown = f"{notes.name(example)} with {notes.name(labels[example].path)}"
        notes.assume(f"{count(len(labels), 'pair')}, such as {shown}.")

    used = {path for label in labels.values() for path in label.files}
    declared = (name for path, names in drawings.categories.items() if path in used for name in names)
    sources = [
        replace(pictures.images[image], label=labels[image], spacing=options.spacing)
        for image in sorted(labels, key=str)
    ]
    return Layout(sources, list(dict.fromkeys([*declared, *declared_segments(labels.values())])), drawings.reader)


def with_mask_forms(
    labels: Mapping[Path, Label], files: list[Path], options: DataOptions, notes: Notes
) -> dict[Path, Label]:
    """With what only the whole set can tell of each label."""
    labels = with_planes(with_segments(labels, notes), notes)
    labels = with_legends(with_cutouts(labels, notes), files, notes)
    if options.objects:
        return {
            key: replace(
                label, are_objects=label.shapes is not None or isinstance(label.form, Segments) or label.are_objects
            )
            for key, label in labels.items()
        }
    return labels


def _has_masks(files: list[Path], chosen_labels: list[Path], root: Path) -> bool:
    """Whether pictures that are named as masks fit images, by name or by place."""
    roles = split_roles(_rasters(files), Notes(root), need_masks=False)
    masks = sorted(set(roles.masks).intersection(chosen_labels or files))
    matches = match_names(masks, roles.images, root)
    if may_pair_by_position(matches):
        images = [Sources((image,)) for image in roles.images]
        return any(images_under(Label(mask), images) for mask in masks)
    return any(matches.values())


def _rasters(files: list[Path]) -> list[Path]:
    return [path for path in files if is_raster(path)]


def _nothing_to_pair(
    roles: Roles, drawings: Drawings, files: list[Path], options: DataOptions, notes: Notes
) -> DataError:
    if roles.images:
        found = f"Found {count(len(roles.images), 'image')} and no labels."
        cutout = None if options.masks else _cutout_beside_photos(roles.images, notes.root)
        if cutout:
            found += f" If pictures like {notes.name(cutout)} are cut-outs, --masks takes their alpha as the mask."
    else:
        drawings.pair_listed([], {}, notes, chosen=False)
        labels = len(roles.masks) + len(drawings.by_file) + sum(map(len, drawings.listed.values()))
        found = f"Found 0 images and {count(labels, 'label')}."
    predictions = [path for path, reason in notes.left_out.items() if reason == UNEDITED]
    if predictions:
        found += f" What `predict` wrote ({count(len(predictions), 'mask')}) is no label until it is corrected."
    return _stop(found, files, options, notes)


def _cutout_beside_photos(images: list[Path], root: Path) -> Path | None:
    """Transparency in a picture that is not named as a label may also be where a photo has no data."""
    kinds = defaultdict(list)
    for image in images:
        kinds[path_words.folder_pattern(image, root), suffix_of(image)].append(image)
    return next((paths[0] for paths in kinds.values() if len(kinds) > 1 and are_cutouts(paths)), None)


def _check_pairs(
    labels: dict[Path, Label], roles: Roles, files: list[Path], options: DataOptions, notes: Notes
) -> None:
    if not labels:
        message = f"No label fits an image such as {notes.name(roles.images[0])} by name."
        raise _stop(f"{message} Give each pair a common name or number.", files, options, notes)
    if len({label.shapes is None for label in labels.values()}) > 1:
        choices = suggest_flags("--masks", [(image, label.path) for image, label in labels.items()], notes)
        raise notes.stop("ambiguous", f"Some labels are masks and some are shapes. {choices}")


def _stop(message: str, files: list[Path], options: DataOptions, notes: Notes) -> DataError:
    """Labels in a format that is not read are the likeliest cause. Otherwise a flag that was not given may help."""
    others = [path for path in files if not is_raster(path) and path not in notes.consulted]
    for place, problem in enumerate(notes.problems):
        if problem.kind == "unsupported":  # Such as a file of boxes alone. A stop shows only errors.
            notes.problems[place] = replace(problem, severity="error")
    unread = unread_labels([path for path in others if path not in notes.left_out], notes.root)
    for description, paths in unread.items():
        notes.error("unsupported", description, *paths)
    flags = [flag for flag, given in (("--images", options.images), ("--masks", options.masks)) if not given]
    if flags and not unread:
        message += f" If there are others, name them with {' and '.join(flags)}: a folder or a quoted glob."
    return notes.stop("layout", message)
