"""Rasters that are made of others: a window of one, and several files as the bands of one."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright.rasters.base import Geo, Positions, Raster, check_limits, distinct_names
from maskwright.rasters.gaps import ALSO_REAL_VALUES, can_lack_data, nodata_of_bands, union
from maskwright.rasters.gdal_files import gdal, window_transform
from maskwright.rasters.images import band_count, colors_of, read_image
from maskwright.rasters.raster import open_raster
from maskwright.rasters.resampling import aligned_to
from maskwright.rasters.scaling import PLAIN
from maskwright.rasters.volume_rasters import VolumeChannels, VolumeRaster
from maskwright.schema.volume import Spacing
from maskwright.schema.window import Window


class Cropped(Raster):
    """A window of a raster, in its own place on the map. Closing it leaves the raster open."""

    def __init__(self, source: Raster, window: Window) -> None:
        self.describe_as(source)
        self.height, self.width = window.height, window.width
        self.geo = source.geo and _moved(source.geo, window)
        self._source, self._window = source, window

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._source.read((window or self.whole).inside(self._window))

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        return self._source.masked((window or self.whole).inside(self._window), positions)


def _moved(geo: Geo, window: Window) -> Geo:
    with gdal() as rasterio:
        if geo.transform:
            return replace(geo, transform=window_transform(geo.transform, window))
        point = rasterio.control.GroundControlPoint
        return replace(geo, gcps=[point(p.row - window.top, p.col - window.left, p.x, p.y, p.z) for p in geo.gcps])


class Stacked(Raster):
    """Files as the bands of one image, in the order given, on the grid of the finest and in a type that fits all.

    `names` has one for each file. A band has no data where its own file has none.
    """

    def __init__(self, parts: Sequence[Raster], names: Sequence[str] = ()) -> None:
        grid = max(parts, key=lambda part: (part.whole.area, part.geo is not None))
        self.path, self.geo, self.parts = parts[0].path, grid.geo, tuple(parts)
        self.height, self.width, self.pixel_size = grid.height, grid.width, grid.pixel_size
        self.bands = sum(map(band_count, parts))
        check_limits(self.path, self.height, self.width, self.bands)
        self._aligned = [aligned_to(part, grid) for part in parts]
        types = {np.dtype(np.uint8) if part.palette is not None else part.dtype for part in parts}
        self.dtype = np.result_type(*sorted(types, key=str))
        self.band_names = distinct_names(_band_names(parts, names), self.bands)
        self.band_nodata = tuple(nodata for part in parts for nodata in _nodata_in_stack(part))
        self.has_mask = any(map(can_lack_data, parts))
        if any(part.scaling for part in parts):
            self.scaling = tuple(scaling for part in parts for scaling in _scaling_in_stack(part))

    def read(self, window: Window | None = None) -> np.ndarray:
        return np.concatenate([colors_of(part, part.read(window)) for part in self._aligned], 2, dtype=self.dtype)

    def masked(self, window: Window | None = None, positions: Positions = None) -> np.ndarray | None:
        chosen = range(self.bands) if positions is None else positions
        gaps = []
        first_band = 0
        for part in self._aligned:
            in_part = [band for band in range(band_count(part)) if first_band + band in chosen]
            first_band += band_count(part)
            if in_part and can_lack_data(part):
                _, missing = read_image(part, window, in_part)
                gaps.append(missing)
        return union(gaps)

    def close(self) -> None:
        for part in self.parts:
            part.close()


def _band_names(parts: Sequence[Raster], names: Sequence[str]) -> list[str]:
    """A file of several bands gives `rgb_1`, `rgb_2` and `rgb_3`."""
    if not names:
        return []
    band_names = []
    for part, name in zip(parts, names, strict=True):
        bands = band_count(part)
        band_names += [name] if bands == 1 else [f"{name}_{number}" for number in range(1, bands + 1)]
    return band_names


def _nodata_in_stack(part: Raster) -> list[float | None]:
    """Only the file itself can say where 0 or 255 is a gap, and which colour a palette's nodata has."""
    if part.palette is not None:
        return [None] * band_count(part)
    return [None if nodata in ALSO_REAL_VALUES else nodata for nodata in nodata_of_bands(part)[: band_count(part)]]


def _scaling_in_stack(part: Raster) -> Sequence[tuple[float, float]]:
    if part.scaling is None or part.palette is not None:
        return [PLAIN] * band_count(part)
    return part.scaling[: band_count(part)]


def open_image(paths: Sequence[Path], names: Sequence[str] = (), spacing: Spacing | None = None) -> Raster:
    """One file as it is, or several as its bands. `names` then has the name of each file's band.

    A volume takes the `spacing` in place of its own.
    """
    with ExitStack() as stack:
        parts = [stack.enter_context(open_raster(path)) for path in paths]
        if len(parts) == 1:
            (image,) = parts
        elif any(isinstance(part, VolumeRaster) for part in parts):
            image = VolumeChannels(parts, names)
        else:
            image = Stacked(parts, names)
        stack.pop_all()
    if spacing and isinstance(image, VolumeRaster):
        image.set_spacing(spacing)
    return image
