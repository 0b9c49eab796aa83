"""Recognising masks that have a plane for each class."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright.datasets.layout.content import spread_over
from maskwright.errors import FileError
from maskwright.rasters.raster import grid_of, open_raster
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.catalog import Notes
from maskwright.schema.mask_forms import Planes
from maskwright.schema.sample import Label
from maskwright.schema.window import blocks, middle

_FILES_LOOKED_AT = 24
_SHARED_BY_SLICES = 0.4
_ONLY_COLORS = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp")
"""Their channels are colours and alpha, so three planes in such a file are read as the colours that they make."""


def with_planes(labels: Mapping[Path, Label], notes: Notes) -> dict[Path, Label]:
    masks = [label.path for label in labels.values() if label.is_plain_mask]
    form = find_planes([path for path in masks if path.suffix.lower() not in _ONLY_COLORS])
    if form is None or _pages_are_slices(labels):
        return dict(labels)
    rest = "Every pixel is in one." if form.complete else "Pixels in none are the background, 0."
    notes.assume(f"Masks have a plane for each class, with the values {form.values[0]} to {form.values[-1]}. {rest}")
    return {key: replace(label, form=form) if label.is_plain_mask else label for key, label in labels.items()}


def _pages_are_slices(labels: Mapping[Path, Label]) -> bool:
    """They are if the image is a volume. A mask without its image must show it: neighbouring slices overlap."""
    for key, label in spread_over(list(labels.items()), _FILES_LOOKED_AT):
        with suppress(FileError), open_raster(label.path) as mask:
            if not isinstance(mask, VolumeRaster) or mask.bands > 1:
                return False
            if key != label.path and key.exists():
                return grid_of(key) is not None
            inside = mask.voxels != 0
            if (inside[1:] & inside[:-1]).sum() > _SHARED_BY_SLICES * inside.sum():
                return True
    return False


def find_planes(masks: Sequence[Path]) -> Planes | None:
    arrays = []
    are_pictures = True
    for path in spread_over(masks, _FILES_LOOKED_AT):
        try:
            with open_raster(path, pages_as_bands=True) as mask:
                window = middle(blocks(mask.height, mask.width, 1024))
                array = mask.read(window)
        except FileError:  # The scan names the file and the cause.
            continue
        if array.shape[2] == 1 or not is_binary(array):
            return None
        arrays.append((array != 0).reshape(-1, array.shape[2]))
        are_pictures &= array.dtype == np.uint8 and array.max() != 1 and not mask.one_bit
    if not arrays or len({array.shape[1] for array in arrays}) > 1:
        return None
    pixels = np.concatenate(arrays)
    if repeats_one_plane(pixels) or (are_pictures and shows_colors(pixels)):
        return None
    return Planes(pixels.shape[1], complete=bool(pixels.any(1).all()))


def is_binary(array: np.ndarray) -> bool:
    highest = array.max()
    return highest in (0, 1, 255) and bool(((array == 0) | (array == highest)).all())


def repeats_one_plane(pixels: np.ndarray) -> bool:
    """A mask of 0 and 1 that was saved as RGB. `pixels` is bool [pixels, planes]."""
    return pixels.shape[1] == 3 and bool((pixels == pixels[:, :1]).all())


def shows_colors(pixels: np.ndarray) -> bool:
    """Whether planes of 0 and 255 are RGB, or have alpha last: alpha is opaque under paint, where a class's plane is not."""
    if pixels.shape[1] not in (2, 4):
        return pixels.shape[1] == 3
    painted, opaque = pixels[:, :-1].any(1), pixels[:, -1]
    return bool((painted & opaque).sum() >= (painted & ~opaque).sum())
