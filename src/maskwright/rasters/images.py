"""An image's pixels as a model takes them."""

import json

import numpy as np

from maskwright.errors import FileError, count
from maskwright.rasters.raster import Raster, mask_side_file
from maskwright.schema.bands import Bands
from maskwright.schema.classes import channels
from maskwright.schema.window import Window
from maskwright.support.files import digest


def band_count(raster: Raster) -> int:
    return 3 if raster.palette is not None else raster.bands - raster.alpha


def value_type(raster: Raster) -> str:
    return "uint8" if raster.palette is not None else "float" if raster.dtype.kind == "f" else raster.dtype.name


def read_image(raster: Raster, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    """All bands but alpha, [height, width, bands], and where there is no data, or None if there is data everywhere."""
    pixels = raster.read(window)
    gaps = [] if (masked := raster.masked(window)) is None else [masked]
    if raster.alpha:
        gaps.append(pixels[..., -1] == 0)
        pixels = pixels[..., :-1]
    if raster.dtype.kind == "f":
        gaps.append(~np.isfinite(pixels).all(2))
    if raster.nodata is not None:
        equal = pixels == raster.nodata
        # One band of a real pixel is often 0 or saturated. It is never -9999.
        gaps.append(equal.all(2) if raster.nodata in (0, 255) else equal.any(2))
    if raster.palette is not None:
        pixels = channels(raster.palette).astype(np.uint8)[pixels[..., 0]]
    missing = np.logical_or.reduce(gaps) if gaps else None
    return pixels, missing if missing is not None and missing.any() else None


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
    pixels, missing = read_image(raster, window)
    if bands.count == 1 and pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    try:
        positions = band_positions(pixels.shape[2], raster.band_names, value_type(raster), bands)
    except ValueError as error:
        raise FileError(raster.path, str(error)) from None
    if positions != list(range(pixels.shape[2])):
        pixels = pixels[..., positions]
    if missing is not None:
        pixels = np.where(missing[..., None], np.float32("nan"), pixels)
    return np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32)


def missing_in(pixels: np.ndarray) -> np.ndarray | None:
    """Where the result of `read_pixels` has no data."""
    return None if pixels.dtype == np.uint8 else np.isnan(pixels[..., 0])


def from_side_files(image: Raster) -> str:
    """What files beside an image can change about its pixels, as text for a hash."""
    mask = mask_side_file(image.path)
    return json.dumps([image.nodata, image.band_names, digest(mask) if mask.is_file() else None], default=float)
