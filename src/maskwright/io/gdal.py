"""TIFF and JPEG 2000, which GDAL reads by window, and the world files and `.aux.xml` files beside a raster."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from maskwright.errors import FileError, TooLarge
from maskwright.io.raster import Geo, Positions, Raster, check_limits, distinct_names, naming_errors
from maskwright.schema.classes import Classes, code_of
from maskwright.schema.window import Window
from maskwright.support.files import reachable, write_xml

DRIVERS = {b"II*\0": "GTiff", b"MM\0*": "GTiff", b"II+\0": "GTiff", b"MM\0+": "GTiff", b"\0\0\0\x0cjP": "JP2OpenJPEG"}
_OPENING = threading.Lock()  # Warning filters are shared by all threads.
_MAX_USUAL_BLOCK = 1 << 26
"""In values: 4096 x 4096 pixels of four bands."""
_ALPHA_SAMPLE_SIDE = 512
_MIN_OPAQUE_OR_CLEAR = 0.9
_MIN_OPAQUE_IN_ARRAYS = 0.5
PLACED_BY_WORLD_FILES = (".png", ".jpg", ".jpeg")
"""Formats that cannot store their place on a map themselves."""
_MAX_LISTED_VALUE = 65535
_FIELDS = {"Value": (0, 5), "Class": (2, 2), "Red": (0, 6), "Green": (0, 7), "Blue": (0, 8), "Alpha": (0, 9)}
"""GDAL's numbers for the type and the use of each column of an attribute table."""


@contextmanager
def gdal() -> Iterator[Any]:
    """rasterio, with a small block cache and without its warning about plain images."""
    import rasterio

    if "GDAL_CACHEMAX" not in os.environ:  # The default is a twentieth of the machine's memory, in each process.
        rasterio.env.set_gdal_config("GDAL_CACHEMAX", 64 << 20)
    with _OPENING, warnings.catch_warnings(), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        yield rasterio


def window_transform(transform: Any, window: Window) -> Any:
    """From the pixels of a window to the map, given the transform of the whole raster."""
    a, b, c, d, e, f = transform[:6]
    return type(transform)(a, b, c + a * window.left + b * window.top, d, e, f + d * window.left + e * window.top)


def _address(path: Path, page_offset: int | None) -> Path | str:
    """With the driver named and the path absolute, a file cannot send GDAL to other files or hosts."""
    return reachable(path) if page_offset is None else f"GTIFF_DIR:off:{page_offset}:{reachable(path)}"


def window_ranges(window: Window) -> tuple[tuple[int, int], ...]:
    """Of rows and of columns, as rasterio takes a window."""
    return tuple((span.start, span.stop) for span in window.slices)


def read_page(path: Path, page_offset: int, window: Window | None = None) -> np.ndarray:
    """The stored values [bands, height, width] of the TIFF page that begins at this byte."""
    with naming_errors(path):
        with gdal() as rasterio:
            page = rasterio.open(_address(path, page_offset), driver="GTiff")
        with page:
            _check_blocks(path, page)
            return page.read(window=window and window_ranges(window))


def _check_blocks(path: Path, file: Any) -> None:
    """A strip or a tile is decoded whole, however little of it lies in the image."""
    rows, columns = file.block_shapes[0]
    if rows * columns * file.count > _MAX_USUAL_BLOCK and rows * columns > 2 * file.height * file.width:
        sizes = f"has {file.height}x{file.width} pixels in tiles of {rows}x{columns}, which are decoded whole"
        raise TooLarge(path, f"{sizes}. Save it with tiles of up to 1024x1024.")
    check_limits(path, rows, columns, file.count, np.dtype(file.dtypes[0]).itemsize)


