"""An image's pixels as a model takes them."""

import json
import os

import numpy as np

from maskwright.errors import FileError, count
from maskwright.rasters.base import Positions, Raster
from maskwright.rasters.gaps import ALSO_REAL_VALUES, has_value, missing_by_value, union
from maskwright.rasters.gdal_files import mask_side_file
from maskwright.rasters.scaling import check_scaling, scaling_of
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.bands import Bands
from maskwright.schema.classes import channels
from maskwright.schema.window import Window
from maskwright.support.files import digest


def band_count(raster: Raster) -> int:
    return 3 if raster.palette is not None else raster.bands - raster.alpha


def value_type(raster: Raster) -> str:
    """A volume is standardised by its values, so the type that they are stored in makes no difference."""
    if isinstance(raster, VolumeRaster):
        return "float"
    return "uint8" if raster.palette is not None else "float" if raster.dtype.kind == "f" else raster.dtype.name


def read_image(
    raster: Raster, window: Window | None = None, positions: Positions = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """All bands but alpha, [height, width, bands], and where there is no data, or None if there is data everywhere.

    Only the bands at `positions` need to have data. The others may contain anything, also NaN.
    """
    stored = raster.read(window)
    return colors_of(raster, stored), _missing(raster, stored, window, positions)


def colors_of(raster: Raster, stored: np.ndarray) -> np.ndarray:
    """What `raster.read` gave, without alpha, and with a palette's colours in the place of its indices."""
    if raster.palette is not None:
        return channels(raster.palette).astype(np.uint8)[stored[..., 0]]
    return stored[..., :-1] if raster.alpha else stored


def _missing(raster: Raster, stored: np.ndarray, window: Window | None, positions: Positions) -> np.ndarray | None:
    if raster.palette is not None:
        positions = None
    gaps = [raster.masked(window, positions), has_value(stored, raster.transparent)]
    if raster.alpha:
        gaps.append(stored[..., -1] == 0)
        stored = stored[..., :-1]
    return union([*gaps, missing_by_value(raster, stored, positions)])


def band_positions(found: int, names: tuple[str, ...], dtype: str, bands: Bands) -> list[int]:
    """Where the chosen bands are in a file with this many bands, names and type. ValueError says why they are not."""
    if dtype != bands.dtype and found != bands.count:
        held, expected = f"{count(found, 'band')} of {dtype}", f"{bands.count} of {bands.dtype}"
        raise ValueError(f"has {held} where {expected} are expected. Use images like those of training.")
    if dtype != bands.dtype:
        raise ValueError(
            f"holds {dtype} values where {bands.dtype} is expected. Convert it to the same type and scale."
        )
    if names and bands.names:
        wanted = [bands.names[position] for position in bands.chosen]
        if not set(wanted) <= set(names):
            raise ValueError(f"has the bands {', '.join(names)} where {', '.join(wanted)} are expected. Export those.")
        return [names.index(name) for name in wanted]
    if found == 1 and bands.count == 3 and dtype == "uint8":
        return [0] * len(bands.chosen)
    if found != bands.count:
        raise ValueError(f"has {count(found, 'band')} where {bands.count} are expected. Export it with the same bands.")
    return list(bands.chosen)


def read_pixels(raster: Raster, bands: Bands, window: Window | None = None) -> np.ndarray:
    """The chosen bands, [height, width, bands]: uint8 as stored, or else float32 with NaN where there is no data."""
    stored = raster.read(window)
    pixels = colors_of(raster, stored)
    if bands.count == 1 and pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    try:
        positions = band_positions(pixels.shape[2], raster.band_names, value_type(raster), bands)
        check_scaling(scaling_of(raster), positions, bands)
    except ValueError as error:
        raise FileError(raster.path, str(error)) from None
    if positions != list(range(pixels.shape[2])):
        pixels = pixels[..., positions]
    missing = _missing(raster, stored, window, positions)
    if missing is not None:
        pixels = np.where(missing[..., None], np.float32("nan"), pixels)
    return np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32)


def missing_in(pixels: np.ndarray) -> np.ndarray | None:
    """Where the result of `read_pixels` has no data."""
    return None if pixels.dtype == np.uint8 else np.isnan(pixels[..., 0])


def from_side_files(image: Raster) -> str:
    """What files beside an image can change about its pixels, as text for a hash."""
    if image.parts:
        return json.dumps([image.band_names, *map(from_side_files, image.parts)])
    mask = mask_side_file(image.path)
    facts: list[object] = [image.nodata, image.band_names, digest(mask) if os.path.isfile(mask) else None]
    # Runs store this hash, so it stays as it is for files with one nodata value and a quality band's 255.
    if set(image.band_nodata[1:]) - {image.nodata, *ALSO_REAL_VALUES}:
        facts.append(image.band_nodata)
    return json.dumps(facts, default=float)
