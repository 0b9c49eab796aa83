"""Opening a TIFF as one image or one volume, however its pages store it."""

from pathlib import Path

import numpy as np
from tifffile import TiffFile

from maskwright.rasters.base import (
    FIRST_SIDEWAYS,
    ORIENTATION_TAG,
    ArrayRaster,
    Raster,
    check_limits,
    distinct_names,
    upright,
    valid_orientation,
)
from maskwright.rasters.gdal_files import GdalRaster, read_page
from maskwright.rasters.tiff_layout import Layout, find_layout, open_tiff_file, tifffile_decodes
from maskwright.rasters.tiff_stacks import TiffStack, stated_pixel_size
from maskwright.rasters.volume_rasters import as_raster
from maskwright.schema.window import Window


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
    image.band_names = distinct_names(layout.names, image.bands)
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
