"""Writing rasters window by window: masks in the labels' own encoding, and confidence."""

import errno
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from maskwright.io.codes import to_values
from maskwright.io.colors import own_colors, palette
from maskwright.io.gdal import (
    PLACED_BY_WORLD_FILES,
    aux_file,
    gdal,
    window_ranges,
    world_suffixes,
    write_class_names,
    write_place,
)
from maskwright.io.marks import png_info
from maskwright.io.pyramid import Level
from maskwright.io.raster import Raster
from maskwright.io.volume import VolumeRaster
from maskwright.schema.classes import IGNORE, Classes, code_of
from maskwright.schema.window import Window
from maskwright.support.files import atomic, reachable, remove

Parts = Iterable[tuple[Window, np.ndarray]]
Write = Callable[[Window, np.ndarray], None]
_MAX_PNG_PIXELS = 64_000_000
"""A PNG is held whole until it is written."""
_PNG_COMPRESSION = 3
_VOID_COLOR = (224, 224, 192)
"""As in Pascal VOC."""


def _blank(classes: Classes) -> np.ndarray:
    """One pixel without a label, as a mask stores it."""
    return to_values(classes, np.full((1, 1), IGNORE))


def mask_suffix(image: Raster, classes: Classes) -> str:
    """PNG, unless it cannot store the position on the map, the values or the size. A volume keeps its format."""
    if isinstance(image, VolumeRaster):
        return image.file.mask_suffix
    if isinstance(image, Level):  # A label image has no colours.
        return ".ome.zarr" if image.format == "Zarr" and classes.reading != "color" else ".ome.tif"
    values_fit = _blank(classes).dtype != np.int32
    size_fits = image.height * image.width <= _MAX_PNG_PIXELS
    place_fits = image.geo is None or image.format in ("PNG", "JPEG")  # Those have world files.
    return ".png" if place_fits and values_fit and size_fits else ".tif"


def assemble(parts: Parts, image: Raster) -> np.ndarray:
    indices = np.full((image.height, image.width), IGNORE, np.int16)
    for window, part in parts:
        indices[window.slices] = part
    return indices


@contextmanager
def atomic_raster(path: Path) -> Iterator[Path]:
    """Like `atomic`. Side files move along, and an earlier raster's pyramids and statistics go."""
    with atomic(path, durable=False) as temporary:
        moves = {aux_file(temporary): aux_file(path)}
        if path.suffix in PLACED_BY_WORLD_FILES:
            world_suffix = world_suffixes(path.suffix)[0]
            moves[temporary.with_suffix(world_suffix)] = path.with_suffix(world_suffix)
        try:
            yield temporary
            for earlier in filter(os.path.exists, [*moves.values(), Path(f"{path}.ovr"), Path(f"{path}.msk")]):
                os.unlink(earlier)
            if temporary.is_dir():  # A Zarr
                remove(path)
            for side_file in filter(os.path.exists, moves):
                side_file.replace(moves[side_file])
        finally:
            for side_file in filter(os.path.exists, moves):
                side_file.unlink()


@contextmanager
def raster_writer(
    path: Path, image: Raster, blank: np.ndarray, *, tiled: bool = True, mark: str = ""
) -> Iterator[Write]:
    """Yield `write(window, values)` for a raster like `image`. A failure leaves nothing at `path`.

    `blank` is one pixel of no data, [1, 1] or [1, 1, 3], and gives the type. ImageJ opens no TIFF that is `tiled`.
    """
    with atomic_raster(path) as temporary, _format_writer(temporary, image, blank, None, mark, tiled=tiled) as write:
        yield write


@contextmanager
def mask_writer(path: Path, image: Raster, classes: Classes, *, named: bool = True, mark: str = "") -> Iterator[Write]:
    """Yield `write(window, class indices)`. A map that is `named` gets a file with its classes' names."""
    blank, colors = _blank(classes), palette(classes)
    table = None
    if blank.ndim == 2 and blank.dtype.kind == "u":
        if path.suffix == ".tif" and (image.geo or not classes.palette):
            table = _color_table(classes, colors[:, :3], blank.dtype)
        elif classes.palette:  # That of the labels is part of their encoding.
            table = _color_table(classes, own_colors(classes), blank.dtype)
    with atomic_raster(path) as temporary:
        with _format_writer(temporary, image, blank, table, mark) as write:
            yield lambda window, indices: write(window, to_values(classes, indices))
        if named and image.geo and blank.ndim == 2:
            write_class_names(temporary, classes, colors)


def write_mask(path: Path, parts: Parts, image: Raster, classes: Classes, mark: str = "") -> None:
    with mask_writer(path, image, classes, named=False, mark=mark) as write:
        for window, indices in parts:
            write(window, indices)


def _color_table(classes: Classes, colors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    table = np.zeros((np.iinfo(dtype).max + 1, 3), np.uint8)
    table[code_of(classes.void)] = _VOID_COLOR
    table[[code_of(item.value) for item in classes.items]] = colors
    return table


def _format_writer(
    path: Path, image: Raster, blank: np.ndarray, table: np.ndarray | None, mark: str, *, tiled: bool = True
) -> AbstractContextManager[Write]:
    if path.suffix == ".tif" and not isinstance(image, VolumeRaster):
        return _tiff_writer(path, image, blank, table, mark, tiled)
    return _whole_writer(path, image, blank, table, mark)


@contextmanager
def _whole_writer(path: Path, image: Raster, blank: np.ndarray, table: np.ndarray | None, mark: str) -> Iterator[Write]:
    """For a PNG or a volume. A volume gets no mark, since its editors may keep the header."""
    whole = np.full((image.height, image.width, *blank.shape[2:]), blank)

    def write(window: Window, values: np.ndarray) -> None:
        whole[window.slices] = values

    yield write
    if isinstance(image, VolumeRaster):
        image.write_like(path, whole)
        return
    png = Image.fromarray(whole)
    if table is not None and png.mode == "L":
        png.putpalette(table.tobytes())
    png.save(path, "PNG", compress_level=_PNG_COMPRESSION, pnginfo=png_info(mark))
    write_place(path, image.geo)


class _Written(NamedTuple):
    ranges: tuple[tuple[int, int], ...]
    """Of rows and of columns, as rasterio takes a window."""
    checksum: int


@contextmanager
def _tiff_writer(
    path: Path, image: Raster, blank: np.ndarray, table: np.ndarray | None, mark: str, tiled: bool
) -> Iterator[Write]:
    with gdal() as rasterio:
        file = rasterio.open(reachable(path), "w", tiled=tiled, **_tiff_profile(image, blank))
    written: list[_Written] = []

    def write(window: Window, values: np.ndarray) -> None:
        bands = np.ascontiguousarray(np.atleast_3d(values).transpose(2, 0, 1))
        ranges = window_ranges(window)
        written.append(_Written(ranges, zlib.crc32(bands.data)))
        file.write(bands, window=ranges)

    try:
        with file:
            if mark:
                file.update_tags(TIFFTAG_SOFTWARE=mark)
            if table is not None:
                file.write_colormap(1, dict(enumerate(map(tuple, table.tolist()))))
            yield write
        is_whole = _reads_back(path, written)
    except rasterio.errors.RasterioError:
        is_whole = False
    if not is_whole:
        raise OSError(errno.EIO, "A TIFF could not be written whole")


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
