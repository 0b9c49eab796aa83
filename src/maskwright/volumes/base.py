"""`Volume`, the interface of every open volume file, and the limit on its size."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.errors import FileError, TooLarge
from maskwright.schema.volume import UNIT, Shape3, Spacing
from maskwright.support.extras import import_from_extra
from maskwright.support.limits import check_upload_size

MOST_VALUES = 1 << 30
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
            raise FileError(self.path, f"holds no voxels: its header gives {size} values. Export it again.")
        check_upload_size(self.path, math.prod(shape), self.bands, "voxels")
        if math.prod(shape) * self.bands > MOST_VALUES:
            raise TooLarge(self.path, f"holds {size} values, and the limit is {MOST_VALUES:,}. Crop or shrink it.")
        affine = self.grid.affine
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise FileError(self.path, "has a header whose voxels have no size or no direction. Export it again.")


def affine_of(steps: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """`steps` has a column for each axis."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = steps, origin
    return affine
