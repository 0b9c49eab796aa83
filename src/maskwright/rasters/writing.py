"""Writing masks in the labels' own encoding."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from maskwright.files import atomic
from maskwright.rasters.raster import Raster, gdal
from maskwright.schema.classes import IGNORE, Classes, channels, code_of
from maskwright.schema.window import Window

Strips = Iterable[tuple[Window, np.ndarray]]
_MOST_PNG_PIXELS = 200_000_000


def _blank(classes: Classes) -> np.ndarray:
    return classes.to_values(np.full((1, 1), IGNORE))


def mask_suffix(image: Raster, classes: Classes) -> str:
    """PNG, unless it cannot hold the position on the map, the values or the size."""
    fits = image.geo is None and _blank(classes).dtype != np.int32 and image.height * image.width <= _MOST_PNG_PIXELS
    return ".png" if fits else ".tif"


def assemble(strips: Strips, image: Raster) -> np.ndarray:
    indices = np.full((image.height, image.width), IGNORE, np.int16)
    for window, part in strips:
        indices[window.slices] = part
    return indices


def write_mask(path: Path, strips: Strips, image: Raster, classes: Classes) -> None:
    """Write windows of class indices that cover `image`. A failure leaves nothing at `path`."""
    with atomic(path, durable=False) as temporary:
        if path.suffix == ".tif":
            _write_tiff(temporary, strips, image, classes)
            return
        picture = Image.fromarray(classes.to_values(assemble(strips, image)))
        if classes.palette and picture.mode == "L":
            picture.putpalette(_palette(classes).tobytes())
        picture.save(temporary, "PNG", compress_level=3)


def _palette(classes: Classes) -> np.ndarray:
    colors = np.zeros(256, np.int64)
    colors[code_of(classes.void)] = 0xE0E0C0
    for item in classes.items:
        colors[code_of(item.value)] = code_of(item.color)
    return channels(colors).astype(np.uint8)


def _write_tiff(path: Path, strips: Strips, image: Raster, classes: Classes) -> None:
    blank = np.atleast_3d(_blank(classes))
    place = {key: value for key, value in vars(image.geo).items() if value is not None} if image.geo else {}
    with gdal() as rasterio:
        file = rasterio.open(
            path.absolute(),
            "w",
            driver="GTiff",
            height=image.height,
            width=image.width,
            count=blank.shape[2],
            dtype=blank.dtype,
            nodata=blank.flat[0] if (blank == blank.flat[0]).all() else None,
            tiled=True,
            compress="deflate",
            bigtiff="if_safer",
            **place,
        )
    with file:
        if classes.palette and blank.dtype == np.uint8:
            file.write_colormap(1, dict(enumerate(map(tuple, _palette(classes).tolist()))))
        for window, indices in strips:
            values = np.atleast_3d(classes.to_values(indices)).transpose(2, 0, 1)
            file.write(values, window=tuple((part.start, part.stop) for part in window.slices))
