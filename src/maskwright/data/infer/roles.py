"""Which files are images and which are masks, by their names and their pixels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.infer import path_words
from maskwright.data.listing import spread_over
from maskwright.data.text import fold
from maskwright.errors import FileError
from maskwright.io.dicom import is_dicom_label
from maskwright.io.masks import stored_codes
from maskwright.io.opening import SCANNERS_SUFFIXES, open_raster
from maskwright.io.pyramid import at_a_glance
from maskwright.io.volume import glimpse
from maskwright.schema.window import block_side, blocks, middle
from maskwright.support.codecs import runs
from maskwright.support.files import stem_of, suffix_of

Appearance = Literal["mask", "photo", "blank"]
_FILES_LOOKED_AT = 5
_SIDE_OF_SLIDES = 1024
_FEW_VALUES = 12
_MANY_VALUES = 40
# The fraction of pixels that equal their neighbour.
_FLATNESS_OF_MASKS = 0.8
_FLATNESS_OF_PHOTOS = 0.5
# The fraction of pixels that have one of the few commonest values.
_COVER_OF_MASKS = 0.9
_COVER_OF_PHOTOS = 0.8
_DIGIT = re.compile(r"\d")
_SEPARATOR = re.compile(r"[_\-. ]")
_USUAL_FRACTION = 1 / 6
"""A start or an ending that this fraction of a folder's names have marks a family."""


def appearance_of_files(paths: Sequence[Path]) -> Appearance | None:
    """`mask`, `photo`, or None when a few of the files do not agree or do not tell."""
    votes = Counter(map(_appearance_of_file, spread_over(paths, _FILES_LOOKED_AT)))
    masks = votes["mask"] or votes["blank"]
    if masks == votes["photo"]:
        return None
    return "mask" if masks > votes["photo"] else "photo"


def _appearance_of_file(path: Path) -> Appearance | None:
    try:
        raster = at_a_glance(glimpse(open_raster(path)), _SIDE_OF_SLIDES)
    except FileError:
        return None
    with raster:
        if path.suffix.lower() in SCANNERS_SUFFIXES:
            return "photo"
        window = middle(blocks(raster.height, raster.width, block_side(raster.bands)))
        try:
            return appearance_of_codes(stored_codes(raster, window))
        except FileError:  # Fractions, or many bands.
            return "photo"


