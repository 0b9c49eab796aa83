"""Which image a file of ImageJ outlines belongs to."""

import os
import re
from collections import defaultdict
from pathlib import Path

from maskwright.datasets.layout.pairing import match_names
from maskwright.datasets.shapes.imagej import ROI_WORD
from maskwright.datasets.text import fold

_SEPARATORS = " _-."


def images_of(files: list[Path], images: list[Path], root: Path) -> dict[Path, list[Path]]:
    """The images that each file fits: by its name or its folder's, or else as the only one that is near."""
    by_stem, by_folder = defaultdict(list), defaultdict(list)
    for image in images:
        by_stem[fold(image.stem)].append(image)
        by_folder[image.parent].append(image)
    fits = {path: _nearest(path, _named_after(path, by_stem)) for path in files}
    zips = [path for path in files if not fits[path] and path.suffix.lower() == ".zip"]
    taken = {image for found in fits.values() for image in found}
    free = [image for image in images if image not in taken]
    for path in files:
        near = by_folder.get(path.parent) or by_folder.get(path.parent.parent) or images
        if not fits[path] and len(near) == 1 and near[0] not in taken:
            fits[path] = near
    return fits | match_names([path for path in zips if not fits[path]], free, root)


def _named_after(path: Path, by_stem: dict[str, list[Path]]) -> list[Path]:
    """`a.zip`, `a.tif.zip`, `RoiSet_a.zip`, `a_cell_3.roi` and `a_rois/3.roi` are all named after `a.tif`."""
    stem, folder = fold(path.stem), fold(path.parent.name)
    is_only_a_position = re.fullmatch(r"\d{4,5}(-\d{4,5}){1,2}(-\d+)?", stem)
    is_loose = path.suffix.lower() == ".roi"
    names = [] if is_only_a_position else [stem, _without_roi_words(stem)]
    starts = [stem[: mark.start()] for mark in re.finditer(f"[{re.escape(_SEPARATORS)}]", stem) if names]
    if not is_loose:  # `a_2.zip` is more likely the set of a lost `a_2.tif` than a second set of `a.tif`.
        starts = [start for start in starts if not stem[len(start) + 1 :][:1].isdigit()]
    folders = [folder, _without_roi_words(folder)]
    in_order = [*folders, *names, *reversed(starts)] if is_loose else [*names, *reversed(starts), *folders]
    return next((by_stem[name] for name in in_order if name in by_stem), [])


def _without_roi_words(name: str) -> str:
    return ROI_WORD.sub("", name).strip(_SEPARATORS)


def _nearest(path: Path, images: list[Path]) -> list[Path]:
    """Those that share the most folders with the file."""
    shared = {image: len(os.path.commonprefix([image.parts[:-1], path.parts[:-1]])) for image in images}
    most = max(shared.values(), default=0)
    return [image for image in images if shared[image] == most]
