"""Writing rasters window by window: masks in the labels' own encoding, and confidence."""

import errno
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maskwright.rasters.raster import Raster, gdal
from maskwright.schema.classes import IGNORE, Classes, channels, code_of
from maskwright.schema.window import Window
from maskwright.support.files import atomic

Strips = Iterable[tuple[Window, np.ndarray]]
Write = Callable[[Window, np.ndarray], None]
_MOST_PNG_PIXELS = 64_000_000
"""A PNG is held whole until it is written."""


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


@contextmanager
def atomic_raster(path: Path) -> Iterator[Path]:
    """Like `atomic`. A side file that GDAL writes moves along, and an earlier raster's pyramids and statistics go."""
    with atomic(path, durable=False) as temporary:
        side = Path(f"{temporary}.aux.xml")
        try:
            yield temporary
            for suffix in (".aux.xml", ".ovr", ".msk"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            if side.exists():
                side.replace(f"{path}.aux.xml")
        finally:
            side.unlink(missing_ok=True)


@contextmanager
def raster_writer(path: Path, image: Raster, blank: np.ndarray, palette: np.ndarray | None = None) -> Iterator[Write]:
    """Yield `write(window, values)` for a raster like `image`. A failure leaves nothing at `path`.

    `blank` is one pixel of no data, [1, 1] or [1, 1, 3], and gives the type.
    """
    with atomic_raster(path) as temporary:
        if path.suffix == ".tif":
            with _tiff_writer(temporary, image, np.atleast_3d(blank), palette) as write:
                yield write
            return
        whole = np.full((image.height, image.width, *blank.shape[2:]), blank)
        yield lambda window, values: whole.__setitem__(window.slices, values)
        picture = Image.fromarray(whole)
        if palette is not None and picture.mode == "L":
            picture.putpalette(palette.tobytes())
        picture.save(temporary, "PNG", compress_level=3)


@contextmanager
def mask_writer(path: Path, image: Raster, classes: Classes) -> Iterator[Write]:
    """Yield `write(window, class indices)`."""
    blank = _blank(classes)
    mapped = blank.ndim == 2 and blank.dtype.kind == "u" and (classes.palette or path.suffix == ".tif")
    with raster_writer(path, image, blank, _palette(classes, blank.dtype) if mapped else None) as write:
        yield lambda window, indices: write(window, classes.to_values(indices))


def write_mask(path: Path, strips: Strips, image: Raster, classes: Classes) -> None:
    with mask_writer(path, image, classes) as write:
        for window, indices in strips:
            write(window, indices)


def _palette(classes: Classes, dtype: np.dtype) -> np.ndarray:
    colors = np.zeros(np.iinfo(dtype).max + 1, np.int64)
    colors[code_of(classes.void)] = 0xE0E0C0
    for item in classes.items:
        colors[code_of(item.value)] = code_of(item.color)
    return channels(colors).astype(np.uint8)


@contextmanager
def _tiff_writer(path: Path, image: Raster, blank: np.ndarray, palette: np.ndarray | None) -> Iterator[Write]:
    place = {key: value for key, value in vars(image.geo).items() if value is not None} if image.geo else {}
    written: list[tuple[Any, int]] = []

    def write(window: Window, values: np.ndarray) -> None:
        bands = np.ascontiguousarray(np.atleast_3d(values).transpose(2, 0, 1))
        written.append((tuple((part.start, part.stop) for part in window.slices), zlib.crc32(bands.data)))
        file.write(bands, window=written[-1][0])

    with gdal() as rasterio:
        if "gcps" in place:
            place.setdefault("crs", rasterio.crs.CRS())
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
    try:
        with file:
            if palette is not None:
                file.write_colormap(1, dict(enumerate(map(tuple, palette.tolist()))))
            yield write
        # GDAL writes its last blocks on closing, and only logs it if that fails.
        with gdal() as rasterio:
            file = rasterio.open(path.absolute(), driver="GTiff")
        with file:
            sound = all(zlib.crc32(file.read(window=window).data) == checksum for window, checksum in written)
    except rasterio.errors.RasterioError:
        sound = False
    if not sound:
        raise OSError(errno.EIO, "A TIFF could not be written whole", str(path.parent))
