"""An image's statistics and thumbnail, gathered block by block."""

import math

import cv2
import numpy as np

from maskwright.datasets.scan.facts import ImageFacts
from maskwright.rasters.base import Raster
from maskwright.rasters.gaps import non_values
from maskwright.rasters.images import band_count, value_type
from maskwright.rasters.placement import footprint_of
from maskwright.rasters.ranges import band_ranges, on_grid
from maskwright.rasters.scaling import scaling_of
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.window import Window

_THUMBNAIL_SIDE = 32


class ImageStatistics:
    def __init__(self, image: Raster) -> None:
        self._image = image
        self._on_grid = on_grid(image.whole.area)
        self._grid_values: list[np.ndarray] = []
        self._missing = 0
        self._thumbnail = np.zeros((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), np.float32)

    def add(self, window: Window, pixels: np.ndarray, missing: np.ndarray | None) -> None:
        """What `read_image` gave. A band that was not chosen can lack data where nothing is `missing`."""
        grid = pixels[self._on_grid].astype(np.float64)
        gaps = non_values(self._image, pixels) if self._image.palette is None else None
        if gaps is not None and gaps.any():
            grid[gaps[self._on_grid]] = np.nan
            pixels = np.where(gaps, 0, pixels)
        if missing is not None:
            self._missing += int(missing.sum())
            grid = grid[~missing[self._on_grid]]
            pixels = np.where(missing[..., None], 0, pixels)
        self._grid_values.append(grid.reshape(-1, pixels.shape[2]))

        rows = _in_thumbnail(window.slices[0], self._image.height)
        columns = _in_thumbnail(window.slices[1], self._image.width)
        self._thumbnail[rows, columns] = _shrink(pixels, rows.stop - rows.start, columns.stop - columns.start)

    def facts(self) -> ImageFacts:
        image = self._image
        if isinstance(image, VolumeRaster):
            self._thumbnail = _shrink(np.nan_to_num(_middle_slice(image)), _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
        return ImageFacts(
            height=image.height,
            width=image.width,
            bands=band_count(image),
            band_names=image.band_names,
            dtype=value_type(image),
            turned=image.orientation != 1,
            alpha=image.alpha,
            missing=self._missing,
            moments=_moments(np.concatenate(self._grid_values)),
            thumbnail=_standardised(self._thumbnail).astype(np.float16),
            scaling=scaling_of(image),
            footprint=footprint_of(image),
        )


def _middle_slice(image: VolumeRaster) -> np.ndarray:
    """Across the shortest side. A mean of all slices would look alike for any two patients."""
    axis = int(np.argmin(image.grid.shape))
    return np.moveaxis(image.voxels, axis, 0)[image.grid.shape[axis] // 2]


def _in_thumbnail(span: slice, length: int) -> slice:
    return slice(span.start * _THUMBNAIL_SIDE // length, math.ceil(span.stop * _THUMBNAIL_SIDE / length))


def _shrink(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """The mean of the first three bands."""
    pixels = np.ascontiguousarray(pixels[..., :3], np.uint8 if pixels.dtype == np.uint8 else np.float32)
    return np.atleast_3d(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)).mean(2)


def _moments(values: np.ndarray) -> np.ndarray:
    """Of each band's values that are not NaN."""
    valid = ~np.isnan(values)
    counts = valid.sum(0)
    means = np.where(valid, values, 0).sum(0) / counts.clip(min=1)
    variances = (np.where(valid, values - means, 0) ** 2).sum(0) / counts.clip(min=1)
    return np.stack([counts, means, variances, *band_ranges(values)])


def _standardised(thumbnail: np.ndarray) -> np.ndarray:
    """A flat picture stays near zero, so that its rounding errors do not pass for structure."""
    return (thumbnail - thumbnail.mean()) / (thumbnail.std() + 1e-3 * abs(thumbnail.mean()) + 1e-20)
