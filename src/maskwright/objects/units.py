"""Measures in real units, by the names of their columns in a table."""

from typing import NamedTuple

import numpy as np

from maskwright.objects.measuring import Measures
from maskwright.rasters.base import Raster
from maskwright.rasters.measuring import on_the_ground
from maskwright.rasters.tiff_stacks import TiffStack
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.volumes.base import MICRON, MICRONS_IN_A_MILLIMETRE

Columns = dict[str, np.ndarray]
GIVEN = "given"
"""The unit of an image's `--spacing`, whichever the user has in mind."""
ON_A_MAP = ("longitude", "latitude")
_OF_IMAGES = ("x", "y", "pixels", "area", "perimeter", "major_axis", "minor_axis", "unit")
_OF_VOLUMES = ("x", "y", "z", "voxels", "volume", "major_axis", "middle_axis", "minor_axis", "unit")


class _Ruler(NamedTuple):
    steps: np.ndarray
    """[..., axes, any]: one pixel along each axis, as a vector in the `unit`."""
    unit: str

    @property
    def products(self) -> np.ndarray:
        return self.steps @ self.steps.swapaxes(-1, -2)

    @property
    def pixel(self) -> np.ndarray:
        """Its area or volume."""
        return np.sqrt(np.linalg.det(self.products))


def in_real_units(measures: Measures, image: Raster) -> Columns:
    return _of_volume(measures, image) if isinstance(image, VolumeRaster) else _of_image(measures, image)


def _of_image(measures: Measures, image: Raster) -> Columns:
    rows, columns = measures.centres.T
    ground = on_the_ground(image, rows + 0.5, columns + 0.5)
    size = image.pixel_size
    if size and (size.unit == GIVEN or not ground):
        ruler = _Ruler(np.diag([size.height, size.width]), size.unit)
    else:
        ruler = _Ruler(ground.steps, "m") if ground else _Ruler(np.eye(2), "pixel")

    squares = np.diagonal(ruler.products, axis1=-2, axis2=-1)
    step_lengths = np.sqrt(np.concatenate([squares, squares.sum(-1, keepdims=True)], -1))
    perimeters = (measures.edge_steps * step_lengths).sum(1)
    found = [columns, rows, measures.pixels, measures.pixels * ruler.pixel, perimeters, *_axes(measures, ruler)]
    table = dict(zip(_OF_IMAGES, [*found, np.full(len(rows), ruler.unit)], strict=True))
    return table | dict(zip(ON_A_MAP, (ground.longitude, ground.latitude), strict=True)) if ground else table


def _of_volume(measures: Measures, image: VolumeRaster) -> Columns:
    if image.is_given_spacing:
        ruler = _Ruler(np.diag(image.spacing), "mm")
    elif not image.is_measured:
        ruler = _Ruler(np.eye(3), "voxel")
    elif isinstance(image.file, TiffStack):
        ruler = _Ruler(np.diag(image.spacing) * MICRONS_IN_A_MILLIMETRE, MICRON)
    else:
        ruler = _Ruler(image.grid.affine[:3, :3].T, "mm")

    slices, rows, columns = image.reorientation.stored_places(measures.centres, image.grid.shape).T
    found = [columns, rows, slices, measures.pixels, measures.pixels * ruler.pixel, *_axes(measures, ruler)]
    return dict(zip(_OF_VOLUMES, [*found, np.full(len(rows), ruler.unit)], strict=True))


def _axes(measures: Measures, ruler: _Ruler) -> np.ndarray:
    """[axes, objects], longest first: of the ellipse or ellipsoid whose points are spread as the object's are."""
    axes = measures.centres.shape[1]
    in_units = ruler.steps.swapaxes(-1, -2) @ measures.spreads @ ruler.steps
    variances = np.linalg.eigvalsh(in_units)[:, ::-1][:, :axes].clip(min=0)
    return 2 * np.sqrt((axes + 2) * variances).T
