"""The image that a mask is a part of, where an image has many masks whose names are not simply its own."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold
from maskwright.support.names import stem_of, with_suffix

Matches = dict[Path, list[Path]]
"""The images that fit each label."""
Name = tuple[str, ...]
_LEAST_SHARE = 0.1
"""Fewer masks than this that fit no name are slips, and no layout."""


def with_owners(matches: Matches, masks: Sequence[Path], images: Sequence[Path], root: Path) -> Matches:
    """`matches`, which go by whole names, with the parts of labels added."""
    matched_images = {matches[mask][0] for mask in masks if len(matches[mask]) == 1}
    by_folder = owners_by_folder(masks, images, root)
    if folders_decide(by_folder, len(masks), len(matched_images)):
        return matches | {mask: [image] for mask, image in by_folder.items()}

    orphans = [mask for mask in masks if not matches[mask]]
    if not orphans:
        return matches
    found = owners_by_start(orphans, images)
    has_several = len(found) > len(set(found.values()) - matched_images)
    if len(found) < _LEAST_SHARE * len(masks) or not has_several:
        found = {}
    found |= owners_of_second_masks(orphans, matches)
    return matches | {mask: [image] for mask, image in found.items()}


def folders_decide(owners: Mapping[Path, Path], masks: int, images_matched_by_name: int) -> bool:
    """`masks/p7/3.png` is the third object of the image p7, although there is an image p3.

    `masks/7/3.png` could also be class 7 of image 3. That is so if there are more such images than such folders.
    """
    images = set(owners.values())
    if len(owners) <= len(images) or len(owners) < masks / 2:
        return False
    have_words = all(not all(map(str.isdecimal, plain_name(stem_of(image)))) for image in images)
    return have_words or len(images) >= images_matched_by_name


def plain_name(name: str) -> Name:
    """Without usual words and leading zeros: `img_007` and `7_mask` are both `7`."""
    words = (word for word in path_words.all_words(name) if word not in path_words.KNOWN)
    return tuple(str(int(word)) if word.isdecimal() and len(word) < 20 else word for word in words)


def _by_unique_name(images: Iterable[Path]) -> dict[Name, Path]:
    by_name = defaultdict(list)
    for image in images:
        by_name[plain_name(stem_of(image))].append(image)
    return {name: found[0] for name, found in by_name.items() if name and len(found) == 1}


def owners_by_folder(masks: Sequence[Path], images: Sequence[Path], root: Path) -> dict[Path, Path]:
    """By the nearest folder that holds just one image, as `case/masks/1.png`, or has an image's name, as `masks/a/1.png`."""
    by_name = _by_unique_name(images)
    held = Counter(folder for image in images for folder in _folders(image, root))
    only_image = {folder: image for image in images for folder in _folders(image, root) if held[folder] == 1}
    owner_of_folder: dict[Path, Path | None] = {}
    for mask in masks:
        if mask.parent not in owner_of_folder:
            found = (only_image.get(folder) or by_name.get(plain_name(folder.name)) for folder in _folders(mask, root))
            owner_of_folder[mask.parent] = next(filter(None, found), None)
    owners = {mask: owner_of_folder[mask.parent] for mask in masks}
    # Beside `masks/1.png` for the only image `1.png`, `masks/2.png` has lost its own image.
    named_as_usual = {mask.parent for mask, image in owners.items() if image and _is_its_usual_mask(mask, image)}
    return {mask: image for mask, image in owners.items() if image and mask.parent not in named_as_usual}


def _is_its_usual_mask(mask: Path, image: Path) -> bool:
    name = plain_name(stem_of(image))
    return bool(name) and plain_name(stem_of(mask)) == name and plain_name(mask.parent.name) != name


def _folders(path: Path, root: Path) -> Sequence[Path]:
    """Below the root, nearest first. A split is no case, even if it has one image."""
    below_root = path.parents[: len(path_words.folders(path, root))]
    return [folder for folder in below_root if plain_name(folder.name)]


def owners_by_start(masks: Sequence[Path], images: Sequence[Path]) -> dict[Path, Path]:
    """`a_car_2.png` starts with the name of `a.png`. But among images `t_1` and `t_1_1`, `t_1_2` has lost its own."""
    by_name = _by_unique_name(images)
    patterns = {_pattern(name) for name in by_name}
    owners = {}
    for mask in masks:
        name = plain_name(stem_of(mask))
        starts = (name[:length] for length in range(len(name) - 1, 0, -1))
        image = next((by_name[start] for start in starts if start in by_name), None)
        if image and _pattern(name) not in patterns:
            owners[mask] = image
    return owners


def _pattern(name: Name) -> Name:
    return tuple("#" if word.isdecimal() else word for word in name)


def owners_of_second_masks(masks: Sequence[Path], matches: Mapping[Path, list[Path]]) -> dict[Path, Path]:
    """`a_mask_1.png` belongs to the image of `a_mask.png`."""
    images = {fold(str(with_suffix(label, ""))): fits[0] for label, fits in matches.items() if len(fits) == 1}
    firsts = {mask: fold(str(mask.parent / re.sub(r"[ _-]+\(?\d\)?$|(?<=\D)\d$", "", stem_of(mask)))) for mask in masks}
    return {mask: images[first] for mask, first in firsts.items() if first in images}
