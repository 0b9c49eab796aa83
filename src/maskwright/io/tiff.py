"""TIFFs of several pages, as one image or one volume. tifffile knows the dialects."""

import logging
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PREDICTOR, TiffFile, TiffPage, TiffPageSeries

from maskwright.errors import FileError
from maskwright.io.gdal import GdalRaster, read_page
from maskwright.io.raster import (
    FIRST_SIDEWAYS,
    ORIENTATION_TAG,
    ArrayRaster,
    PixelSize,
    Raster,
    check_limits,
    distinct_names,
    upright,
    valid_orientation,
)
from maskwright.io.volume import MICRON, MICRONS_IN_A_MILLIMETRE, MILLIMETRES, Grid, Volume, as_raster
from maskwright.schema.volume import Spacing
from maskwright.schema.window import Window
from maskwright.support.memory import is_upload

# It logs each tag that it cannot parse, such as a rounded nodata value. GDAL reads those.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_MIN_UNNAMED_SLICES = 5
"""Fewer pages that do not say what they are could as well be channels."""
_UNNAMED_AXES = ("QYX", "IYX")
_SIDE_FOR_EACH_BAND = 2
"""An array of 512 x 512 x 13 is an image with bands. One of 240 x 240 x 155 is a volume."""
_SLICE_TITLE = re.compile(r"^c:\d+|\.(tiff?|png|jpe?g|czi|nd2|lif|lsm)\b", re.IGNORECASE)
"""ImageJ labels a channel with its number or its source file unless someone names it."""


class Layout(NamedTuple):
    kind: Literal["page", "page for each band", "page for each row", "stack"]
    series: list[TiffPageSeries]
    """Those that contain the image: one, unless each page was written by itself."""
    names: tuple[str | None, ...] = ()

    @property
    def keyframe(self) -> TiffPage:
        return self.series[0].keyframe

    @property
    def offsets(self) -> list[int]:
        """The byte at which each page begins."""
        return [page.offset for series in self.series for page in series if page is not None]


def open_tiff_file(path: Path) -> TiffFile:
    """OME's metadata can name other files, and those stay closed."""
    return TiffFile(path, _multifile=False)


def tifffile_decodes(page: TiffPage) -> bool:
    """For other compressions it needs imagecodecs, so GDAL decodes them.

    GDAL is far slower on many small pages. But it inflates no strip past its stated size, so it takes uploads.
    """
    is_quick = page.compression in (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE) and not is_upload()
    return (is_quick or page.compression == COMPRESSION.NONE) and page.predictor == PREDICTOR.NONE


def find_layout(tiff: TiffFile, path: Path, *, pages_as_bands: bool) -> Layout:
    """Raises FileError unless the file contains one image or one stack."""
    if _lost_pages(tiff):
        raise FileError(path, "is cut short: it points to a page beyond its end. Copy or export it again.")
    images = _full_images(tiff)
    if len(images) > 1:
        if pages_as_bands and not tiff.is_ome and _are_plain_planes(images):
            return Layout("page for each band", images)
        if len(images) >= _MIN_UNNAMED_SLICES and not tiff.is_ome and _are_plain_planes(images):
            return Layout("stack", images)
        raise _unexplained_pages(path, sum(map(len, images)))
    (series,) = images
    # A slice that was cut from a stack often keeps the stack's description, so the pages are counted.
    is_one_page = len(series) == 1 or len(tiff.pages) == 1
    if is_one_page and not series.is_truncated and series.keyframe.imagedepth == 1:
        return Layout("page", images)
    return _layout_by_axes(tiff, series, path, pages_as_bands=pages_as_bands)


