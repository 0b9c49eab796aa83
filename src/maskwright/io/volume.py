"""Volumes: `Volume`, the interface of their files; their grids and orientation; and a volume as a Raster."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import permutations, product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from maskwright.errors import FileError, TooLarge
from maskwright.io.raster import ArrayRaster, PixelSize, Raster, check_limits, distinct_names, naming_errors
from maskwright.schema.volume import UNIT, Shape3, Spacing
from maskwright.schema.window import Window
from maskwright.support.extras import import_from_extra
from maskwright.support.memory import check_upload_size

MAX_VALUES = 1 << 30
"""Voxels times bands. A volume is held whole."""
MILLIMETRES = {
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    "cm": 10.0,
    "mm": 1.0,
    **dict.fromkeys(("micron", "microns", "um", "µm", "μm", r"\u00b5m"), 1e-3),
    "nm": 1e-6,
}
"""By the name of a unit, in lower case."""
MICRON = "um"
MICRONS_IN_A_MILLIMETRE = 1000
_FRAME_AXES = (2, 1, 0)
"""The axis of DICOM's frame along which slices, rows and columns run."""
MAX_SHIFT = 0.51
"""In voxels. Programs disagree by half a voxel about where a grid starts."""
_MAX_HARMLESS_SHIFT = 1.5
"""Some also count voxels from 1."""
_MAX_POINTS = 100_000
FIRST_CHANNEL = "first channel"
_MAX_OUTSIDE = 0.5
_NOTABLY_OUTSIDE = 0.01
_GLIMPSE_SIDE = 96
"""The most voxels along each axis. The slices of such a glimpse are looked at together."""
AS_CHANNELS = "If its pages are channels, save them as such (in ImageJ: Image > Properties; in tifffile: axes CYX)."
TWO_PLACEMENTS = (
    "A mask has its volume's shape, but its header puts it elsewhere inside that volume. If the header is right, resample "
    "the mask onto the volume's grid. If it fits voxel by voxel, give it the volume's header (SimpleITK's CopyInformation)."
)
IN_TIME = (
    "A file is a time series (a cine loop). Its frames are read as a stack with no spacing: "
    "pixels are counted over all frames, and no volume is measured."
)


def library(name: str) -> Any:
    return import_from_extra(name, "volumes", "NIfTI, NRRD, MetaImage and DICOM files")


class Grid(NamedTuple):
    shape: Shape3
    affine: np.ndarray
    """[4, 4], from a voxel's indices to its centre in DICOM's frame: millimetres to the left, the back and the head."""
    is_placed: bool = True
    """Whether the file says which way it lies."""
    is_measured: bool = True
    """Whether it says how large its voxels are."""

    @classmethod
    def unplaced(cls, shape: Shape3, spacing: Spacing | None) -> "Grid":
        affine = np.eye(4)
        affine[:3, :3] = np.diag(spacing or UNIT)[::-1]
        return cls(shape, affine, is_placed=False, is_measured=spacing is not None)

    @property
    def spacing(self) -> Spacing:
        """Rounded, since formats differ in their last digits."""
        slices, rows, columns = (float(f"{side:.5g}") for side in np.linalg.norm(self.affine[:3, :3], axis=0))
        return slices, rows, columns

    def to(self, other: "Grid") -> np.ndarray:
        """[4, 4], from indices of this grid to those of the other."""
        return np.linalg.solve(other.affine, self.affine)


class Segment(NamedTuple):
    """The voxels that contain `value` in the band `layer`."""

    name: str
    layer: int
    value: int


class Volume:
    """A file's header. Its grid and its voxels are in the file's own order."""

    path: Path
    grid: Grid
    bands: int = 1
    mask_suffix: str
    """Of the files that `write_like` makes."""
    modality: str = ""
    patient: str = ""
    segments: tuple[Segment, ...] = ()
    warnings: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    """Of each axis of the frame, as an NRRD names them. The grid is in millimetres all the same."""
    itk_spacing: Spacing | None = None
    """What ITK alone makes of the header."""
    frame_order: np.ndarray | slice = slice(None)
    """The stored frame that each slice is, where a file's frames had to be sorted."""

    def load(self) -> np.ndarray:
        """[slices, rows, columns, bands], scaled as the header says."""
        raise NotImplementedError

    def write_like(self, path: Path, values: np.ndarray) -> None:
        """Write [slices, rows, columns] numbers, or colours, on this grid and with this header."""
        raise NotImplementedError

    def check(self) -> None:
        shape = self.grid.shape
        size = " x ".join(map(str, (*shape, self.bands)))
        if min(*shape, self.bands) < 1:
            raise FileError(self.path, f"contains no voxels: its header gives {size} values. Export it again.")
        check_upload_size(self.path, math.prod(shape), self.bands, "voxels")
        if math.prod(shape) * self.bands > MAX_VALUES:
            raise TooLarge(self.path, f"contains {size} values, and the limit is {MAX_VALUES:,}. Crop or shrink it.")
        affine = self.grid.affine
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise FileError(self.path, "has a header whose voxels have no size or no direction. Export it again.")


