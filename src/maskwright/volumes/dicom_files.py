"""DICOM images. pydicom reads the headers, and SimpleITK decodes the pixels. A series is known by its folder."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.errors import FileError
from maskwright.support.names import reachable, suffix_of
from maskwright.volumes.base import Grid, Volume, affine_of, library
from maskwright.volumes.itk_files import ItkFile, itk
from maskwright.volumes.nifti import write_nifti

SUFFIXES = (".dcm", ".dicom", ".ima")
LABEL_MODALITIES = ("SEG", "RTSTRUCT")
_READER = "GDCMImageIO"
_PREAMBLE_BYTES = 128
_MOST_UNEVENNESS = 0.1
"""How far a slice may lie from its place in an even stack, in slices. Positions are stored rounded."""
_MOST_HEADERS_KEPT = 1 << 15
_TAGS = [
    *("Modality", "PatientID", "SeriesInstanceUID", "ImageType", "NumberOfFrames", "SamplesPerPixel"),
    *("Rows", "Columns", "PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient"),
]


class Header(NamedTuple):
    modality: str
    patient: str
    series: str
    is_slice: bool
    """Whether it is one image with a place in the patient. A localiser is not."""
    has_pixels: bool
    size: tuple[int, ...]
    """Rows, columns and bands."""
    position: tuple[float, ...]
    steps: tuple[float, ...]
    """The way to the next row, and then that to the next column."""


def is_dicom(path: Path) -> bool:
    """Scanners write files without a suffix."""
    suffix = suffix_of(path).lower()
    if suffix:
        return suffix in SUFFIXES
    try:
        with path.open("rb") as stream:
            return stream.read(_PREAMBLE_BYTES + 4).endswith(b"DICM")
    except OSError:
        return False


def read_dataset(path: Path, **options: Any) -> Any:
    warnings.filterwarnings("ignore", module="pydicom")  # Few files keep every rule of the standard.
    return library("pydicom").dcmread(path, force=True, **options)


def header_of(path: Path) -> Header | None:
    """None if the file is damaged."""
    library("pydicom")
    try:
        status = path.stat()
        return _header(path, status.st_mtime_ns, status.st_size)
    except Exception:  # pydicom raises nearly every type on damaged input.
        return None


@lru_cache(_MOST_HEADERS_KEPT)
def _header(path: Path, *stamp: int) -> Header | None:
    tags = read_dataset(path, stop_before_pixels=True, specific_tags=_TAGS)
    if not tags.get("Modality") and path.name.upper() != "DICOMDIR":
        return None
    is_placed = all(tags.get(name) for name in ("PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient"))
    modality = str(tags.get("Modality", ""))
    is_one_image = int(tags.get("NumberOfFrames") or 1) == 1 and modality not in LABEL_MODALITIES
    return Header(
        modality=modality,
        patient=str(tags.get("PatientID") or ""),
        series=str(tags.get("SeriesInstanceUID") or ""),
        is_slice=is_placed and is_one_image and "LOCALIZER" not in (tags.get("ImageType") or ()),
        has_pixels="Rows" in tags and modality != "RTDOSE",
        size=tuple(int(tags.get(name) or 1) for name in ("Rows", "Columns", "SamplesPerPixel")),
        position=tuple(map(float, tags.ImagePositionPatient)) if is_placed else (),
        steps=tuple(plane_steps(tags.ImageOrientationPatient, tags.PixelSpacing).ravel()) if is_placed else (),
    )


def plane_steps(orientation: Sequence[float], pixel_spacing: Sequence[float]) -> np.ndarray:
    """[2, 3]: the way to the next row, and that to the next column. DICOM gives the direction along a row first."""
    along_row, along_column = np.array(orientation, float).reshape(2, 3)
    between_rows, between_columns = map(float, pixel_spacing)
    return np.stack([along_column * between_rows, along_row * between_columns])


def is_dicom_label(path: Path) -> bool:
    header = header_of(path) if is_dicom(path) else None
    return header is not None and header.modality in LABEL_MODALITIES


def slices_among(files: Sequence[Path]) -> list[Path]:
    """Of the DICOM files of one folder. None are slices if each is a series of its own, as radiographs are.

    A damaged file among slices counts as one, so that the series cannot silently lack it.
    """
    headers = {path: header_of(path) for path in files}
    lengths = Counter(header.series for header in headers.values() if header and header.is_slice)
    if max(lengths.values(), default=0) < 2:
        return []
    return [path for path, header in headers.items() if not header or (header.is_slice and lengths[header.series] > 1)]


def slices_in(folder: Path) -> list[Path]:
    files = (folder / name for name in sorted(os.listdir(folder)) if not name.startswith("."))
    return slices_among([path for path in files if is_dicom(path)])


class Series(Volume):
    """In the order of the slices' positions, whatever their names and numbers."""

    mask_suffix = ".nii.gz"

    def __init__(self, folder: Path) -> None:
        self.path = folder
        headers = _sound_headers(folder)
        first = next(iter(headers.values()))
        row_step, column_step = np.reshape(first.steps, (2, 3))
        normal = np.cross(column_step, row_step)
        self._files = sorted(headers, key=lambda path: np.dot(headers[path].position, normal))
        positions = np.array([headers[path].position for path in self._files])
        slice_step = _even_step(positions, folder)
        rows, columns, self.bands = first.size
        affine = affine_of(np.stack([slice_step, row_step, column_step], 1), positions[0])
        self.grid = Grid((len(positions), rows, columns), affine)
        self.modality, self.patient = first.modality, first.patient
        self.check()

    def load(self) -> np.ndarray:
        """Each slice has a scale of its own."""
        planes = [
            itk().GetArrayFromImage(itk().ReadImage(str(reachable(path)), imageIO=_READER)) for path in self._files
        ]
        is_whole = all(plane.dtype.kind != "f" for plane in planes)
        return np.concatenate(planes, dtype=None if is_whole else np.float32).reshape(*self.grid.shape, self.bands)

    def write_like(self, path: Path, values: np.ndarray) -> None:
        write_nifti(path, values, self.grid)


