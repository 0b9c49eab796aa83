"""A volume as a model sees it: standardised, resampled, and with the slices' axis first."""

import math
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from maskwright.errors import TooLarge
from maskwright.io.volume import MAX_VALUES, VIEWS, VolumeRaster
from maskwright.schema.volume import NEIGHBOURS, UNIT, Intensities, Shape3, Spacing, VolumeSpec, show_spacing
from maskwright.support.memory import check_upload_size

_MAX_SAMPLED = 1 << 20
_OUTLIER_PERCENT = 0.05
_MAX_DEVIATIONS = 100
"""It must fit float16."""
_COLUMNS_AT_ONCE = 1 << 14
_MAX_UPSAMPLING = 256
"""Times the voxels. PET at 4 mm, for a model at 1 mm, is 64."""
_SMALL_VOLUME = 1 << 24
"""Up to so many voxels, any upsampling is cheap."""


def spacing_of(image: VolumeRaster, spec: VolumeSpec) -> Spacing:
    """What training was told stands in for a header that says nothing, or only 1 x 1 x 1."""
    if spec.given_spacing and not image.is_given_spacing and image.spacing == UNIT:
        return image.reorientation.spacing(spec.given_spacing)
    return misread_spacing(image, spec) or (image.spacing if image.is_measured else spec.assumed_spacing)


def misread_spacing(image: VolumeRaster, spec: VolumeSpec) -> Spacing | None:
    """The wrong one that an earlier version's model learned from files like this, if that is exactly its usual one."""
    if not spec.may_have_itk_spacing or not image.file.itk_spacing or image.is_given_spacing or not image.is_measured:
        return None
    misread = image.reorientation.spacing(image.file.itk_spacing)
    is_usual = np.allclose(sorted(misread), sorted(spec.usual_spacing), rtol=0.01, atol=0)
    return misread if is_usual and not np.allclose(misread, image.spacing, rtol=0.01, atol=0) else None


def check_resampled_size(path: Path, shape: Shape3, spacing: Spacing, spec: VolumeSpec) -> None:
    """A few bytes with a wrong spacing can ask for gigabytes."""
    voxels, bands = math.prod(spec.resampled_shape(shape, spacing)), len(spec.ct)
    if voxels * bands > MAX_VALUES or voxels > max(_SMALL_VOLUME, _MAX_UPSAMPLING * math.prod(shape)):
        sizes = f"has voxels of {show_spacing(spacing)} mm, and would be too large at the model's {show_spacing(spec.spacing)}"
        raise TooLarge(path, f"{sizes}. Crop it or, if its header is wrong, pass --spacing.")
    check_upload_size(path, voxels, bands, "voxels once it is resampled")


def prepare(read: Callable[[int], np.ndarray], shape: Shape3, spacing: Spacing, spec: VolumeSpec) -> np.ndarray:
    """float16 [slices, rows, columns, bands], and 0 where there is no data. `read` gives one slice of the input."""
    slices, rows, columns = spec.resampled_shape(shape, spacing)
    ranges = [ct or _own_range(values) for ct, values in zip(spec.ct, sample_of(read, shape), strict=True)]
    bands = np.empty((len(ranges), shape[0], rows, columns), np.float16)
    for index in range(shape[0]):
        for band, plane in enumerate(np.moveaxis(read(index), 2, 0)):
            bands[band, index] = _resized(_standardised(plane, ranges[band]), rows, columns)
    voxels = np.moveaxis(_with_slices(bands, slices), 0, 3)
    return np.ascontiguousarray(VIEWS[spec.slice_axis(spacing)].apply(voxels))


def prepare_labels(labels: np.ndarray, spacing: Spacing, spec: VolumeSpec) -> np.ndarray:
    slices, rows, columns = labels.shape
    for axis, size in enumerate(spec.resampled_shape((slices, rows, columns), spacing)):
        if size != labels.shape[axis]:
            nearest = (2 * np.arange(size) + 1) * labels.shape[axis] // (2 * size)
            labels = labels.take(nearest, axis)
    return np.ascontiguousarray(VIEWS[spec.slice_axis(spacing)].apply(labels))


def with_neighbours(voxels: np.ndarray, index: int) -> np.ndarray:
    """float32 [rows, columns, channels]: each band of the slice before, this one and the next. The ends repeat."""
    around = np.clip(index + np.arange(NEIGHBOURS) - NEIGHBOURS // 2, 0, len(voxels) - 1)
    return np.moveaxis(voxels[around], 0, 3).reshape(*voxels.shape[1:3], -1).astype(np.float32, order="C")


def sample_of(read: Callable[[int], np.ndarray], shape: Shape3) -> np.ndarray:
    """float64 [bands, voxels], from an even grid."""
    stride = max(1, round((np.prod(shape) / _MAX_SAMPLED) ** (1 / 3)))
    planes = [read(index)[::stride, ::stride].astype(np.float64) for index in range(0, shape[0], stride)]
    return np.stack(planes).reshape(-1, planes[0].shape[2]).T


def _own_range(values: np.ndarray) -> Intensities:
    """Zeros are left out: they are padding, or what was cut away around a brain. So are a few outliers."""
    values = values[np.isfinite(values)]
    nonzero = values[values != 0]
    if len(nonzero) and np.ptp(nonzero):
        values = nonzero
    if not len(values):
        return Intensities(low=0, high=0, mean=0, std=1)
    values = values.clip(*np.percentile(values, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT]))
    mean, std = float(values.mean()), float(values.std()) or 1.0
    return Intensities(low=mean - _MAX_DEVIATIONS * std, high=mean + _MAX_DEVIATIONS * std, mean=mean, std=std)


def _standardised(plane: np.ndarray, within: Intensities) -> np.ndarray:
    values = plane.astype(np.float32, order="C").clip(within.low, within.high)
    return np.nan_to_num((values - within.mean) / within.std, copy=False)


def _resized(plane: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Both grids cover the same extent. Shrinking averages, so that noise does not fold back."""
    if plane.shape == (rows, columns):
        return plane
    shrinks = rows <= plane.shape[0] and columns <= plane.shape[1]
    return cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def _with_slices(bands: np.ndarray, slices: int) -> np.ndarray:
    """[bands, slices, rows, columns], resampled to so many slices."""
    if bands.shape[1] == slices:
        return bands
    flat = bands.reshape(*bands.shape[:2], -1)
    resized = np.empty((len(bands), slices, flat.shape[2]), np.float16)
    for band in range(len(bands)):
        for start in range(0, flat.shape[2], _COLUMNS_AT_ONCE):
            part = flat[band, :, start : start + _COLUMNS_AT_ONCE].astype(np.float32)
            resized[band, :, start : start + _COLUMNS_AT_ONCE] = _resized(part, slices, part.shape[1])
    return resized.reshape(len(bands), slices, *bands.shape[2:])
