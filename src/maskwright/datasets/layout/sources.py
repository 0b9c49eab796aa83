"""From a folder's files to one label for each labelled image."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.layout.listing import is_raster, select
from maskwright.datasets.layout.pairing import match_names
from maskwright.datasets.layout.roles import split_roles
from maskwright.datasets.shapes.drawings import Drawings
from maskwright.datasets.shapes.formats import read_drawings
from maskwright.datasets.shapes.geojson import fit_to_image
from maskwright.errors import FileError, count, some
from maskwright.rasters.raster import open_raster
from maskwright.schema.catalog import DataOptions, Notes
from maskwright.schema.sample import Label


@dataclass
class Pairs:
    pairs: dict[Path, Label] = field(default_factory=dict)
    """By image."""
    categories: list[str] = field(default_factory=list)
    """The class names that files of shapes declare, in their order."""


def find_sources(files: list[Path], options: DataOptions, notes: Notes) -> Pairs:
    root = notes.root
    chosen_images = (
        list(filter(is_raster, _chosen(root, files, options.images, "--images"))) if options.images else None
    )
    chosen_labels = _chosen(root, files, options.masks, "--masks") if options.masks else None
    drawings = read_drawings(files if chosen_labels is None else chosen_labels, notes)
    images, masks = _roles(files, chosen_images, chosen_labels, notes, need_masks=not drawings.found)
    if not images or not (masks or drawings.found):
        lack = f"Found {count(len(images), 'image')} and {'no labels' if images else count(len(masks), 'mask')}."
        others = Counter(path.suffix.lower() for path in files if not is_raster(path)).most_common(1)
        if others and others[0][1] > 1:
            lack += f" {others[0][1]} {others[0][0]} files are in no format that is read: export masks, or COCO."
        raise notes.stop("layout", f"{lack} Otherwise name them with --images and --masks, each a folder or a glob.")

    candidates = _candidates(images, masks, drawings, notes, chosen=chosen_images is not None)
    pairs = _one_label_each(candidates, notes)
    if not pairs:
        raise notes.stop(
            "layout",
            f"No label fits an image such as {notes.name(images[0])} by name. "
            "Give each pair a common name or number, or name the files with --images and --masks.",
        )
    if len({label.shapes is None for label in pairs.values()}) > 1:
        raise notes.stop("ambiguous", f"Some labels are masks and some are shapes. {_choices(pairs, notes)}")
    if unlabelled := [image for image in images if image not in candidates]:
        notes.warn("unlabelled", f"{count(len(unlabelled), 'image')} without a label will not be used.", *unlabelled)
    image, label = next(iter(pairs.items()))
    notes.assume(f"{count(len(pairs), 'pair')}, such as {notes.name(image)} with {notes.name(label.path)}.")
    used = {label.path for label in pairs.values()}
    declared = (name for path, listed in drawings.categories.items() if path in used for name in listed)
    return Pairs(pairs, list(dict.fromkeys(declared)))


def _chosen(root: Path, files: list[Path], patterns: tuple[str, ...], flag: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in select(root, files, pattern, flag)}, key=str)


def _roles(
    files: list[Path], images: list[Path] | None, labels: list[Path] | None, notes: Notes, *, need_masks: bool
) -> tuple[list[Path], list[Path]]:
    rasters = [path for path in files if is_raster(path)]
    masks = None if labels is None else [path for path in labels if is_raster(path)]
    if images is not None and masks is not None:
        if set(images) == set(masks):  # One flat folder, named twice.
            return split_roles(images, notes, need_masks=True)
        if set(images) < set(masks):
            return images, sorted(set(masks) - set(images))
        return sorted(set(images) - set(masks)), masks
    if masks is not None:
        found, others = split_roles(sorted(set(rasters) - set(masks)), Notes(notes.root), need_masks=True)
        return (found, masks) if found else (others, masks) if others else split_roles(masks, notes, need_masks=True)
    found, masks = split_roles(rasters, notes, need_masks=need_masks)
    if images is None:
        return found, masks
    images = sorted(set(images) - set(masks)) or images
    return images, sorted(set(masks) - set(images))


def _candidates(
    images: list[Path], masks: list[Path], drawings: Drawings, notes: Notes, *, chosen: bool
) -> dict[Path, list[Label]]:
    """Every label that could be each image's. With `chosen` images, labels of other images are no fault."""
    labels = {path: Label(path) for path in masks} | drawings.by_file
    candidates: dict[Path, list[Label]] = defaultdict(list)
    orphans, torn = [], {}
    matches = match_names(labels, images, notes.root)
    few = len(labels) <= 8 and not any(matches.values())
    for path, fits in matches.items():
        label = labels[path]
        if not fits and few:
            fits = _by_position(label, images)
            if label.shapes is not None or (chosen and fits):
                notes.assume(f"{notes.name(path)} labels every image that it overlaps on the map.")
                for image in fits:
                    candidates[image].append(label)
                if fits:
                    continue
        if len(fits) == 1:
            candidates[fits[0]].append(label)
        elif fits:
            torn[path] = fits
        else:
            orphans.append(path)
    drawings.pair_listed(images, candidates, notes, chosen=chosen)

    if len(torn) > len(labels) / 2:
        kinds = _kinds([(label, image) for label, fits in torn.items() for image in fits], notes, "--images")
        raise notes.stop("ambiguous", f"Several images fit each label. {kinds}", *next(iter(torn.values())))
    for path, fits in torn.items():
        notes.error(
            "duplicate", "Several images have this label's name. Keep one, or choose with --images.", path, *fits
        )
    paired = {label.path for found in candidates.values() for label in found}
    families = {path_words.folder_pattern(path, notes.root) for path in paired}
    spare = [
        p
        for p in orphans
        if chosen or (paired and _is_secondary(p, notes) and path_words.folder_pattern(p, notes.root) not in families)
    ]
    if spare:
        notes.assume(f"Left out {count(len(spare), 'label')} of no chosen image, such as {notes.name(spare[0])}.")
    owners = {label.path.with_suffix(""): image for image, found in candidates.items() for label in found}
    for path in orphans if not chosen else ():
        if owner := owners.get(path.with_name(re.sub(r"[ _-]*\(?\d\)?$", "", path.stem) or path.name)):
            notes.error("duplicate", "This image has a second mask. Merge its masks into one file.", path, owner)
            candidates[owner], spare = [], [*spare, path]
    if orphans := sorted(set(orphans) - set(spare)):
        notes.error(
            "unpaired",
            f"{count(len(orphans), 'label')} with no image of that name. Add or rename the images.",
            *orphans,
        )
    return candidates


