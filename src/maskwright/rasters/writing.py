"""Writing rasters window by window: masks in the labels' own encoding, and confidence."""

import errno
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from maskwright.rasters.raster import Raster, gdal
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.classes import IGNORE, Classes, channels, code_of
from maskwright.schema.window import Window
from maskwright.support.files import atomic
from maskwright.support.names import reachable

Parts = Iterable[tuple[Window, np.ndarray]]
Write = Callable[[Window, np.ndarray], None]
_MOST_PNG_PIXELS = 64_000_000
"""A PNG is held whole until it is written."""
_PNG_COMPRESSION = 3
_VOID_COLOR = 0xE0E0C0
"""As in Pascal VOC."""


def _blank(classes: Classes) -> np.ndarray:
    """One pixel without a label, as a mask holds it."""
    return classes.to_values(np.full((1, 1), IGNORE))


def mask_suffix(image: Raster, classes: Classes) -> str:
    """PNG, unless it cannot hold the position on the map, the values or the size. A volume keeps its format."""
    if isinstance(image, VolumeRaster):
        return image.file.mask_suffix
    values_fit = _blank(classes).dtype != np.int32
    size_fits = image.height * image.width <= _MOST_PNG_PIXELS
    return ".png" if image.geo is None and values_fit and size_fits else ".tif"


def assemble(parts: Parts, image: Raster) -> np.ndarray:
    indices = np.full((image.height, image.width), IGNORE, np.int16)
    for window, part in parts:
        indices[window.slices] = part
    return indices


@contextmanager
def atomic_raster(path: Path) -> Iterator[Path]:
    """Like `atomic`. A side file that GDAL writes moves along, and an earlier raster's pyramids and statistics go."""
    with atomic(path, durable=False) as temporary:
        sidecar = Path(f"{temporary}.aux.xml")
        try:
            yield temporary
            for suffix in (".aux.xml", ".ovr", ".msk"):
                if os.path.exists(f"{path}{suffix}"):
                    os.unlink(f"{path}{suffix}")
            if sidecar.exists():
                sidecar.replace(f"{path}.aux.xml")
        finally:
            sidecar.unlink(missing_ok=True)


@contextmanager
def raster_writer(
    path: Path, image: Raster, blank: np.ndarray, palette: np.ndarray | None = None, *, tiled: bool = True
) -> Iterator[Write]:
    """Yield `write(window, values)` for a raster like `image`. A failure leaves nothing at `path`.

    `blank` is one pixel of no data, [1, 1] or [1, 1, 3], and gives the type. ImageJ opens no TIFF that is `tiled`.
    """
    is_by_window = path.suffix == ".tif" and not isinstance(image, VolumeRaster)
    format_writer = partial(_tiff_writer, tiled=tiled) if is_by_window else _whole_writer
    with atomic_raster(path) as temporary, format_writer(temporary, image, blank, palette) as write:
        yield write


@contextmanager
def mask_writer(path: Path, image: Raster, classes: Classes) -> Iterator[Write]:
    """Yield `write(window, class indices)`."""
    blank = _blank(classes)
    can_have_palette = blank.ndim == 2 and blank.dtype.kind == "u"
    wants_palette = classes.palette or path.suffix == ".tif"
    palette = _palette(classes, blank.dtype) if can_have_palette and wants_palette else None
    with raster_writer(path, image, blank, palette) as write:
        yield lambda window, indices: write(window, classes.to_values(indices))


def write_mask(path: Path, parts: Parts, image: Raster, classes: Classes) -> None:
    with mask_writer(path, image, classes) as write:
        for window, indices in parts:
            write(window, indices)


def _palette(classes: Classes, dtype: np.dtype) -> np.ndarray:
    colors = np.zeros(np.iinfo(dtype).max + 1, np.int64)
    colors[code_of(classes.void)] = _VOID_COLOR
    for item in classes.items:
        colors[code_of(item.value)] = code_of(item.color)
    return channels(colors).astype(np.uint8)


@contextmanager
def _whole_writer(path: Path, image: Raster, blank: np.ndarray, palette: np.ndarray | None) -> Iterator[Write]:
    """For a PNG or a volume."""
    whole = np.full((image.height, image.width, *blank.shape[2:]), blank)

    def write(window: Window, values: np.ndarray) -> None:
        whole[window.slices] = values

    yield write
    if isinstance(image, VolumeRaster):
        image.write_like(path, whole)
        return
    picture = Image.fromarray(whole)
    if palette is not None and picture.mode == "L":
        picture.putpalette(palette.tobytes())
    picture.save(path, "PNG", compress_level=_PNG_COMPRESSION)


class _Written(NamedTuple):
    ranges: tuple[tuple[int, int], ...]
    """Of rows and of columns, as rasterio takes a window."""
    checksum: int


@contextmanager
def _tiff_writer(
    path: Path, image: Raster, blank: np.ndarray, palette: np.ndarray | None, tiled: bool
) -> Iterator[Write]:
    with gdal() as rasterio:
        file = rasterio.open(reachable(path), "w", tiled=tiled, **_tiff_profile(image, blank))
    written: list[_Written] = []

    def write(window: Window, values: np.ndarray) -> None:
        bands = np.ascontiguousarray(np.atleast_3d(values).transpose(2, 0, 1))
        ranges = tuple((part.start, part.stop) for part in window.slices)
        written.append(_Written(ranges, zlib.crc32(bands.data)))
        file.write(bands, window=ranges)

    try:
        with file:
            if palette is not None:
                file.write_colormap(1, dict(enumerate(map(tuple, palette.tolist()))))
            yield write
        is_whole = _reads_back(path, written)
    except rasterio.errors.RasterioError:
        is_whole = False
    if not is_whole:
        raise OSError(errno.EIO, "A TIFF could not be written whole", str(path.parent))


def _tiff_profile(image: Raster, blank: np.ndarray) -> dict[str, Any]:
    from rasterio.crs import CRS

    place = {}
    if image.geo:
        place = {key: value for key, value in vars(image.geo).items() if value is not None}
    if "gcps" in place:
        place.setdefault("crs", CRS())
    band_values = blank.ravel()
    # A TIFF has one no-data value for all of its bands.
    nodata = band_values[0] if (band_values == band_values[0]).all() else None
    return {
        "driver": "GTiff",
        "height": image.height,
        "width": image.width,
        "count": len(band_values),
        "dtype": blank.dtype,
        "nodata": nodata,
        "compress": "deflate",
        "bigtiff": "if_safer",
        **place,
    }


def _reads_back(path: Path, written: Iterable[_Written]) -> bool:
    """GDAL writes its last blocks on closing, and only logs it if that fails."""
    with gdal() as rasterio:
        file = rasterio.open(reachable(path), driver="GTiff")
    with file:
        return all(zlib.crc32(file.read(window=part.ranges).data) == part.checksum for part in written)
