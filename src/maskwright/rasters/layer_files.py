"""A mask file for each object. There can be tens of thousands, and the scan, the planner and training all read them."""

import zlib
from pathlib import Path

import numpy as np

from maskwright.errors import FileError
from maskwright.rasters.base import naming_errors
from maskwright.rasters.raster import has_side_file, open_raster
from maskwright.rasters.regions import region_of
from maskwright.schema.window import Window
from maskwright.support.files import digest

_MOST_KEPT = 1 << 16
_MOST_BYTES_OF_ONE = 2048
"""Compressed. An object takes far fewer, and this bounds all that is kept."""
_kept: dict[tuple[str, Window], bytes] = {}
"""The bits of a region, by its file's content and its size."""


def layer_region(path: Path, whole: Window, window: Window) -> np.ndarray:
    """Where the mask is set. It must have the size `whole`."""
    if window != whole or has_side_file(path):
        return _decoded(path, whole, window)
    with naming_errors(path):
        key = digest(path), whole
    if key in _kept:
        bits = np.frombuffer(zlib.decompress(_kept[key]), np.uint8)
        return np.unpackbits(bits, count=whole.area).view(bool).reshape(whole.height, whole.width)
    region = _decoded(path, whole, window)
    packed = zlib.compress(np.packbits(region).data, level=1)
    if len(packed) <= _MOST_BYTES_OF_ONE and len(_kept) < _MOST_KEPT:
        _kept[key] = packed
    return region


def _decoded(path: Path, whole: Window, window: Window) -> np.ndarray:
    with open_raster(path) as mask:
        if mask.whole != whole:
            sizes = f"is {mask.height}x{mask.width} (height x width), but its image is {whole.height}x{whole.width}"
            raise FileError(path, f"{sizes}. Export the labels again at the image's size.")
        return region_of(mask, window)
