"""Whether pictures look like masks or like photos."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from maskwright.datasets.layout.content import spread_over
from maskwright.errors import FileError
from maskwright.rasters.labels import stored_codes
from maskwright.rasters.raster import open_raster
from maskwright.rasters.volume_rasters import glimpse
from maskwright.schema.window import block_side, blocks, middle
from maskwright.support.runlength import histogram

Look = Literal["mask", "photo", "blank"]
_FILES_LOOKED_AT = 5
_FEW_VALUES = 12
_MANY_VALUES = 40
# The share of pixels that equal their neighbour.
_FLATNESS_OF_MASKS = 0.8
_FLATNESS_OF_PHOTOS = 0.5
# The share of pixels that have one of the few commonest values.
_COVER_OF_MASKS = 0.9
_COVER_OF_PHOTOS = 0.8


def look_of_files(paths: Sequence[Path]) -> Look | None:
    """`mask`, `photo`, or None when a few of the files do not agree or do not tell."""
    votes = Counter(map(_look_of_file, spread_over(paths, _FILES_LOOKED_AT)))
    masks = votes["mask"] or votes["blank"]
    if masks == votes["photo"]:
        return None
    return "mask" if masks > votes["photo"] else "photo"


def _look_of_file(path: Path) -> Look | None:
    try:
        raster = glimpse(open_raster(path))
    except FileError:
        return None
    with raster:
        window = middle(blocks(raster.height, raster.width, block_side(raster.bands)))
        try:
            return look_of_codes(stored_codes(raster, window))
        except FileError:  # Fractions, or many bands.
            return "photo"


def look_of_codes(codes: np.ndarray) -> Look | None:
    """A mask has few values, or flat regions of many, or two levels under noise. A photo has none of those."""
    counts = np.sort(histogram(codes)[1])[::-1]
    if len(counts) == 1:
        return "blank"
    if len(counts) <= _FEW_VALUES:
        return "mask"
    flatness = _flatness(codes)
    cover = counts[:_FEW_VALUES].sum() / codes.size
    if flatness > _FLATNESS_OF_MASKS or (cover > _COVER_OF_MASKS and _has_two_levels(codes)):
        return "mask"
    return "photo" if _is_photo(len(counts), flatness, cover) else None


def look_of_region(pixels: np.ndarray, region: np.ndarray) -> Look | None:
    """Of the part of a picture [height, width, bands] where `region` is set."""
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


def _flatness(codes: np.ndarray) -> float:
    """A photo's dark border is flat too, so the commonest value does not count."""
    counted = codes[:, 1:] != np.median(codes)
    same_as_neighbour = codes[:, 1:] == codes[:, :-1]
    return float(same_as_neighbour[counted].mean()) if counted.any() else 1.0


def _has_two_levels(codes: np.ndarray) -> bool:
    """Whether bright pixels far outnumber middling ones, as in a compressed mask of two classes."""
    levels = (codes >> 8 & 255 if codes.dtype.itemsize == 4 else codes).astype(np.float32)
    brightness = (levels - levels.min()) / max(float(np.ptp(levels)), 1)
    middling = (brightness > 0.3) & (brightness < 0.7)
    return bool((brightness > 0.85).sum() > 2 * middling.sum())
