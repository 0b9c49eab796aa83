"""Rasters that are made of others: a window of one, and several files as the bands of one."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright.errors import FileError
from maskwright.rasters.images import read_image
from maskwright.rasters.raster import Geo, Raster, gdal, open_raster, window_transform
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

    def masked(self, window: Window | None = None) -> np.ndarray | None:
        return self._source.masked((window or self.whole).inside(self._window))


def _moved(geo: Geo, window: Window) -> Geo:
    with gdal() as rasterio:
        if geo.transform:
            return replace(geo, transform=window_transform(geo.transform, window))
        point = rasterio.control.GroundControlPoint
        return replace(geo, gcps=[point(p.row - window.top, p.col - window.left, p.x, p.y, p.z) for p in geo.gcps])


class Stacked(Raster):
    """Files as the bands of one image, in the order given. It has no data wherever one of them has none."""

    def __init__(self, parts: Sequence[Raster]) -> None:
        first = parts[0]
        for part in parts:
            if part.whole != first.whole:
                raise FileError(part.path, f"is not the size of {first.path.name}, another band. Resample it.")
        self.path, self.geo = first.path, first.geo
        self.height, self.width = first.height, first.width
        self.bands = sum(part.bands - part.alpha for part in parts)
        self.dtype = np.result_type(*(part.dtype for part in parts))
        self._parts = parts

    def read(self, window: Window | None = None) -> np.ndarray:
        return np.concatenate([read_image(part, window)[0] for part in self._parts], 2, dtype=self.dtype)

    def masked(self, window: Window | None = None) -> np.ndarray | None:
        each = (read_image(part, window)[1] for part in self._parts)
        gaps = [gap for gap in each if gap is not None]
        return np.logical_or.reduce(gaps) if gaps else None

    def close(self) -> None:
        for part in self._parts:
            part.close()


def open_image(paths: Sequence[Path]) -> Raster:
    """One file as it is, or several as its bands."""
    if len(paths) == 1:
        return open_raster(paths[0])
    with ExitStack() as stack:
        image = Stacked([stack.enter_context(open_raster(path)) for path in paths])
        stack.pop_all()
    return image