def affine_of(steps: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """`steps` has a column for each axis."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = steps, origin
    return affine


class Orientation(NamedTuple):
    """Axes are only reordered and reversed, so no value changes. An oblique grid stays oblique."""

    order: tuple[int, ...]
    """The stored axis that becomes each one."""
    reversed_axes: tuple[int, ...]
    """Counted after the reordering."""

    @classmethod
    def of(cls, grid: Grid) -> Self:
        steps = grid.affine[:3, :3]
        directions = steps / np.linalg.norm(steps, axis=0)
        order = max(permutations(range(3)), key=lambda order: np.abs(directions[_FRAME_AXES, order]).sum())
        return cls(order, tuple(np.flatnonzero(directions[_FRAME_AXES, order] < 0).tolist()))

    def apply(self, stored: np.ndarray) -> np.ndarray:
        """Further axes, such as the bands, stay last."""
        return np.flip(np.moveaxis(stored, self.order, range(3)), self.reversed_axes)

    def undo(self, reoriented: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.flip(reoriented, self.reversed_axes), range(3), self.order)

    def stored_places(self, places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """[points, 3] in a reoriented volume of this shape, as the file counts them."""
        is_reversed = np.isin(range(3), self.reversed_axes)
        return np.where(is_reversed, np.array(shape) - 1 - places, places)[:, np.argsort(self.order)]

    def spacing(self, stored: Spacing) -> Spacing:
        slices, rows, columns = (stored[axis] for axis in self.order)
        return slices, rows, columns

    def grid(self, stored: Grid) -> Grid:
        slices, rows, columns = shape = [stored.shape[axis] for axis in self.order]
        affine = stored.affine[:, [*self.order, 3]]
        for axis in self.reversed_axes:
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return stored._replace(shape=(slices, rows, columns), affine=affine)


VIEWS = (Orientation((0, 1, 2), ()), Orientation((1, 0, 2), (1,)), Orientation((2, 0, 1), (0, 1)))
"""Slices across each axis as radiologists view them: from the feet, from the front, and from the left.

These are rotations and not mirror images, so oblique slices look alike whichever axis they are nearest to.
"""


def shift_between(grid: Grid, other: Grid) -> float:
    """For grids of one shape: by how many voxels the same index lies apart, at most."""
    corners = np.array([(*corner, 1) for corner in product(*((0, side - 1) for side in grid.shape))]).T
    return float(np.abs(grid.to(other) @ corners - corners).max())


def are_same(grid: Grid, other: Grid) -> bool:
    return grid.shape == other.shape and shift_between(grid, other) <= MAX_SHIFT


def resample_onto(values: np.ndarray, source: Grid, target: Grid, *, smooth: bool = False) -> np.ndarray:
    """[slices, rows, columns, bands] on the target, and 0 outside the source. Unless `smooth`, the nearest value."""
    from scipy.ndimage import affine_transform

    matrix = target.to(source).round(6)  # So that a centre that lies on a border falls the same way everywhere.
    bands = [
        affine_transform(band, matrix, output_shape=target.shape, order=int(smooth), mode="grid-constant")
        for band in np.moveaxis(values.astype(np.float32) if smooth else values, 3, 0)
    ]
    return np.stack(bands, 3)


def fraction_outside(values: np.ndarray, source: Grid, target: Grid) -> float:
    """Of the voxels that are not 0."""
    places = np.flatnonzero(values.any(3))
    if not len(places):
        return 0.0
    indices = np.unravel_index(places[:: 1 + len(places) // _MAX_POINTS], source.shape)
    matrix = source.to(target)
    there = (matrix[:3, :3] @ np.array(indices)).T + matrix[:3, 3]
    return float(((there < -1) | (there > target.shape)).any(1).mean())


class VolumeRaster(Raster):
    """In the orientation of `volumes.orientation`. Its voxels are read when they are first needed."""

    def __init__(self, file: Volume) -> None:
        self.file, self.path, self.bands = file, file.path, file.bands
        self.reorientation = Orientation.of(file.grid)
        self.grid = self.reorientation.grid(file.grid)
        self.warnings = list(file.warnings)
        self.was_resampled = False
        self._given_spacing: Spacing | None = None
        check_limits(self.path, self.height, self.width, self.bands)

    @property
    def height(self) -> int:  # type: ignore[override]
        return self.grid.shape[0] * self.grid.shape[1]

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.grid.shape[2]

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.voxels.dtype

    @cached_property
    def voxels(self) -> np.ndarray:
        """[slices, rows, columns, bands]"""
        with naming_errors(self.path):
            stored = self.file.load()
        if stored.dtype.kind not in "biuf":
            raise FileError(self.path, f"contains {stored.dtype} values. Save their magnitudes.")
        dtype = np.uint8 if stored.dtype == bool else stored.dtype.newbyteorder("=")
        return np.ascontiguousarray(self.reorientation.apply(stored), dtype)

    @property
    def spacing(self) -> Spacing:
        return self._given_spacing or self.grid.spacing

    @property
    def cubic_millimetres(self) -> float:
        """Of a voxel. With a tilted gantry, that is less than the product of its sides."""
        return float(np.prod(self._given_spacing) if self._given_spacing else abs(np.linalg.det(self.grid.affine)))

    @property
    def is_measured(self) -> bool:
        return self.grid.is_measured or self.is_given_spacing

    @property
    def is_given_spacing(self) -> bool:
        return self._given_spacing is not None

    def set_spacing(self, stored: Spacing) -> None:
        """In the file's own order. Its label is still placed by the headers."""
        self._given_spacing = self.reorientation.spacing(stored)

    def slice_at(self, index: int) -> Window:
        rows = self.grid.shape[1]
        return Window(index * rows, 0, rows, self.width)

    def read(self, window: Window | None = None) -> np.ndarray:
        return self.voxels.reshape(self.height, self.width, self.bands)[(window or self.whole).slices].copy()

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        """From [height, width, ...] to the three axes of its file."""
        return np.ascontiguousarray(self.reorientation.undo(values.reshape(*self.grid.shape, *values.shape[2:])))

    def write_like(self, path: Path, values: np.ndarray) -> None:
        """Values [height, width] or colours, in the file's own orientation, header and format."""
        self.file.write_like(path, self.as_stored(values))

    def move_onto(self, image: "VolumeRaster", role: str, *, smooth: bool = False) -> None:
        """Take the grid of the `image`. `role` says what that is to this file."""
        are_placed = self.grid.is_placed and image.grid.is_placed
        if are_placed and are_same(self.grid, image.grid):
            pass
        elif self.file.grid.shape == image.file.grid.shape and not (smooth and are_placed):
            if are_placed and self._also_fits_by_position(image):
                self.warnings.append(TWO_PLACEMENTS)
            elif image.grid.is_placed or self.reorientation != VIEWS[0]:
                self.warnings.append(
                    f"A file and its {role} have the same shape but different headers, so they are "
                    "paired voxel by voxel. Look at them with `check --report`, and fix the wrong header."
                )
            stored = self.reorientation.undo(self.voxels)[image.file.frame_order]
            self.voxels = np.ascontiguousarray(image.reorientation.apply(stored))
        elif are_placed:
            self._check_overlap(image.grid, role)
            self.voxels = resample_onto(self.voxels, self.grid, image.grid, smooth=smooth)
            self.was_resampled = True
        else:
            shapes = [" x ".join(map(str, one.file.grid.shape)) for one in (self, image)]
            raise FileError(
                self.path,
                f"has {shapes[0]} voxels, but its {role} has {shapes[1]}, and no header places them on each "
                "other. Export both on one grid.",
            )
        self.grid = image.grid

    def _also_fits_by_position(self, image: "VolumeRaster") -> bool:
        """Whether its own header gives a second plausible reading. One with the origin 0 is a writer's default."""
        own = self.file.grid
        is_apart = own.affine[:3, 3].any() and shift_between(own, image.file.grid) > _MAX_HARMLESS_SHIFT
        return bool(
            is_apart and self.voxels.any() and fraction_outside(self.voxels, self.grid, image.grid) <= _NOTABLY_OUTSIDE
        )

    def _check_overlap(self, grid: Grid, role: str) -> None:
        outside = fraction_outside(self.voxels, self.grid, grid)
        if outside > _MAX_OUTSIDE and (outside == 1 or role != FIRST_CHANNEL):
            raise FileError(
                self.path, f"lies {outside:.0%} outside its {role}, by their headers. Check that they belong together."
            )
        if outside > _NOTABLY_OUTSIDE and role != FIRST_CHANNEL:
            self.warnings.append(
                f"Part of a label lies outside its {role}, and is cut off. Check that they belong together."
            )

    def thinned(self) -> np.ndarray:
        """Few enough voxels for a look at all of it."""
        slices, rows, columns = (slice(None, None, -(-side // _GLIMPSE_SIDE)) for side in self.grid.shape)
        return self.voxels[slices, rows, columns]


class ArrayVolume(Volume):
    """[slices, rows, columns], with bands last if there are several."""

    def __init__(self, array: np.ndarray) -> None:
        self.path = Path("the array")
        if array.ndim not in (3, 4) or not array.size:
            raise FileError(self.path, f"has the shape {array.shape}, not slices x rows x columns. Pass a volume.")
        self._array = array if array.ndim == 4 else array[..., None]
        slices, rows, columns, self.bands = self._array.shape
        self.grid = Grid.unplaced((slices, rows, columns), None)
        self.check()

    def load(self) -> np.ndarray:
        return self._array


def as_raster(file: Volume) -> Raster:
    """A file of one slice is an image."""
    if min(file.grid.shape) > 1:
        return VolumeRaster(file)
    flat_axis = file.grid.shape.index(1)
    image = ArrayRaster(file.load().squeeze(flat_axis), file.path)
    if file.grid.is_measured:
        height, width = np.delete(file.grid.spacing, flat_axis).tolist()
        image.pixel_size = PixelSize(height, width, "mm")
    return image


def shape_of(raster: Raster) -> tuple[int, ...]:
    """Height and width, or a volume's slices, rows and columns."""
    return raster.grid.shape if isinstance(raster, VolumeRaster) else (raster.height, raster.width)


def glimpse(raster: Raster) -> Raster:
    """For rules that look at one block: an image itself, and of a volume one image that shows all parts of it."""
    if not isinstance(raster, VolumeRaster):
        return raster
    thinned = raster.thinned()
    per_row = int(np.ceil(np.sqrt(len(thinned))))
    filled = np.pad(thinned, [(0, -len(thinned) % per_row), (0, 0), (0, 0), (0, 0)], "edge")
    rows = [np.concatenate(list(row), 1) for row in np.split(filled, len(filled) // per_row)]
    return ArrayRaster(np.concatenate(rows), raster.path)


def on_grid_of(image: Raster, mask: Raster, role: str = "image") -> Raster:
    """The mask. If both are volumes, it is moved onto the image's grid."""
    if isinstance(image, VolumeRaster) and isinstance(mask, VolumeRaster):
        mask.move_onto(image, role)
    elif isinstance(image, VolumeRaster):
        raise FileError(mask.path, f"is 2-D, but its {role} is a volume. Label every slice. {AS_CHANNELS}")
    elif isinstance(mask, VolumeRaster):
        raise FileError(mask.path, f"is a volume, but its {role} is 2-D. Save the slice that belongs to it.")
    return mask


class VolumeChannels(VolumeRaster):
    """Files as the bands of one volume, on the grid of the first."""

    def __init__(self, parts: Sequence[Raster], names: Sequence[str]) -> None:
        self._volumes = [part for part in parts if isinstance(part, VolumeRaster)]
        if len(self._volumes) < len(parts):
            raise FileError(parts[0].path, "has channels that are volumes and others that are not. Export all alike.")
        super().__init__(self._volumes[0].file)
        self.bands = sum(part.bands for part in parts)
        self.band_names = distinct_names(names, self.bands)

    @cached_property
    def voxels(self) -> np.ndarray:
        first, *others = self._volumes
        for other in others:
            other.move_onto(first, FIRST_CHANNEL, smooth=True)
            self.warnings += other.warnings
        voxels = np.concatenate([part.voxels for part in self._volumes], 3, dtype=np.float32)
        self._volumes = []
        return voxels
