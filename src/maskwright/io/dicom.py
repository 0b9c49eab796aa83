"""DICOM images, and SEG and RTSTRUCT labels. pydicom reads the headers, and SimpleITK decodes the images."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.errors import FileError
from maskwright.io.itk import ItkFile, itk
from maskwright.io.nifti import write_nifti
from maskwright.io.volume import Grid, Volume, affine_of, library, resample_onto
from maskwright.support.files import reachable, suffix_of

SUFFIXES = (".dcm", ".dicom", ".ima")
LABEL_MODALITIES = ("SEG", "RTSTRUCT")
_READER = "GDCMImageIO"
_PREAMBLE_BYTES = 128
_MAX_UNEVENNESS = 0.1
"""How far a slice may lie from its place in an even stack, in slices. Positions are stored rounded."""
_MAX_HEADERS_KEPT = 1 << 15
_TAGS = [
    *("Modality", "PatientID", "SeriesInstanceUID", "ImageType", "NumberOfFrames", "SamplesPerPixel"),
    *("Rows", "Columns", "PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient"),
]
_MAX_OFF_PLANE = 0.25
"""In slices. Further from one, a plane was drawn on another series."""
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_OTHER_SERIES = "Pair it with the series that it was drawn on, or export it as a label map on this one."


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


@lru_cache(_MAX_HEADERS_KEPT)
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
    if gaps.min() <= _MAX_UNEVENNESS * gaps.max():
        raise FileError(folder, "holds several slices at one position, such as phases or echoes. Keep one of each.")
    even = np.linspace(positions[0], positions[-1], len(positions))
    if np.linalg.norm(positions - even, axis=1).max() > _MAX_UNEVENNESS * gaps.mean():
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


class DicomLabel:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._tags = read_dataset(path, stop_before_pixels=True)
        self._is_seg = self._tags.Modality == "SEG"

    @property
    def series(self) -> set[str]:
        """The UIDs of those that it was drawn on."""
        if self._is_seg:
            listed = list(self._tags.get("ReferencedSeriesSequence", ()))
        else:
            frames = self._tags.get("ReferencedFrameOfReferenceSequence", ())
            studies = (study for frame in frames for study in frame.get("RTReferencedStudySequence", ()))
            listed = [series for study in studies for series in study.get("RTReferencedSeriesSequence", ())]
        return {str(series.SeriesInstanceUID) for series in listed if series.get("SeriesInstanceUID")}

    @property
    def names(self) -> dict[int, str]:
        """By the segment's number. Points and lines, such as an isocentre, are no segments."""
        if self._is_seg:
            return {int(one.SegmentNumber): str(one.SegmentLabel).strip() for one in self._tags.SegmentSequence}
        outlined = self._contours()
        rois = self._tags.StructureSetROISequence
        return {int(roi.ROINumber): str(roi.ROIName).strip() for roi in rois if outlined[int(roi.ROINumber)]}

    def regions(self, grid: Grid) -> Iterator[np.ndarray]:
        """Where each of the `names` is on the grid."""
        if not grid.is_placed:
            raise FileError(self.path, f"gives positions in the patient, and its image has none. {_OTHER_SERIES}")
        for number in self.names:
            region = np.zeros(grid.shape, bool)
            if self._is_seg:
                self._paint_frames(region, grid, number)
            else:
                self._paint_contours(region, grid, number)
            yield region

    def _plane_of(self, points: np.ndarray, grid: Grid) -> tuple[int, int]:
        """The axis across which these indices [3, points] lie flat, and their slice on it."""
        axis = int(np.ptp(points, axis=1).argmin())
        index = round(float(points[axis].mean()))
        if np.abs(points[axis] - index).max() > _MAX_OFF_PLANE or not 0 <= index < grid.shape[axis]:
            raise FileError(self.path, f"has planes that lie on no slice of its image. {_OTHER_SERIES}")
        return axis, index

    def _paint_frames(self, region: np.ndarray, grid: Grid, number: int) -> None:
        tags = self._tags
        frames = list(enumerate(tags.PerFrameFunctionalGroupsSequence))
        is_label_map = tags.SegmentationType == "LABELMAP"
        if not is_label_map:
            frames = [(at, frame) for at, frame in frames if self._segment_of(frame) == number]
        if not frames:
            return
        planes = library("pydicom.pixels").iter_pixels(self.path, indices=[at for at, _ in frames], raw=True)
        half = float(tags.get("MaximumFractionalValue") or 1) / 2
        for (_, frame), plane in zip(frames, planes, strict=True):
            inside = plane == number if is_label_map else plane > half
            if inside.any():
                self._paint_frame(region, grid, inside, self._grid_of(frame))

    def _paint_frame(self, region: np.ndarray, grid: Grid, inside: np.ndarray, frame: Grid) -> None:
        _, rows, columns = frame.shape
        corners = np.array([[0, 0, 0, 0], [0, 0, rows - 1, rows - 1], [0, columns - 1, 0, columns - 1], [1, 1, 1, 1]])
        axis, index = self._plane_of((frame.to(grid) @ corners)[:3], grid)
        on_slice, of_frame = grid.affine.copy(), frame.affine.copy()
        on_slice[:, 3] += index * on_slice[:, axis]
        of_frame[:, 0] = on_slice[:, axis]  # As thick as a slice.
        slices, rows, columns = (1 if at == axis else side for at, side in enumerate(grid.shape))
        target = Grid((slices, rows, columns), on_slice)
        painted = resample_onto(inside.view(np.uint8)[None, ..., None], frame._replace(affine=of_frame), target)
        np.moveaxis(region, axis, 0)[index] |= painted[..., 0].squeeze(axis).astype(bool)

    def _group(self, frame: Any, name: str) -> Any:
        """A frame's own functional group, or else the one that all share."""
        return (frame.get(name) or self._tags.SharedFunctionalGroupsSequence[0].get(name))[0]

    def _segment_of(self, frame: Any) -> int:
        return int(self._group(frame, "SegmentIdentificationSequence").ReferencedSegmentNumber)

    def _grid_of(self, frame: Any) -> Grid:
        row_step, column_step = plane_steps(
            self._group(frame, "PlaneOrientationSequence").ImageOrientationPatient,
            self._group(frame, "PixelMeasuresSequence").PixelSpacing,
        )
        origin = np.array(self._group(frame, "PlanePositionSequence").ImagePositionPatient, float)
        steps = np.stack([np.cross(column_step, row_step), row_step, column_step], 1)
        return Grid((1, int(self._tags.Rows), int(self._tags.Columns)), affine_of(steps, origin))

    def _contours(self) -> dict[int, list[Any]]:
        found: dict[int, list[Any]] = defaultdict(list)
        for roi in self._tags.get("ROIContourSequence", ()):
            closed = (one for one in roi.get("ContourSequence", ()) if one.ContourGeometricType in _CLOSED)
            found[int(roi.ReferencedROINumber)] += [one for one in closed if int(one.NumberOfContourPoints) >= 3]
        return found

    def _paint_contours(self, region: np.ndarray, grid: Grid, number: int) -> None:
        """A contour inside another is a hole."""
        for contour in self._contours()[number]:
            places = np.array(contour.ContourData, float).reshape(-1, 3)
            points = np.linalg.solve(grid.affine[:3, :3], (places - grid.affine[:3, 3]).T)
            axis, index = self._plane_of(points, grid)
            plane = np.moveaxis(region, axis, 0)[index]
            ys, xs = np.delete(points, axis, 0)
            plane ^= _enclosed(ys, xs, plane.shape)


def _enclosed(ys: np.ndarray, xs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres have an odd number of the polygon's edges to their left."""
    height, width = shape
    next_ys, next_xs = np.roll(ys, -1), np.roll(xs, -1)
    rows = np.arange(height)[:, None]
    row, edge = np.nonzero((ys <= rows) != (next_ys <= rows))
    along = (row - ys[edge]) / (next_ys[edge] - ys[edge])
    crossings = np.zeros((height, width + 1), np.int32)
    np.add.at(crossings, (row, np.ceil(xs[edge] + along * (next_xs[edge] - xs[edge])).clip(0, width).astype(int)), 1)
    return np.asarray(crossings.cumsum(1)[:, :width] % 2 == 1)