def appearance_of_codes(codes: np.ndarray) -> Appearance | None:
    """A mask has few values, or flat regions of many, or two levels under noise. A photo has none of those."""
    ordered = np.sort(codes, axis=None, kind="stable" if codes.itemsize == 1 else None)  # Each is the fastest.
    counts = np.sort(runs(ordered)[1])[::-1]
    if len(counts) == 1:
        return "blank"
    if len(counts) <= _FEW_VALUES:
        return "mask"
    flatness = _flatness(codes, median=ordered[[(codes.size - 1) // 2, codes.size // 2]].mean())
    cover = counts[:_FEW_VALUES].sum() / codes.size
    if flatness > _FLATNESS_OF_MASKS or (cover > _COVER_OF_MASKS and _has_two_levels(codes)):
        return "mask"
    return "photo" if _is_photo(len(counts), flatness, cover) else None


def appearance_of_region(pixels: np.ndarray, region: np.ndarray) -> Appearance | None:
    """Of the part of an image [height, width, bands] where `region` is set."""
    codes = pixels.astype(np.int64) @ (1 << 16) ** np.arange(pixels.shape[2])
    counts = np.sort(np.unique(codes[region], return_counts=True)[1])[::-1]
    if len(counts) <= _FEW_VALUES:
        return "mask"
    same_as_neighbour = (codes[:, 1:] == codes[:, :-1])[region[:, 1:]]
    flatness = same_as_neighbour.sum() / counts.sum()
    cover = counts[:_FEW_VALUES].sum() / counts.sum()
    return "photo" if _is_photo(len(counts), flatness, cover) else None


def _is_photo(values: int, flatness: float, cover: float) -> bool:
    return values > _MANY_VALUES and flatness < _FLATNESS_OF_PHOTOS and cover < _COVER_OF_PHOTOS


def _flatness(codes: np.ndarray, median: float) -> float:
    """A photo's dark border is flat too, so the commonest value does not count."""
    counted = codes[:, 1:] != median
    same_as_neighbour = codes[:, 1:] == codes[:, :-1]
    return np.count_nonzero(same_as_neighbour & counted) / np.count_nonzero(counted) if counted.any() else 1.0


def _has_two_levels(codes: np.ndarray) -> bool:
    """Whether bright pixels far outnumber middling ones, as in a compressed mask of two classes."""
    levels = (codes >> 8 & 255 if codes.dtype.itemsize == 4 else codes).astype(np.float32)
    brightness = (levels - levels.min()) / max(float(np.ptp(levels)), 1)
    middling = (brightness > 0.3) & (brightness < 0.7)
    return bool((brightness > 0.85).sum() > 2 * middling.sum())


class Roles(NamedTuple):
    images: list[Path]
    masks: list[Path]


@dataclass(eq=False)
class _Family:
    """Files that are named alike, and so have one role."""

    paths: list[Path]
    root: Path

    @cached_property
    def named(self) -> Literal["label", "image"] | None:
        return role_by_name(self.paths[0], self.root)

    @cached_property
    def appearance(self) -> Appearance | None:
        return appearance_of_files(self.paths)

    @cached_property
    def is_preview(self) -> bool:
        return bool(path_words.words_in(self.paths[0], self.root) & path_words.ASIDE)


def assign_roles(
    rasters: list[Path], images: list[Path] | None, masks: list[Path] | None, *, need_masks: bool
) -> Roles:
    """`images` and `masks` are what the flags name, or None. A flag may name a folder that holds both."""
    if images is not None and masks is not None:
        if set(images) == set(masks):
            return split_roles(images, need_masks=True)
        images = _without(images, masks) or images
        return Roles(images, _without(masks, images))
    if masks is not None:
        with notes.collecting():
            rest = split_roles(_without(rasters, masks), need_masks=True)
        if rest.images or rest.masks:
            return Roles(rest.images or rest.masks, masks)
        return split_roles(masks, need_masks=True)
    found = split_roles(rasters, need_masks=need_masks)
    if images is None:
        return found
    images = _without(images, found.masks) or images
    return Roles(images, _without(found.masks, images))


def _without(paths: list[Path], others: list[Path]) -> list[Path]:
    return sorted(set(paths) - set(others))


def split_roles(rasters: list[Path], *, need_masks: bool) -> Roles:
    """Without `need_masks`, because shapes were found, a file is a mask only if its name says so."""
    families = _families(rasters, notes.root())
    of_masks = _families_of_masks(families, need_masks=need_masks)
    roles = Roles([], [])
    for family in families:
        is_mask = family in of_masks
        example = notes.name(family.paths[0])
        has_others = any((other in of_masks) == is_mask and not other.is_preview for other in families)
        if (family.is_preview and has_others) or (not is_mask and _shows_labels_on_images(family, families)):
            notes.assume(f"Images like {example} are taken as previews, neither images nor labels.")
            notes.leave_out("preview(s)", *family.paths)
            continue
        if is_mask and family.named != "label" and not roles.masks:
            notes.assume(f"Files like {example} are taken as masks, from their few flat values.")
        (roles.masks if is_mask else roles.images).extend(family.paths)
    return Roles(sorted(roles.images, key=str), sorted(roles.masks, key=str))


def _shows_labels_on_images(family: _Family, families: list[_Family]) -> bool:
    """Photos in a folder such as `masks_to_view`, whose names are those of the files in a folder of images."""
    if family.named != "label":
        return False
    photos = (other for other in families if other.named == "image" and other.appearance != "mask")
    images = {stem_of(path) for other in photos for path in other.paths}
    has_masks = any(other.named == "label" and other.appearance == "mask" for other in families)
    is_named_for_images = path_words.IMAGE.intersection(path_words.all_words(family.paths[0].parent.name))
    return has_masks and not is_named_for_images and all(stem_of(path) in images for path in family.paths)


def _families_of_masks(families: list[_Family], *, need_masks: bool) -> set[_Family]:
    called_labels = {family for family in families if family.named == "label"}
    masks = {family for family in called_labels if family.appearance != "photo"}
    if need_masks:
        masks |= {family for family in families if family.named is None and family.appearance == "mask"}
    if need_masks and not masks:  # Name and content disagree, so either must do.
        masks = {family for family in families if family.named == "label" or family.appearance == "mask"}
    if called_labels and len(masks) == len(families):  # The images are flat too, as drawings are.
        return called_labels
    return masks


def role_by_name(path: Path, root: Path) -> Literal["label", "image"] | None:
    """`a_mask.png` is a label wherever it lies. Otherwise the nearest folder that says either decides."""
    if path_words.LABEL.intersection(path_words.all_words(stem_of(path))) or is_dicom_label(path):
        return "label"
    for folder in reversed(path_words.folders(path, root)):
        words = path_words.all_words(folder)
        if path_words.LABEL.intersection(words):
            return "label"
        if path_words.IMAGE.intersection(words):
            return "image"
    return None


def _families(rasters: list[Path], root: Path) -> list[_Family]:
    by_folder: dict[object, list[Path]] = defaultdict(list)
    for path in rasters:
        by_folder[path_words.folder_pattern(path, root)].append(path)
    return [_Family(paths, root) for in_folder in by_folder.values() for paths in _named_alike(in_folder)]


def _named_alike(paths: list[Path]) -> list[list[Path]]:
    """Files of one type, with the same usual start and ending, and the same words for labels and previews."""
    ends = {path: _ends(path) for path in paths}
    uses = Counter(end for pair in ends.values() for end in pair)
    stems = {fold(stem_of(path)) for path in paths}
    alike: dict[object, list[Path]] = defaultdict(list)
    for path in paths:
        usual_ends = tuple(end for end in ends[path] if uses[end] >= _USUAL_FRACTION * len(paths))
        role_words = frozenset(path_words.all_words(stem_of(path))) & (path_words.LABEL | path_words.ASIDE)
        alike[
            suffix_of(path).lower(), is_dicom_label(path), usual_ends, role_words, _extends_a_name(path, stems)
        ].append(path)
    return list(alike.values())


def _ends(path: Path) -> tuple[str, str]:
    """`img12_left` starts with `img` and ends with `left`."""
    chunks = [fold(chunk) for chunk in path_words.chunks(stem_of(path))] or [""]
    start = _DIGIT.split(chunks[0], 1)[0]
    ending = chunks[-1] if len(chunks) > 1 and not chunks[-1].isdigit() else ""
    return f"starts {start}", f"ends {ending}"


def _extends_a_name(path: Path, stems: set[str]) -> bool:
    """As `x1_vessels` extends `x1`."""
    stem = fold(stem_of(path))
    return any(stem[: separator.start()] in stems for separator in _SEPARATOR.finditer(stem))
