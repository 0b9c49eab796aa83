"""A volume as a Raster: its slices one below the other, so that whatever counts or compares pixels works on voxels."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from maskwright.errors import FileError
from maskwright.rasters.base import ArrayRaster, PixelSize, Raster, check_limits, distinct_names, naming_errors
from maskwright.schema.volume import Spacing
from maskwright.schema.window import Window
from maskwright.volumes.base import Grid, Volume
from maskwright.volumes.orientation import Orientation
from maskwright.volumes.positions import are_same, fraction_outside, resample_onto

FIRST_CHANNEL = "first channel"
_MOST_OUTSIDE = 0.5
_NOTABLY_OUTSIDE = 0.01
_GLIMPSE_SIDE = 96
"""The most voxels along each axis. The slices of such a glimpse are looked at together."""
AS_CHANNELS = "If its pages are channels, save them as such (in ImageJ: Image > Properties; in tifffile: axes CYX)."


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
            raise FileError(self.path, f"holds {stored.dtype} values. Save their magnitudes.")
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

    def write_like(self, path: Path, values: np.ndarray) -> None:
        """Values [height, width] or colours, in the file's own orientation, header and format."""
        stored = self.reorientation.undo(values.reshape(*self.grid.shape, *values.shape[2:]))
        self.file.write_like(path, np.ascontiguousarray(stored))

    def move_onto(self, image: "VolumeRaster", role: str, *, smooth: bool = False) -> None:
        """Take the grid of the `image`. `role` says what that is to this file."""
        are_placed = self.grid.is_placed and image.grid.is_placed
        if are_placed and are_same(self.grid, image.grid):
            pass
        elif self.file.grid.shape == image.file.grid.shape and not (smooth and are_placed):
            self.voxels = np.ascontiguousarray(image.reorientation.apply(self.reorientation.undo(self.voxels)))
            if self.grid.is_placed or image.grid.is_placed:
                self.warnings.append(
                    f"A file has the shape of its {role}, but their headers place them differently. They are paired "
                    "voxel by voxel, as stored. Look at them with `check --report`, and mend the header that is wrong."
                )
        elif are_placed:
            self._check_overlap(image.grid, role)
            self.voxels = resample_onto(self.voxels, self.grid, image.grid, smooth=smooth)
            self.was_resampled = True
        else:
            shapes = [" x ".join(map(str, one.file.grid.shape)) for one in (self, image)]
            raise FileError(
                self.path,
                f"has {shapes[0]} voxels, but its {role} has {shapes[1]}, and no header says how they lie on each "
                "other. Export both on one grid.",
            )
        self.grid = image.grid

    def _check_overlap(self, grid: Grid, role: str) -> None:
        outside = fraction_outside(self.voxels, self.grid, grid)
        if outside > _MOST_OUTSIDE and (outside == 1 or role != FIRST_CHANNEL):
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
        raise FileError(mask.path, f"is one picture, but its {role} is a volume. Label every slice. {AS_CHANNELS}")
    elif isinstance(mask, VolumeRaster):
        raise FileError(mask.path, f"is a volume, but its {role} is one picture. Save the slice that belongs to it.")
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
