"""Each instance's size, place, shape, perimeter and mean values, summed over the strips of a label image."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from maskwright.io.geo import on_the_ground
from maskwright.io.raster import Raster
from maskwright.io.tiff import TiffStack
from maskwright.io.volume import MICRON, MICRONS_IN_A_MILLIMETRE, VolumeRaster
from maskwright.schema.window import Window

_REACH = 2
"""Rows on either side that bear on a pixel's part: its neighbours, and whether those are at the edge."""
_SIDES = ((-1, 0), (1, 0), (0, -1), (0, 1))
_CORNERS = tuple(product((-1, 1), repeat=2))
# A pixel's part of straight and of slanted steps, by its neighbours at the edge: [at its sides, at its corners].
_STRAIGHT, _SLANTED = np.zeros((2, 5, 5))
_STRAIGHT[2:4, :3] = 1
_SLANTED[0, 2] = _SLANTED[1, 3] = 1
_STRAIGHT[1, 1:3] = _SLANTED[1, 1:3] = 0.5
Columns = dict[str, np.ndarray]
GIVEN = "given"
"""The unit of an image's `--spacing`, whichever the user has in mind."""
ON_A_MAP = ("longitude", "latitude")
_OF_IMAGES = ("x", "y", "pixels", "area", "perimeter", "major_axis", "minor_axis", "unit")
_OF_VOLUMES = ("x", "y", "z", "voxels", "volume", "major_axis", "middle_axis", "minor_axis", "unit")


class PerimeterMeter:
    """Takes the rows of a numbered mask from the top, or those of one box after the other."""

    def __init__(self, count: int) -> None:
        self._steps = np.zeros((count + 1, 3))
        self._held = np.zeros((2 * _REACH, 2 * _REACH), np.int32)
        self._next = (0, 0, 0)
        """The top, left and width of a window that goes on from the last."""

    def add(self, window: Window, numbers: np.ndarray) -> None:
        if (window.top, window.left, window.width) != self._next:
            self.finish()
            self._held = np.zeros((2 * _REACH, window.width + 2 * _REACH), np.int32)
        self._next = window.top + window.height, window.left, window.width
        self._add_rows(numbers)

    def _add_rows(self, numbers: np.ndarray) -> None:
        rows = np.concatenate([self._held, np.pad(numbers, [(0, 0), (_REACH, _REACH)])])
        self._held = rows[-2 * _REACH :].copy()

        inner = rows[1:-1, 1:-1]
        is_edge = (rows[:-2, 1:-1] != inner) | (rows[2:, 1:-1] != inner)
        is_edge |= (rows[1:-1, :-2] != inner) | (rows[1:-1, 2:] != inner)
        edges = inner * is_edge
        down, across = (place + 1 for place in np.nonzero(edges[1:-1, 1:-1]))
        own = edges[down, across]

        def at_the_edge(offsets: tuple[tuple[int, ...], ...]) -> np.ndarray:
            return np.sum([edges[down + y, across + x] == own for y, x in offsets], axis=0)

        sides, corners = at_the_edge(_SIDES), at_the_edge(_CORNERS)
        straight = _STRAIGHT[sides, corners]
        vertical = straight * at_the_edge(_SIDES[:2]) / sides.clip(min=1)
        np.add.at(self._steps, own, np.column_stack([vertical, straight - vertical, _SLANTED[sides, corners]]))

    def finish(self) -> np.ndarray:
        """[objects, 3]: each one's steps down, across and slanted."""
        self._add_rows(np.zeros((_REACH, self._held.shape[1] - 2 * _REACH), np.int32))
        return self._steps[1:]


class Measures(NamedTuple):
    """Each has a row for each object. Places are rows and columns, after the slices of a volume."""

    indices: np.ndarray
    """Of their classes."""
    pixels: np.ndarray
    centres: np.ndarray
    spreads: np.ndarray
    """The covariance of each one's places."""
    first: np.ndarray
    last: np.ndarray
    """The corners of a box around it."""
    means: np.ndarray
    """Of each layer of values."""
    edge_steps: np.ndarray | None
    """As PerimeterMeter gives them. A volume has none."""


class ObjectMeter:
    """Takes strips as InstanceFinder gives them."""

    def __init__(self, shape: tuple[int, ...], count: int, layers: int) -> None:
        self._shape, axes = shape, len(shape)
        self._indices = np.zeros(count, np.int16)
        self._pixels = np.zeros(count, np.int64)
        self._origins = np.zeros((axes, count), np.int64)
        """Sums count from each one's first pixel, so that squares stay small in a large scene."""
        self._sums, self._products = np.zeros((axes, count)), np.zeros((axes, axes, count))
        self._first, self._last = np.full((axes, count), max(shape)), np.zeros((axes, count), np.int64)
        self._values = np.zeros((layers, count))
        self._met = 0
        self._perimeters = PerimeterMeter(count) if axes == 2 else None

    def add(self, window: Window, numbers: np.ndarray, indices: np.ndarray, layers: Sequence[np.ndarray]) -> None:
        if self._perimeters:
            self._perimeters.add(window, numbers)
        inside = numbers > 0
        if not inside.any():
            return
        owners = numbers[inside] - 1
        rows, columns = np.nonzero(inside)
        places = np.array([*np.unravel_index(rows + window.top, self._shape[:-1]), columns + window.left])
        self._note_new_objects(owners, places, indices[inside])

        offsets = (places - self._origins[:, owners]).astype(np.float64)
        np.add.at(self._pixels, owners, 1)
        for axis, along in enumerate(places):
            np.add.at(self._sums[axis], owners, offsets[axis])
            np.minimum.at(self._first[axis], owners, along)
            np.maximum.at(self._last[axis], owners, along)
        for one, other in product(range(len(places)), repeat=2):
            np.add.at(self._products[one, other], owners, offsets[one] * offsets[other])
        for sums, layer in zip(self._values, layers, strict=True):
            np.add.at(sums, owners, layer[inside].astype(np.float64))

    def _note_new_objects(self, owners: np.ndarray, places: np.ndarray, indices: np.ndarray) -> None:
        met = np.maximum.accumulate(np.append(self._met, owners + 1))
        is_new = np.diff(met) > 0
        self._origins[:, owners[is_new]] = places[:, is_new]
        self._indices[owners[is_new]] = indices[is_new]
        self._met = met[-1]

    def finish(self) -> Measures:
        means = self._sums / self._pixels
        spreads = self._products / self._pixels - means[:, None] * means
        return Measures(
            indices=self._indices,
            pixels=self._pixels,
            centres=(self._origins + means).T,
            spreads=np.moveaxis(spreads, 2, 0),
            first=self._first.T,
            last=self._last.T,
            means=(self._values / self._pixels).T,
            edge_steps=self._perimeters.finish() if self._perimeters else None,
        )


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
