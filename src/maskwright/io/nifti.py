"""NIfTI, through nibabel, which can give a mask its image's header as it is."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from maskwright.errors import FileError, TooLarge
from maskwright.io.volume import MILLIMETRES, Grid, Volume, are_same, library
from maskwright.schema.volume import UNIT, show_spacing
from maskwright.support.files import suffix_of

SUFFIXES = (".nii", ".nii.gz")
_OTHER_FRAME = np.diag([-1.0, -1.0, 1.0, 1.0])
"""NIfTI counts to the right and the front, and DICOM to the left and the back."""
_OTHER_ORDER = [2, 1, 0, 3]
_NEARLY_WHOLE = 0.01
_SAME_SIDE = 0.01
_SCANNER_FRAME = 1
_MAX_HEADER_BYTES = 64 << 20


class Nifti(Volume):
    def __init__(self, path: Path) -> None:
        nibabel = library("nibabel")
        logging.getLogger("nibabel.global").setLevel(logging.ERROR)  # It remarks on harmless flaws of headers.
        self.path, self.mask_suffix = path, suffix_of(path)
        self._image_class, header = _read_header(path)
        self._header, self._stored = header, nibabel.arrayproxy.ArrayProxy(path, header, mmap=False)
        sizes: list[int] = [*self._stored.shape, 1, 1, 1]
        columns, rows, slices, *more = sizes
        if sum(size > 1 for size in more) > 1:
            raise FileError(path, "has both times and channels. Save each time as a file.")
        self.bands = int(np.prod(more)) * max(len(header.get_data_dtype().names or ()), 1)

        shape = (slices, rows, columns)
        unit = MILLIMETRES.get(_unit(header), 1.0)
        if header["sform_code"] or header["qform_code"]:
            self.grid = _grid(shape, self._affine(), unit)
        else:
            column, row, slice_ = (unit * float(side) for side in header["pixdim"][1:4])
            spacing = (slice_ or unit, row, column)
            self.grid = Grid.unplaced(shape, None if spacing == UNIT and _unit(header) == "unknown" else spacing)
        self.check()
        if header["sform_code"] and header["qform_code"]:
            qform = _grid(shape, header.get_qform(), unit)
            if not are_same(self.grid, qform) and not are_same(_without_tilt(self.grid), qform):
                self.warnings += ("A header has an sform and a qform that disagree. The sform is used.",)

    def _affine(self) -> np.ndarray:
        """Some programs put only directions into the sform, and leave the voxel's size to `pixdim`."""
        affine, sides = self._header.get_best_affine(), np.abs(self._header["pixdim"][1:4])
        steps = np.linalg.norm(affine[:3, :3], axis=0)
        if not sides.all() or np.allclose(steps, sides, rtol=_SAME_SIDE) or np.allclose(sides, 1):
            return affine
        is_unit = np.allclose(steps, 1)
        sform, pixdim = (show_spacing(tuple(one[::-1])) for one in (steps, sides))
        used = "pixdim" if is_unit else "sform"
        self.warnings += (
            f"A header gives two voxel sizes: {sform} (sform) and {pixdim} (pixdim). The {used} is used.",
        )
        return affine * [*sides, 1] if is_unit else affine

    def load(self) -> np.ndarray:
        stored = self._stored
        values = np.asarray(stored.get_unscaled())
        if values.dtype.names:
            values = structured_to_unstructured(values)
        elif (stored.slope, stored.inter) != (1, 0):
            values = _scaled(values, stored.slope, stored.inter)
        return values.reshape((*self.grid.shape[::-1], self.bands), order="F").transpose(_OTHER_ORDER)

    def write_like(self, path: Path, values: np.ndarray) -> None:
        header = self._header.copy()
        header.set_data_dtype(values.dtype)
        header.set_slope_inter(1, 0)
        header.set_intent("none")
        header["cal_min"] = header["cal_max"] = 0
        self._image_class(values.swapaxes(0, 2), None, header).to_filename(path)


def _read_header(path: Path) -> tuple[Any, Any]:
    """nibabel's class of image, and the header without its extensions, which could fill the memory."""
    nibabel = library("nibabel")
    with nibabel.openers.ImageOpener(path) as stream:
        start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    image_class = nibabel.Nifti2Image if nibabel.Nifti2Header.may_contain_header(start) else nibabel.Nifti1Image
    header = image_class.header_class(start[: image_class.header_class.sizeof_hdr])
    if header.get_data_offset() > _MAX_HEADER_BYTES:
        raise TooLarge(path, f"has header extensions of over {_MAX_HEADER_BYTES >> 20} MiB. Save it without them.")
    return image_class, header


def write_nifti(path: Path, values: np.ndarray, grid: Grid) -> None:
    """With a new header, which states no more than the grid does."""
    image = library("nibabel").Nifti1Image(values.swapaxes(0, 2), None)
    if grid.is_placed:
        image.set_qform(_OTHER_FRAME @ _without_tilt(grid).affine[:, _OTHER_ORDER], _SCANNER_FRAME)
        image.set_sform(_OTHER_FRAME @ grid.affine[:, _OTHER_ORDER], _SCANNER_FRAME)
    elif grid.is_measured:
        image.header["pixdim"][1:4] = grid.spacing[::-1]
    image.header.set_xyzt_units("mm" if grid.is_measured else "unknown")
    image.to_filename(path)


def _without_tilt(grid: Grid) -> Grid:
    """As ITK reads the series of a tilted gantry. Only an sform can hold a tilt, and ITK then needs a qform too."""
    affine = grid.affine.copy()
    step, normal = affine[:3, 0], np.cross(affine[:3, 1], affine[:3, 2])
    affine[:3, 0] = normal * np.sign(normal @ step) * np.linalg.norm(step) / np.linalg.norm(normal)
    return grid._replace(affine=affine)


def _unit(header: Any) -> str:
    try:
        return str(header.get_xyzt_units()[0])
    except KeyError:  # Some programs fill this field with a code that does not exist.
        return "mm"


def _grid(shape: tuple[int, int, int], affine: np.ndarray, unit: float) -> Grid:
    return Grid(shape, np.diag([unit, unit, unit, 1]) @ _OTHER_FRAME @ affine[:, _OTHER_ORDER])


def _scaled(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Labels that were saved from floats come back as 0.9999 and 2.0001, and are meant to be whole."""
    scaled = values.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    whole = scaled.round()
    return whole if whole.any() and np.abs(scaled - whole).max() < _NEARLY_WHOLE else scaled