def _by_position(label: Label, images: list[Path]) -> list[Path]:
    """The georeferenced images that a label lies on. A label with no place of its own fits only a lone scene."""
    fits = []
    for path in images:
        try:
            with open_raster(path) as image:
                if image.geo is None or image.geo.transform is None:
                    return images if len(images) == 1 and label.shapes else []
                if label.shapes is not None:
                    fits += [path] * bool(fit_to_image(label, image).shapes)
                    continue
                with open_raster(label.path) as mask:
                    placed = mask.geo and mask.geo.transform
                    same = placed.almost_equals(image.geo.transform) if placed else len(images) == 1
                    fits += [path] * bool(same and mask.whole == image.whole)
        except FileError:
            continue
    return fits


def _is_secondary(path: Path, notes: Notes) -> bool:
    return bool(path_words.words_in(path, notes.root) & (path_words.SECONDARY | {"keypoints"}))


def _gives_way(label: Label, rivals: list[Label], image: Path, root: Path) -> bool:
    """Instance and edge masks give way to any other. A coloured one does only to its plain twin."""
    words = path_words.words_in(label.path, root)
    said = (words - path_words.words_in(image, root)) & path_words.SECONDARY if label.shapes is None else set()
    if said and all(word.startswith(("colo", "rgb")) for word in said):
        return any(
            words & path_words.LABEL <= path_words.words_in(rival.path, root) for rival in rivals if rival != label
        )
    return bool(said)


def _one_label_each(candidates: dict[Path, list[Label]], notes: Notes) -> dict[Path, Label]:
    pairs, torn, passed = {}, {}, []
    for image, labels in sorted(candidates.items(), key=lambda item: str(item[0])):
        if len(labels) > 1:
            first = [label for label in labels if not _gives_way(label, labels, image, notes.root)]
            passed += [label.path for label in labels if first and label not in first]
            labels = first or labels
        if len(labels) == 1:
            pairs[image] = labels[0]
        elif labels:
            torn[image] = [label.path for label in labels]
    if len(torn) > max(len(candidates) // 10, min(1, len(pairs))):
        kinds = _kinds([(image, path) for image, paths in torn.items() for path in paths], notes, "--masks", pairs)
        raise notes.stop(
            "ambiguous", f"Several sets of labels fit the same images. {kinds}", *next(iter(torn.values()))
        )
    for image, paths in torn.items():
        notes.error("duplicate", "This image has several labels. Keep one, or choose with --masks.", image, *paths)
    if passed:
        notes.assume(f"Instance, colour or edge masks such as {notes.name(passed[0])} give way to the class masks.")
    return pairs


def _choices(pairs: dict[Path, Label], notes: Notes) -> str:
    return _kinds([(image, label.path) for image, label in pairs.items()], notes, "--masks")


def _kinds(rivals: list[tuple[Path, Path]], notes: Notes, flag: str, settled: dict[Path, Label] | None = None) -> str:
    """A flag for each set among the second paths. A set's names differ in the same way from the first paths'."""

    def kind(anchor: Path, path: Path) -> object:
        own = path_words.chunks(anchor.stem)
        differs = tuple(re.sub(r"\d{3,}", "#", part) for part in path_words.chunks(path.stem) if part not in own)
        folders = (name for name in path_words.folders(path, notes.root) if name not in anchor.parts)
        place = tuple(word for name in folders for word in path_words.all_words(name) if word not in path_words.SPLITS)
        return place, differs, path.suffix

    sets: dict[object, list[str]] = defaultdict(list)
    for anchor, path in rivals:
        sets[kind(anchor, path)].append(notes.name(path))
    for image, label in (settled or {}).items():
        sets.get(kind(image, label.path), []).append(notes.name(label.path))
    largest_first = sorted(sets.values(), key=len, reverse=True)
    flags = dict.fromkeys(f"{flag} '{_glob(paths)}'" for paths in largest_first)
    if len(flags) == 1:
        flags = dict.fromkeys(f"{flag} '{notes.name(path)}'" for _, path in rivals[:4])
    return f"Choose: {some(flags, 8)}. If the folder holds the data twice, pass the folder of one copy."


def _glob(paths: list[str]) -> str:
    if len(set(paths)) == 1:
        return paths[0]
    if len({path.count("/") for path in paths}) > 1:
        return "**/*" + os.path.commonprefix([path[::-1] for path in paths])[::-1]
    pieces = []
    for column in zip(*(path.split("/") for path in paths), strict=True):
        start = os.path.commonprefix(column).rstrip("0123456789")
        end = os.path.commonprefix([name[len(start) :][::-1] for name in column])[::-1]
        pieces.append(column[0] if len(set(column)) == 1 else f"{start}*{end}")
    return "/".join(pieces)