def _sound_headers(folder: Path) -> dict[Path, Header]:
    headers = {}
    for path in slices_in(folder):
        header = header_of(path)
        if header is None:
            raise FileError(folder, f"has the slice {path.name}, which is damaged. Copy the series again.")
        headers[path] = header
    if not headers:
        raise FileError(folder, "is a folder that holds no DICOM series. Name a file, or the folder of the slices.")
    first = next(iter(headers.values()))
    series = {header.series for header in headers.values()}
    if len(series) > 1:
        raise FileError(folder, f"holds {len(series)} DICOM series. Give each a folder of its own, as dcm2niix can.")
    if any(one.size != first.size or not np.allclose(one.steps, first.steps, atol=1e-3) for one in headers.values()):
        raise FileError(folder, "holds slices of different sizes or directions. Give each stack a folder of its own.")
    return headers


def _even_step(positions: np.ndarray, folder: Path) -> np.ndarray:
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if gaps.min() <= _MOST_UNEVENNESS * gaps.max():
        raise FileError(folder, "holds several slices at one position, such as phases or echoes. Keep one of each.")
    even = np.linspace(positions[0], positions[-1], len(positions))
    if np.linalg.norm(positions - even, axis=1).max() > _MOST_UNEVENNESS * gaps.mean():
        raise FileError(
            folder,
            f"has slices from {gaps.min():.3g} to {gaps.max():.3g} mm apart. Add those that are missing, "
            "or resample the series to even slices, as 3D Slicer can.",
        )
    return even[1] - even[0]


class DicomFile(ItkFile):
    """One image, or a file of many frames."""

    def __init__(self, path: Path) -> None:
        header = header_of(path)
        if header and header.modality in LABEL_MODALITIES:
            raise FileError(path, f"is a DICOM {header.modality}, which needs its images. Pass the folder with both.")
        super().__init__(path, _READER)
        self.mask_suffix = ".nii.gz"
        if header:
            self.modality, self.patient = header.modality, header.patient

    def write_like(self, path: Path, values: np.ndarray) -> None:
        write_nifti(path, values, self.grid)