def _layout_by_axes(tiff: TiffFile, series: TiffPageSeries, path: Path, *, pages_as_bands: bool) -> Layout:
    """In tifffile's letters: Y and X span the image, C and S are channels, and Q and I have no stated meaning."""
    sizes = [(axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if size > 1]
    frames = dict(sizes).get("T")
    if frames:
        raise FileError(
            path,
            f"is a stack of {frames} frames in time. Save each as a file. "
            "If they are channels or slices, save them as such (in ImageJ: Image > Properties).",
        )
    if any(page is None for page in series):
        raise FileError(path, "has some of its channels in other files, or has lost them. Export it as one file.")

    axes, shape = "".join(axis for axis, _ in sizes), [size for _, size in sizes]
    if axes in ("CYX", "CYXS", "CSYX"):
        return Layout("page for each band", [series], channel_names(tiff, series))
    if axes in _UNNAMED_AXES and pages_as_bands:
        return Layout("page for each row" if shape[2] < min(shape[:2]) else "page for each band", [series])
    if axes in ("YXC", "YXS") or (axes == "QYX" and _SIDE_FOR_EACH_BAND * shape[2] <= min(shape[:2])):
        return Layout("page for each row", [series])
    is_unnamed_stack = axes.removesuffix("S") in _UNNAMED_AXES and shape[0] >= _MIN_UNNAMED_SLICES
    if is_unnamed_stack or axes.replace("C", "").replace("S", "") == "ZYX":
        return Layout("stack", [series])
    raise _unexplained_pages(path, series.size // series.keyframe.size)


def _lost_pages(tiff: TiffFile) -> bool:
    """Each page ends with the place of the next, and the last with 0."""
    link_at = tiff.pages.next_page_offset
    if link_at is None:
        return False
    tiff.filehandle.seek(link_at)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    return int.from_bytes(link, "little" if tiff.byteorder == "<" else "big") >= tiff.filehandle.size


def _unexplained_pages(path: Path, pages: int) -> FileError:
    return FileError(
        path,
        f"contains {pages} pages, and does not say whether they are channels or slices. Save each as a file, or say it "
        "(in ImageJ: Image > Properties; in tifffile: metadata={'axes': 'CYX'}, or 'ZYX').",
    )


def _full_images(tiff: TiffFile) -> list[TiffPageSeries]:
    """Without mask bands, thumbnails and the levels of a pyramid: pages that say so, or are at most half as large."""
    images = [series for series in tiff.series if not series.keyframe.is_mask]
    full_side = max(map(_longer_side, images))

    def is_reduced(series: TiffPageSeries) -> bool:
        side = _longer_side(series)
        return side < full_side and (series.keyframe.is_reduced or side <= math.ceil(full_side / 2))

    return [series for series in images if not is_reduced(series)]


def _longer_side(series: TiffPageSeries) -> int:
    return max(series.keyframe.imagelength, series.keyframe.imagewidth)


def _are_plain_planes(images: list[TiffPageSeries]) -> bool:
    forms = {(series.shape, series.dtype) for series in images}
    return len(forms) == 1 and images[0].axes == "YX"


def channel_names(tiff: TiffFile, series: TiffPageSeries) -> tuple[str | None, ...]:
    if series.kind == "ome":
        width = str(series.keyframe.imagewidth)
        pixels = ElementTree.fromstring(tiff.ome_metadata or "").find(f".//{{*}}Pixels[@SizeX='{width}']")
        return () if pixels is None else tuple(channel.get("Name") for channel in pixels.findall("{*}Channel"))
    labels = (tiff.imagej_metadata or {}).get("Labels", ())
    titles = [str(label).partition("\n")[0].strip() for label in labels]
    return tuple(None if _SLICE_TITLE.search(title) else title for title in titles)


class TiffStack(Volume):
    def __init__(self, tiff: TiffFile, layout: Layout, path: Path) -> None:
        self.path, self.mask_suffix = path, path.suffix
        series, page = layout.series[0], layout.keyframe
        self._is_ome = tiff.is_ome
        self._is_one_array = len(layout.series) == 1 and tifffile_decodes(page)
        self._offsets = [] if self._is_one_array else layout.offsets
        sizes = dict(zip(series.axes, series.shape, strict=True))
        self._axes = {axis: size for axis, size in sizes.items() if size > 1 or axis in "YX"}
        if len(layout.series) > 1:
            self._axes = {"Z": len(layout.series)} | self._axes
        (self._depth_axis,) = (axis for axis in self._axes if axis not in "CSYX")
        self.bands = sizes.get("C", 1) * sizes.get("S", 1)
        self.grid = Grid.unplaced((self._axes[self._depth_axis], page.imagelength, page.imagewidth), _spacing(tiff))
        self.check()

    def load(self) -> np.ndarray:
        axes = list(self._axes)
        if self._is_one_array:
            with open_tiff_file(self.path) as tiff:
                values = max(tiff.series, key=lambda series: series.size).asarray(maxworkers=1)
        else:
            values = np.stack([read_page(self.path, offset) for offset in self._offsets])
            axes.sort(key=lambda axis: (axis in "YX", axis == "S"))  # GDAL gives a page's samples before its rows.
        values = values.reshape([self._axes[axis] for axis in axes])
        in_order = np.moveaxis(values, [axes.index(axis) for axis in (self._depth_axis, "Y", "X")], range(3))
        return in_order.reshape(*self.grid.shape, self.bands)

    def write_like(self, path: Path, values: np.ndarray) -> None:
        """As OME if the stack is that, or if ImageJ's own form cannot store the type."""
        is_ome = self._is_ome or values.dtype not in (np.uint8, np.uint16)
        metadata: dict[str, Any] = {"axes": "ZYXS"[: values.ndim]}
        resolution = None
        if self.grid.is_measured:
            depth, height, width = (side * MICRONS_IN_A_MILLIMETRE for side in self.grid.spacing)
            if is_ome:
                metadata |= {"PhysicalSizeZ": depth, "PhysicalSizeY": height, "PhysicalSizeX": width}
            else:
                metadata |= {"spacing": depth, "unit": "micron"}
                resolution = (1 / width, 1 / height)
        tifffile.imwrite(
            path,
            values,
            ome=is_ome,
            imagej=not is_ome,
            photometric="rgb" if values.ndim == 4 else "minisblack",
            compression="zlib",
            resolution=resolution,
            metadata=metadata,
        )


def _spacing(tiff: TiffFile) -> Spacing | None:
    """None unless the file gives all three sides, in a unit."""
    sides = _ome_sides(tiff) if tiff.is_ome else _imagej_sides(tiff)
    if min(sides) <= 0:
        return None
    depth, height, width = sides
    return depth, height, width


def stated_pixel_size(tiff: TiffFile) -> PixelSize | None:
    """Of a single image from ImageJ or OME. A plain TIFF's resolution is that of printing it."""
    with suppress(ElementTree.ParseError, ValueError):
        _, height, width = _ome_sides(tiff) if tiff.is_ome else _imagej_sides(tiff)
        if min(height, width) > 0:
            return PixelSize(height * MICRONS_IN_A_MILLIMETRE, width * MICRONS_IN_A_MILLIMETRE, MICRON)
    return None


def _ome_sides(tiff: TiffFile) -> list[float]:
    pixels = ElementTree.fromstring(tiff.ome_metadata or "").find(".//{*}Pixels")
    stated = {} if pixels is None else pixels.attrib
    units = [MILLIMETRES.get(stated.get(f"PhysicalSize{axis}Unit", "µm").lower(), 0) for axis in "ZYX"]
    return [float(stated.get(f"PhysicalSize{axis}", 0)) * unit for axis, unit in zip("ZYX", units, strict=True)]


def _imagej_sides(tiff: TiffFile) -> list[float]:
    """ImageJ leaves out a spacing of 1, and the unit of an axis that has the same as the columns."""
    stated = tiff.imagej_metadata or {}
    across, down = tiff.pages.first.resolution
    sides = (abs(float(stated.get("spacing", 1))), 1 / down if down else 0, 1 / across if across else 0)
    names = (str(stated.get(key, stated.get("unit"))).lower() for key in ("zunit", "yunit", "unit"))
    return [side * MILLIMETRES.get(name, 0) for side, name in zip(sides, names, strict=True)]


def open_tiff(first_page: GdalRaster, *, pages_as_bands: bool) -> Raster:
    """The file's image, upright. The caller closes `first_page`, unless that is the image."""
    path = first_page.path
    with open_tiff_file(path) as tiff:
        layout = find_layout(tiff, path, pages_as_bands=pages_as_bands)
        if layout.kind == "stack":
            return as_raster(TiffStack(tiff, layout, path))
        orientation = valid_orientation(layout.keyframe.tags.valueof(ORIENTATION_TAG))
        image: Raster
        if layout.kind != "page":
            image = _from_pages(tiff, layout, path)
        elif layout.keyframe.offset == tiff.pages.first.offset:
            image = first_page
        else:
            image = GdalRaster(path, "GTiff", layout.keyframe.offset)
        image.pixel_size = stated_pixel_size(tiff)
    return image if orientation == 1 or image.geo else _made_upright(image, orientation)


def _from_pages(tiff: TiffFile, layout: Layout, path: Path) -> Raster:
    """Channels contain measurements, so a page's colour table and its idea of white play no part."""
    with GdalRaster(path, "GTiff", layout.offsets[0]) as page:
        mapped = _mapped(tiff, layout, path)
        image: Raster
        if layout.kind == "page for each row":
            image = ArrayRaster(_decoded_rows(layout, page) if mapped is None else mapped, path)
        elif mapped is None:
            image = _Pages(page, layout.offsets)
        else:
            image = ArrayRaster(mapped.transpose(1, 2, 0), path)
    image.format, image.lossy, image.nodata, image.geo = page.format, page.lossy, page.nodata, page.geo
    image.band_names, image.descriptions = distinct_names(layout.names, image.bands), layout.names
    return image


def _mapped(tiff: TiffFile, layout: Layout, path: Path) -> np.ndarray | None:
    """The pages [page, row, column], if their values lie in the file as those of one array do."""
    series, keyframe = layout.series[0], layout.keyframe
    if len(layout.series) > 1 or series.dataoffset is None or keyframe.samplesperpixel > 1:
        return None
    values = np.memmap(path, series.dtype.newbyteorder(tiff.byteorder), "r", series.dataoffset, series.size)
    return values.reshape(-1, keyframe.imagelength, keyframe.imagewidth)


def _decoded_rows(layout: Layout, page: Raster) -> np.ndarray:
    offsets, keyframe = layout.offsets, layout.keyframe
    shape = (len(offsets), page.height, page.width)
    check_limits(page.path, *shape, page.width * page.dtype.itemsize)
    if tifffile_decodes(keyframe):
        return layout.series[0].asarray(maxworkers=1).reshape(shape)
    rows = np.concatenate([read_page(page.path, offset) for offset in offsets])
    return rows.astype(bool) if page.one_bit else rows


class _Pages(Raster):
    """Pages like `page` as bands. Each is open only while it is read, because there can be hundreds."""

    def __init__(self, page: Raster, offsets: list[int]) -> None:
        self.path, self.dtype, self.one_bit = page.path, page.dtype, page.one_bit
        self.height, self.width, self.bands = page.height, page.width, page.bands * len(offsets)
        check_limits(self.path, self.height, self.width, self.bands)
        self._offsets = offsets

    def read(self, window: Window | None = None) -> np.ndarray:
        planes = np.concatenate([read_page(self.path, offset, window) for offset in self._offsets])
        array = np.ascontiguousarray(planes.transpose(1, 2, 0))
        return array * np.uint8(255) if self.one_bit else array


def _made_upright(stored: Raster, orientation: int) -> Raster:
    with stored:
        check_limits(stored.path, stored.height, stored.width, stored.bands, stored.bands * stored.dtype.itemsize)
        array, hidden = stored.read(), stored.masked()
    reoriented = ArrayRaster(
        upright(array, orientation), stored.path, None if hidden is None else upright(hidden, orientation)
    )
    reoriented.describe_as(stored)
    reoriented.orientation = orientation
    size = stored.pixel_size
    if size and orientation >= FIRST_SIDEWAYS:
        reoriented.pixel_size = size._replace(height=size.width, width=size.height)
    return reoriented
