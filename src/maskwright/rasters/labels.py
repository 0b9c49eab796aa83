"""A label's pixels as codes and as class indices."""

from typing import Literal

import numpy as np

from maskwright.errors import FileError, some
from maskwright.rasters.base import Raster
from maskwright.rasters.gaps import has_value, is_nodata
from maskwright.schema.classes import GREY, MISSING, TRANSPARENT, UNKNOWN, Classes, Reading, value_of
from maskwright.schema.window import Window

Kind = Literal["number", "palette", "color"]


def mask_kind(raster: Raster) -> Kind:
    bands = raster.bands - raster.alpha
    if bands not in (1, 3) and not (raster.bands in (2, 4) and raster.dtype == np.uint8):
        raise FileError(raster.path, f"has {bands} bands. Save a mask as one band of class numbers, or as colours.")
    return "palette" if raster.palette is not None else "color" if bands >= 3 and raster.dtype == np.uint8 else "number"


def stored_codes(raster: Raster, window: Window | None = None) -> np.ndarray:
    """Integers [height, width] as the file has them: numbers, palette indices or colours, as `mask_kind` says.

    Transparent pixels are TRANSPARENT, and those that a mask band hides are MISSING.
    """
    kind, array = mask_kind(raster), raster.read(window)
    if raster.white_is_zero:  # The set bit is the object, however a viewer shows it.
        array = 255 - array
    hidden = raster.masked(window)
    if hidden is not None:  # What lies under a mask band need not be a class number.
        array = np.where(hidden[..., None], array.dtype.type(0), array)
    # A transparent 0 is the background that it would be without its transparency.
    clear = has_value(array, filter(any, raster.transparent))
    if array.shape[2] in (2, 4):
        clear, array = array[..., -1] < (np.iinfo(array.dtype).max + 1) // 2, array[..., :-1]
    if kind == "color":
        packed = np.zeros((*array.shape[:2], 4), np.uint8)
        for channel in range(3):
            packed[..., 2 - channel] = array[..., channel]
        codes = packed.view("<i4")[..., 0]
    else:
        if array.shape[2] == 3 and not np.array_equal(array, array[..., [0, 0, 0]], equal_nan=True):
            raise FileError(raster.path, f"holds {array.dtype} colours. Save it as 8-bit colours, or as one band.")
        codes = _whole_numbers(raster, array[..., 0])
    return _with_code(_with_code(codes, clear, TRANSPARENT), hidden, MISSING)


def _with_code(codes: np.ndarray, where: np.ndarray | None, code: int) -> np.ndarray:
    return codes if where is None or not where.any() else np.where(where, np.int32(code), codes)


def _whole_numbers(raster: Raster, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f" and values.dtype.itemsize <= 2:
        return values
    huge = ~(np.abs(values.astype(np.float64)) < 2**31 - 2)
    # A nodata value that could be a class number stays, and the whole set decides what it means.
    gaps = np.isnan(values) | (is_nodata(values, raster.nodata) & (huge | (values != np.round(values))))
    if (huge & ~gaps).any():
        raise FileError(raster.path, f"holds {values[huge & ~gaps][0]}, which is no class number. Set it as nodata.")
    codes = np.where(gaps, 0, values).astype(np.int32)
    if (fraction := (codes != values) & ~gaps).any():
        raise FileError(raster.path, f"holds fractions such as {values[fraction][0]:.4g}. Round them to class numbers.")
    codes[gaps] = MISSING
    return codes


def is_grey(colors: np.ndarray) -> np.ndarray:
    return colors == (colors & 255) * GREY


def convert(codes: np.ndarray, kind: Kind, palette: np.ndarray | None, reading: Reading, *, lossy: bool) -> np.ndarray:
    """Stored codes as the data set reads them. ValueError says why a file does not fit that reading."""
    if kind == "color" and lossy and reading != "color":
        return green_levels(codes)
    if reading != "color" and (kind == "number" or (kind == "palette" and reading == "index")):
        return codes
    special = codes <= TRANSPARENT if codes.dtype.itemsize >= 4 else np.False_
    colors = np.where(special, 0, codes).astype(np.int32)
    if kind == "palette":
        assert palette is not None
        colors = palette.astype(np.int32)[colors]
    elif kind == "number":
        if colors.min() < 0 or colors.max() > 255:
            raise ValueError("holds numbers where the other masks hold colours. Save all masks in one form.")
        colors *= GREY
    if reading != "color":
        if not is_grey(colors).all():
            raise ValueError("holds colours where class numbers are expected. Save all masks in one form.")
        colors &= 255
    return np.where(special, codes, colors)


def codes_as_read(codes: np.ndarray, mask: Raster, reading: Reading) -> np.ndarray:
    """The `stored_codes` of a mask, as a set with this reading has them."""
    kind = mask_kind(mask)
    try:
        return convert(codes, kind, mask.palette, reading, lossy=mask.lossy)
    except ValueError as error:
        raise FileError(mask.path, str(error)) from None


def indices_of(codes: np.ndarray, mask: Raster, classes: Classes) -> np.ndarray:
    codes = codes_as_read(codes, mask, classes.reading)
    indices = classes.to_indices(codes)
    if indices.min() == UNKNOWN:
        strays = (value_of(code, classes.reading) for code in np.unique(codes[indices == UNKNOWN]).tolist())
        raise FileError(mask.path, f"holds {some(strays)}, which is no known class. Leave it out with --ignore.")
    return indices


def green_levels(colors: np.ndarray) -> np.ndarray:
    """The grey levels of an image that compression has tinted."""
    return np.where(colors > TRANSPARENT, colors >> 8 & 255, colors)


def read_indices(mask: Raster, classes: Classes, window: Window | None = None) -> np.ndarray:
    """int16 class indices [height, width] of a mask that belongs to no sample, such as a predicted one."""
    return indices_of(stored_codes(mask, window), mask, classes)
