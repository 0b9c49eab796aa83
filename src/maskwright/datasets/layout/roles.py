"""Which pictures are images and which are masks: by their names where those say, and else by their content."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from maskwright.datasets.layout import path_words
from maskwright.datasets.text import fold
from maskwright.errors import FileError
from maskwright.rasters.labels import stored_codes
from maskwright.rasters.raster import open_raster
from maskwright.schema.catalog import Notes
from maskwright.schema.window import blocks
from maskwright.support.runlength import histogram

_LOOKED_AT = 5


def split_roles(rasters: list[Path], notes: Notes, *, need_masks: bool) -> tuple[list[Path], list[Path]]:
    """Images and masks. Without `need_masks`, a picture is a mask only on good evidence."""
    root = notes.root
    families = _families(rasters, root)
    hints = [_hint(family[0], root) for family in families]
    content = [_content(family) if hint != "image" else None for family, hint in zip(families, hints, strict=True)]
    is_mask = [
        look != "photo" if hint == "label" else look == "mask" and need_masks
        for hint, look in zip(hints, content, strict=True)
    ]
    if need_masks and not any(is_mask):
        is_mask = [hint == "label" or _content(f) == "mask" for f, hint in zip(families, hints, strict=True)]
    if all(is_mask) and "label" in hints:
        is_mask = [hint == "label" for hint in hints]
    aside = [bool(path_words.words_in(family[0], root) & path_words.ASIDE) for family in families]
    images: list[Path] = []
    masks: list[Path] = []
    for family, hint, mask, extra in zip(families, hints, is_mask, aside, strict=True):
        if extra and any(other == mask and not skip for other, skip in zip(is_mask, aside, strict=True)):
            notes.assume(f"Pictures like {notes.name(family[0])} are taken as previews, neither images nor labels.")
            continue
        (masks if mask else images).extend(family)
        if mask and hint != "label" and len(masks) == len(family):
            notes.assume(f"Files like {notes.name(family[0])} are taken as masks, from their few flat values.")
    return sorted(images, key=str), sorted(masks, key=str)


def _families(rasters: list[Path], root: Path) -> list[list[Path]]:
    """Files that are named alike, and so have one role."""
    by_folder: dict[object, list[Path]] = defaultdict(list)
    for path in rasters:
        by_folder[path_words.folder_pattern(path, root)].append(path)
    families: dict[object, list[Path]] = defaultdict(list)
    for folder, paths in by_folder.items():
        ends = [_ends(path) for path in paths]
        often = Counter(end for pair in ends for end in enumerate(pair))
        stems = {fold(path.stem) for path in paths}
        for path, pair in zip(paths, ends, strict=True):
            marks = tuple(end for end in enumerate(pair) if often[end] >= len(paths) / 6)
            stem = fold(path.stem)
            extends = any(stem[: cut.start()] in stems for cut in re.finditer(r"[_\-. ]", stem))
            said = frozenset(path_words.all_words(path.stem)) & (path_words.LABEL | path_words.ASIDE)
            families[folder, path.suffix.lower(), marks, said, extends].append(path)
    return list(families.values())


def _ends(path: Path) -> tuple[str, str]:
    chunks = [fold(chunk) for chunk in path_words.chunks(path.stem)] or [""]
    return re.split(r"\d", chunks[0])[0], chunks[-1] if len(chunks) > 1 and not chunks[-1].isdigit() else ""


def _hint(path: Path, root: Path) -> str | None:
    if path_words.LABEL.intersection(path_words.all_words(path.stem)):
        return "label"
    for folder in reversed(path_words.folders(path, root)):
        words = path_words.all_words(folder)
        if path_words.LABEL.intersection(words):
            return "label"
        if path_words.IMAGE.intersection(words):
            return "image"
    return None


def _content(family: list[Path]) -> str | None:
    """`mask`, `photo`, or None when a few of the files do not agree or do not tell."""
    votes = Counter(_looks_like(path) for path in family[:: max(1, len(family) // _LOOKED_AT)][:_LOOKED_AT])
    masks, photos = votes["mask"] or votes["blank"], votes["photo"]
    return "mask" if masks > photos else "photo" if photos > masks else None


def _looks_like(path: Path) -> str | None:
    try:
        with open_raster(path) as raster:
            windows = blocks(raster.height, raster.width)
            try:
                codes = stored_codes(raster, windows[len(windows) // 2])
            except FileError:
                return "photo"
    except FileError:
        return None
    counts = np.sort(histogram(codes)[1])[::-1]
    if len(counts) == 1:
        return "blank"
    if len(counts) <= 12:
        return "mask"
    # A photo's dark border is flat too, so the commonest value does not count.
    rest = codes[:, 1:] != np.median(codes)
    flatness = (codes[:, 1:] == codes[:, :-1])[rest].mean() if rest.any() else 1
    covered = counts[:12].sum() / codes.size
    if flatness > 0.8 or (covered > 0.9 and _two_levels(codes)):
        return "mask"
    return "photo" if len(counts) > 40 and flatness < 0.5 and covered < 0.8 else None


def _two_levels(codes: np.ndarray) -> bool:
    """Whether nearly all pixels are close to the darkest or the brightest, as in a compressed two-class mask."""
    levels = (codes >> 8 & 255 if codes.dtype.itemsize == 4 else codes).astype(np.float32)
    share = (levels - levels.min()) / max(float(np.ptp(levels)), 1)
    return bool((share > 0.85).sum() > 2 * ((share > 0.3) & (share < 0.7)).sum())
