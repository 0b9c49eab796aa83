"""A TIFF whose pages are slices, as microscopes and ImageJ write them."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import TiffFile

from maskwright.rasters.base import PixelSize
from maskwright.rasters.gdal_files import read_page
from maskwright.rasters.tiff_layout import Layout, open_tiff_file, tifffile_decodes
from maskwright.schema.volume import Spacing
from maskwright.volumes.base import MICRON, MICRONS_IN_A_MILLIMETRE, MILLIMETRES, Grid, Volume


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