class GdalRaster(Raster):
    """A file's first image, or the TIFF page that begins at the byte `page_offset`."""

    def __init__(self, path: Path, driver: str, page_offset: int | None = None) -> None:
        self.path, self.format = path, driver
        with gdal() as rasterio:
            self._file = file = rasterio.open(_address(path, page_offset), driver=driver)
            try:
                self.has_more_pages = page_offset is None and bool(file.subdatasets)
                self._describe_bands(file)
                self._describe_gaps(file)
                self._describe_colors(file)
                self.geo = _place(file, self.path)
            except BaseException:
                file.close()
                raise

    def _describe_bands(self, file: Any) -> None:
        self.height, self.width, self.bands = file.height, file.width, file.count
        if file.dtypes[0].startswith("complex"):
            raise FileError(self.path, f"contains {file.dtypes[0]} values. Save their amplitude as floats.")
        self.dtype = np.dtype(file.dtypes[0])
        check_limits(self.path, self.height, self.width, self.bands)
        _check_blocks(self.path, file)
        self.lossy = file.compression is not None and file.compression.name == "jpeg"
        self.band_names, self.descriptions = distinct_names(file.descriptions, file.count), file.descriptions
        self.scaling = tuple(zip(file.scales, file.offsets, strict=True))

    def _describe_gaps(self, file: Any) -> None:
        self.nodata = file.nodata
        if len(set(map(repr, file.nodatavals))) > 1:  # As text, NaN equals itself.
            self.band_nodata = tuple(file.nodatavals)
        if _is_foreign(mask_side_file(self.path)):  # GDAL would open it with any driver.
            return
        flags = {flag.name for flag in file.mask_flag_enums[0]}
        self._mask_for_each_band = not flags
        self.has_mask = self._mask_for_each_band or ("per_dataset" in flags and "alpha" not in flags)

    def _describe_colors(self, file: Any) -> None:
        kinds = [kind.name for kind in file.colorinterp]
        self._levels = None
        if kinds[0] == "palette":
            colors = file.colormap(1)
            self.palette = np.array([colors[index][:3] for index in range(len(colors))]) @ [65536, 256, 1]
        if self.palette is not None and sorted(self.palette.tolist()) == [0, 0xFFFFFF]:
            self._levels, self.palette, self.one_bit = (self.palette & 255).astype(np.uint8), None, True
            self.white_is_zero = file.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
        if kinds[-1] == "alpha" and not self.band_names and self.dtype.kind == "u":
            from_array = file.tags().get("TIFFTAG_IMAGEDESCRIPTION", "").startswith('{"shape"')
            self.alpha = self._last_band_is_alpha(from_array=from_array)

    def _last_band_is_alpha(self, *, from_array: bool) -> bool:
        """GDAL and tifffile call the fourth of four bands alpha by default, so only its values can tell.

        In an array that tifffile saved, a band that is mostly 0 is a dark channel or a class's plane.
        """
        side = _ALPHA_SAMPLE_SIDE
        middle = Window(max(self.height // 2 - side // 2, 0), max(self.width // 2 - side // 2, 0), side, side)
        values = self.read(middle)[..., -1]
        opaque = values == np.iinfo(self.dtype).max
        if from_array and opaque.mean() < _MIN_OPAQUE_IN_ARRAYS:
            return False
        return bool((opaque | (values == 0)).mean() > _MIN_OPAQUE_OR_CLEAR)

    def read(self, window: Window | None = None) -> np.ndarray:
        with naming_errors(self.path):
            array = self._file.read(window=window_ranges(window or self.whole))
        array = np.ascontiguousarray(array.transpose(1, 2, 0))
        return array if self._levels is None else self._levels[array]

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        if not self.has_mask:
            return None
        numbers = [1]
        if self._mask_for_each_band and self.palette is None:
            numbers = [position + 1 for position in positions or range(self.bands)]
        with naming_errors(self.path):
            return (self._file.read_masks(numbers, window=window_ranges(window or self.whole)) == 0).any(0)

    def close(self) -> None:
        self._file.close()


def _place(file: Any, path: Path) -> Geo | None:
    points, crs_of_points = file.gcps
    if points:
        return Geo(crs_of_points, gcps=points)
    if not is_usable(file.transform):
        raise FileError(path, "has a geotransform that is not finite, or gives pixels no size. Georeference it again.")
    return Geo(file.crs, file.transform) if file.crs or not file.transform.is_identity else None


def is_usable(transform: Any) -> bool:
    return bool(np.isfinite(transform[:6]).all()) and not transform.is_degenerate


def mask_side_file(path: Path) -> Path:
    """Where GDAL keeps a mask band that is not inside the file."""
    return Path(f"{path}.msk")


def _is_foreign(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    with path.open("rb") as stream:
        return stream.read(4) not in DRIVERS


def aux_file(path: Path) -> Path:
    return Path(f"{path}.aux.xml")


def world_suffixes(suffix: str) -> tuple[str, ...]:
    """Those that GDAL looks for beside an image, the usual one first: `.pgw`, `.pngw` and `.wld` for `.png`."""
    return f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"


def world_file(path: Path) -> Path | None:
    suffix = path.suffix
    start = str(path).removesuffix(suffix)
    for ending in world_suffixes(suffix.lower()):
        for candidate in (start + ending, start + ending.upper()):
            if os.access(candidate, os.F_OK) and os.path.isfile(candidate):  # The first says no much faster.
                return Path(candidate)
    return None


def place_of_image(path: Path, driver: str) -> Geo | None:
    """From its `.aux.xml`, or else its world file. The CRS is that of its `.aux.xml` or its `.prj`."""
    world = world_file(path) if path.suffix.lower() in PLACED_BY_WORLD_FILES else None
    if world is None and not os.access(f"{path}.aux.xml", os.F_OK):
        return None
    with gdal() as rasterio, rasterio.open(reachable(path), driver=driver) as file:
        crs, transform = file.crs, file.transform
        if world is None and (file.gcps[0] or transform.is_identity or not is_usable(transform)):
            geo = _place(file, path)
            return geo if geo and geo.transform != transform.identity() else None  # It may hold only statistics.
    if world and (transform.is_identity or not is_usable(transform)):
        raise FileError(world, "is no world file, which has six lines of one finite number each. Fix it, or remove it.")
    projection = path.with_suffix(".prj")
    if not crs and projection.is_file():
        with naming_errors(projection):
            crs = rasterio.CRS.from_wkt(projection.read_text("utf-8-sig"))
    return Geo(crs or None, transform)


def write_place(path: Path, geo: Geo | None, stride: int = 1) -> None:
    """For a PNG or a JPEG that shows every `stride`-th pixel of a raster with this place."""
    if geo and geo.gcps:
        points = ElementTree.Element("GCPList", Projection=geo.crs.to_wkt() if geo.crs else "")
        for one in geo.gcps:
            place = {"Id": one.id, "Pixel": one.col / stride, "Line": one.row / stride, "X": one.x, "Y": one.y}
            ElementTree.SubElement(points, "GCP", {key: str(value) for key, value in place.items()})
        _add_to_aux_file(path, points)
    if geo is None or not geo.transform:
        return
    a, b, c, d, e, f = geo.transform[:6]
    a, b, d, e = (stride * step for step in (a, b, d, e))
    lines = a, d, b, e, c + (a + b) / 2, f + (d + e) / 2  # It gives the centre of the first pixel.
    path.with_suffix(world_suffixes(path.suffix)[0]).write_text("".join(f"{line!r}\n" for line in lines), "ascii")
    if geo.crs:
        _add_to_aux_file(path, _element("SRS", geo.crs.to_wkt()))


def write_class_names(path: Path, classes: Classes, colors: np.ndarray) -> None:
    """As category names and as an attribute table, for a mask of one band."""
    values = [code_of(item.value) for item in classes.items]
    band = ElementTree.Element("PAMRasterBand", band="1")
    if min(values) >= 0 and max(values) <= _MAX_LISTED_VALUE:
        names = dict(zip(values, classes.names, strict=True))
        band.append(_list("CategoryNames", "Category", [names.get(value, "") for value in range(max(values) + 1)]))

    table = ElementTree.SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
    for index, (name, (kind, use)) in enumerate(_FIELDS.items()):
        field = ElementTree.SubElement(table, "FieldDefn", index=str(index))
        field.extend([_element("Name", name), _element("Type", kind), _element("Usage", use)])
    for index, (value, name, color) in enumerate(zip(values, classes.names, colors.tolist(), strict=True)):
        table.append(_list("Row", "F", [value, name, *color]))
        table[-1].set("index", str(index))
    _add_to_aux_file(path, band)


def _element(tag: str, content: object) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    element.text = str(content)
    return element


def _list(tag: str, tag_of_items: str, items: Sequence[object]) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    element.extend(_element(tag_of_items, item) for item in items)
    return element


def _add_to_aux_file(path: Path, element: ElementTree.Element) -> None:
    """One that is there was written just now, by GDAL or by us."""
    aux = aux_file(path)
    root = ElementTree.parse(aux).getroot() if aux.exists() else ElementTree.Element("PAMDataset")
    root.append(element)
    write_xml(aux, root)
