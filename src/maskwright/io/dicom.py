"""DICOM images, and SEG and RTSTRUCT labels. pydicom reads the headers, and SimpleITK decodes the images."""

import os
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskwright.errors import FileError
from maskwright.io.itk import ItkFile, itk
from maskwright.io.nifti import write_nifti
from maskwright.io.volume import IN_TIME, MILLIMETRES, Grid, Volume, affine_of, library, resample_onto
from maskwright.schema.volume import Shape3
from maskwright.support.files import reachable, suffix_of

SUFFIXES = (".dcm", ".dicom", ".ima")
LABEL_MODALITIES = ("SEG", "RTSTRUCT")
_READER = "GDCMImageIO"
_PREAMBLE_BYTES = 128
_MAX_UNEVENNESS = 0.1
"""How far a slice may lie from its place in an even stack, in slices. Positions are stored rounded."""
_ROUNDING = 0.01
"""Of a position, in millimetres."""
_MAX_HEADERS_KEPT = 1 << 15
_PIXEL_SPACINGS = ("ImagerPixelSpacing", "ImagePlanePixelSpacing", "NominalScannedPixelSpacing")
"""What radiographs and scanned films state in place of PixelSpacing."""
_FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_TAGS = [
    *("Modality", "PatientID", "SeriesInstanceUID", "ImageType", "NumberOfFrames", "SamplesPerPixel"),
    *("Rows", "Columns", "PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient"),
    *_FUNCTIONAL_GROUPS,
]
_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
}
"""The functional group that holds each attribute in a file of many frames (PS3.3 C.7.6.16)."""
_TIMES = ("FrameTime", "FrameTimeVector", "TimeSliceVector", "TimeSlotVector")
_PICTURED_REGIONS = (1, 2, 3)
"""Of an ultrasound image: 2-D, M-mode and spectral. The others hold traces and graphics (PS3.3 C.8.5.5)."""
_IN_CENTIMETRES = 3
_MAX_OFF_PLANE = 0.25
"""In slices. Further from one, a plane was drawn on another series."""
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_OTHER_SERIES = "Pair it with the series that it was drawn on, or export it as a label map on this one."


class Plane(NamedTuple):
    """Where a slice or a frame lies."""

    position: np.ndarray
    steps: np.ndarray
    """[2, 3]: the way to the next row, and that to the next column."""

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.steps[1], self.steps[0])
        return normal / (np.linalg.norm(normal) or 1)

    def grid(self, shape: Shape3, slice_step: np.ndarray) -> Grid:
        return Grid(shape, affine_of(np.stack([slice_step, *self.steps], 1), self.position))


class Header(NamedTuple):
    modality: str
    patient: str
    series: str
    has_pixels: bool
    frames: int
    size: tuple[int, ...]
    """Rows, columns and bands."""
    plane: Plane | None
    """If it is a slice: one image with a place in the patient. A localiser is not."""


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
    modality = str(tags.get("Modality", ""))
    frames = int(tags.get("NumberOfFrames") or 1)
    is_slice = frames == 1 and modality not in LABEL_MODALITIES and "LOCALIZER" not in (tags.get("ImageType") or ())
    return Header(
        modality=modality,
        patient=str(tags.get("PatientID") or ""),
        series=str(tags.get("SeriesInstanceUID") or ""),
        has_pixels="Rows" in tags and modality != "RTDOSE",
        frames=frames,
        size=tuple(int(tags.get(name) or 1) for name in ("Rows", "Columns", "SamplesPerPixel")),
        plane=_plane(tags) if is_slice else None,
    )


def _stated(tags: Any, name: str, frame: int = 0) -> Any:
    """From the frame's own functional group, the shared one, the file's top level, or a gamma camera's detector."""
    own = (tags.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(tags.get("SharedFunctionalGroupsSequence") or ())]
    places = [item for group in groups for item in group.get(_GROUPS[name]) or ()]
    values = (place.get(name) for place in (*places, tags, *(tags.get("DetectorInformationSequence") or ())))
    return next((value for value in values if value not in (None, "")), None)


def _plane(tags: Any, frame: int = 0) -> Plane | None:
    position, orientation, spacing = (
        _stated(tags, name, frame) for name in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    )
    if not (position and orientation and spacing):
        return None
    directions = np.array(orientation, float).reshape(2, 3)[::-1]  # DICOM gives the direction along a row first.
    return Plane(np.array(position, float), directions * np.array(spacing, float)[:, None])


def _frame_planes(tags: Any, frames: int) -> list[Plane]:
    """Empty unless each has a place. Older kinds of file give the first one's, and the way on from there."""
    if tags.get("PerFrameFunctionalGroupsSequence"):
        planes = [plane for frame in range(frames) if (plane := _plane(tags, frame))]
        return planes if len(planes) == frames else []
    first, between = _plane(tags), _stated(tags, "SpacingBetweenSlices")
    offsets = np.array(tags.get("GridFrameOffsetVector") or np.arange(frames) * float(between or 0), float).ravel()
    if first is None or len(offsets) != frames or not offsets.any() or any(name in tags for name in _TIMES):
        return []
    return [first._replace(position=first.position + first.normal * offset) for offset in offsets - offsets[0]]


def _pixel_spacing(tags: Any) -> tuple[float, float] | None:
    """Millimetres between rows and between columns. The regions of an ultrasound image must all have the same."""
    for stated in (_stated(tags, "PixelSpacing"), *map(tags.get, _PIXEL_SPACINGS)):
        sides = np.array(stated or 0, float)
        if sides.shape == (2,) and (sides > 0).all():
            return sides[0], sides[1]
    found = []
    for region in tags.get("SequenceOfUltrasoundRegions") or ():
        if region.get("RegionSpatialFormat") in _PICTURED_REGIONS:
            is_length = all(region.get(f"PhysicalUnits{axis}Direction") == _IN_CENTIMETRES for axis in "YX")
            found.append([abs(region.get(f"PhysicalDelta{axis}") or 0) * is_length for axis in "YX"])
    if not found or not np.all(found) or not np.allclose(found, found[0], rtol=1e-3):
        return None
    return found[0][0] * MILLIMETRES["cm"], found[0][1] * MILLIMETRES["cm"]


def is_dicom_label(path: Path) -> bool:
    header = header_of(path) if is_dicom(path) else None
    return header is not None and header.modality in LABEL_MODALITIES


def slices_among(files: Sequence[Path]) -> list[Path]:
    """Of the DICOM files of one folder. None are slices if each is a series of its own, as radiographs are.

    A damaged file among slices counts as one, so that the series cannot silently lack it.
    """
    headers = {path: header_of(path) for path in files}
    lengths = Counter(header.series for header in headers.values() if header and header.plane)
    if max(lengths.values(), default=0) < 2:
        return []
    return [path for path, header in headers.items() if not header or (header.plane and lengths[header.series] > 1)]


def slices_in(folder: Path) -> list[Path]:
    files = (folder / name for name in sorted(os.listdir(folder)) if not name.startswith("."))
    return slices_among([path for path in files if is_dicom(path)])


def series_of(image: Path) -> str | None:
    """The UID of a folder of slices, or of a file of many frames."""
    if image.is_dir():
        return next((header.series for header in map(header_of, slices_in(image)) if header), None)
    header = header_of(image) if is_dicom(image) else None
    return header.series if header and header.frames > 1 else None


class Series(Volume):
    """In the order of the slices' positions, whatever their names and numbers."""

    mask_suffix = ".nii.gz"

    def __init__(self, folder: Path) -> None:
        self.path = folder
        headers = _sound_headers(folder)
        first = next(iter(headers.values()))
        planes = {path: header.plane for path, header in headers.items() if header.plane}
        rows, columns, self.bands = first.size
        order, self.grid = _stacked([*planes.values()], (len(planes), rows, columns), folder)
        self._files = [[*planes][at] for at in order]
        self.modality, self.patient = first.modality, first.patient
        self.check()

    def load(self) -> np.ndarray:
        """Each slice has a scale of its own."""
        planes = [_decode(path) for path in self._files]
        is_whole = all(plane.dtype.kind != "f" for plane in planes)
        return np.concatenate(planes, dtype=None if is_whole else np.float32).reshape(*self.grid.shape, self.bands)

    def write_like(self, path: Path, values: np.ndarray) -> None:
        write_nifti(path, values, self.grid)


def _decode(path: Path) -> np.ndarray:
    return itk().GetArrayFromImage(itk().ReadImage(str(reachable(path)), imageIO=_READER))


def _sound_headers(folder: Path) -> dict[Path, Header]:
    headers = {}
    for path in slices_in(folder):
        header = header_of(path)
        if header is None:
            raise FileError(folder, f"has the slice {path.name}, which is damaged. Copy the series again.")
        headers[path] = header
    if not headers:
        raise FileError(folder, "is a folder that contains no DICOM series. Name a file, or the folder of the slices.")
    series = {header.series for header in headers.values()}
    if len(series) > 1:
        raise FileError(folder, f"contains {len(series)} DICOM series. Give each a folder of its own, as dcm2niix can.")
    if len({header.size for header in headers.values()}) > 1:
        raise FileError(folder, "contains slices of different sizes. Give each stack a folder of its own.")
    return headers


def _stacked(planes: Sequence[Plane], shape: Shape3, path: Path, between: float = 0) -> tuple[np.ndarray, Grid]:
    """The order in which the slices of a series or the frames of a file form an even stack, and its grid.

    `between` is the stated distance of slices, which is taken where the positions differ from it only by rounding.
    """
    apart = "Give each stack a folder of its own." if path.is_dir() else "Save each stack as a file, as dcm2niix can."
    if not np.allclose([plane.steps for plane in planes], planes[0].steps, atol=1e-3):
        raise FileError(path, f"contains slices of different sizes or directions. {apart}")
    positions = np.array([plane.position for plane in planes])
    order = np.argsort(positions @ planes[0].normal, kind="stable")
    if not path.is_dir() and (np.diff(order) < 0).all():  # Frames that are in order keep it, whichever way it runs.
        order = order[::-1]
    positions = positions[order]
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if gaps.min() <= _MAX_UNEVENNESS * gaps.max():
        raise FileError(path, f"contains several slices at one position, such as phases or echoes. {apart}")
    even = np.linspace(positions[0], positions[-1], len(positions))
    if np.linalg.norm(positions - even, axis=1).max() > _MAX_UNEVENNESS * gaps.mean():
        raise FileError(
            path,
            f"has slices from {gaps.min():.3g} to {gaps.max():.3g} mm apart. Add those that are missing, "
            "or resample the series to even slices, as 3D Slicer can.",
        )
    step = even[1] - even[0]
    if abs(np.linalg.norm(step) - between) * len(gaps) <= min(_ROUNDING, _MAX_UNEVENNESS * between):
        step *= between / np.linalg.norm(step)
    return order, planes[order[0]].grid(shape, step)


class DicomFile(ItkFile):
    """One image, or a file of many frames. ITK's geometry is not used: it is 1 mm wherever ITK finds none."""

    def __init__(self, path: Path) -> None:
        header = header_of(path)
        if header and header.modality in LABEL_MODALITIES:
            raise FileError(path, f"is a DICOM {header.modality}, which needs its images. Pass the folder with both.")
        super().__init__(path, _READER)
        self.mask_suffix = ".nii.gz"
        if header:
            self.modality, self.patient = header.modality, header.patient

    def _read_geometry(self, shape: Shape3) -> None:
        tags, frames = read_dataset(self.path, stop_before_pixels=True), range(shape[0])
        scales = [(_stated(tags, "RescaleSlope", at) or 1, _stated(tags, "RescaleIntercept", at) or 0) for at in frames]
        self._scales = np.array(scales, np.float32)

        planes = _frame_planes(tags, len(frames)) if len(frames) > 1 else []
        sides, between = _pixel_spacing(tags), abs(float(_stated(tags, "SpacingBetweenSlices") or 0))
        if any(not np.allclose(plane.position, planes[0].position, atol=1e-3) for plane in planes):
            self.frame_order, self.grid = _stacked(planes, shape, self.path, between)
        elif len(frames) == 1:
            self.grid = Grid.unplaced(shape, sides and (1.0, *sides))
        elif planes or any(name in tags for name in _TIMES):
            self.grid, self.warnings = Grid.unplaced(shape, None), (IN_TIME,)
        else:
            self.grid = Grid.unplaced(shape, (between, *sides) if sides and between else None)

    def load(self) -> np.ndarray:
        is_scaled = (self._scales != (1, 0)).any()
        if all(self._reader.GetSpacing()) and not (is_scaled and len(self._scales) > 1):
            return super().load()[self.frame_order]
        values = self._as_stored().reshape(*self.grid.shape, self.bands)
        if is_scaled:
            slopes, intercepts = self._scales.T[..., None, None, None]
            values = values.astype(np.float32) * slopes + intercepts
        return values[self.frame_order]

    def _as_stored(self) -> np.ndarray:
        """ITK gives every frame the first one's scale, and refuses a spacing of 0. It decodes a copy with neither."""
        tags = read_dataset(self.path)
        syntax = tags.file_meta.get("TransferSyntaxUID")
        is_plain = not (syntax and syntax.is_compressed)
        if is_plain and len(tags.PixelData) < library("pydicom.pixels.utils").get_expected_length(tags):
            raise ValueError("it lacks pixels")  # Older versions of ITK would make them up.
        for name in (*_FUNCTIONAL_GROUPS, *_GROUPS, *_PIXEL_SPACINGS):
            tags.pop(name, None)
        with tempfile.TemporaryDirectory() as folder:
            tags.save_as(copy := Path(folder, "frames.dcm"))
            return _decode(copy)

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
        frames = list(range(len(tags.PerFrameFunctionalGroupsSequence)))
        is_label_map = tags.SegmentationType == "LABELMAP"
        if not is_label_map:
            frames = [at for at in frames if _stated(tags, "ReferencedSegmentNumber", at) == number]
        if not frames:
            return
        half = float(tags.get("MaximumFractionalValue") or 1) / 2
        for at, values in zip(frames, self._decoded(frames), strict=True):
            inside = values == number if is_label_map else values > half
            if inside.any():
                plane = _plane(tags, at)
                if plane is None:
                    raise FileError(self.path, "has frames with no position in the patient. Export it as a label map.")
                self._paint_frame(region, grid, inside, plane.grid((1, tags.Rows, tags.Columns), plane.normal))

    @cached_property
    def _whole(self) -> Any:
        """Single frames cannot be read from a deflated file."""
        return read_dataset(self.path)

    def _decoded(self, frames: Sequence[int]) -> Iterator[np.ndarray]:
        tags = self._whole
        if tags.BitsAllocated != 1 or tags.file_meta.TransferSyntaxUID.is_compressed:
            yield from library("pydicom.pixels").iter_pixels(tags, indices=frames, raw=True)
            return
        packed, size = np.frombuffer(tags.PixelData, np.uint8), tags.Rows * tags.Columns
        for at in frames:  # pydicom fails on a frame of bits that starts within a byte.
            start, skipped = divmod(at * size, 8)
            bits = np.unpackbits(packed[start : start + size // 8 + 2], bitorder="little")
            yield bits[skipped : skipped + size].reshape(tags.Rows, tags.Columns)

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

    def _contours(self) -> dict[int, list[Any]]:
        found: dict[int, list[Any]] = defaultdict(list)
        for roi in self._tags.get("ROIContourSequence", ()):
            closed = (one for one in roi.get("ContourSequence", ()) if one.ContourGeometricType in _CLOSED)
            found[int(roi.ReferencedROINumber)] += [one for one in closed if int(one.NumberOfContourPoints) >= 3]
        return found

    def _paint_contours(self, region: np.ndarray, grid: Grid, number: int) -> None:
        """A contour inside another is a hole."""
        for contour in self._contours()[number]:
            data = contour.ContourData  # Over 64 KB, an explicit file must store it with no type (PS3.5 6.2.2).
            numbers = data.rstrip(b"\0").split(b"\\") if isinstance(data, bytes) else data
            places = np.array(numbers, float).reshape(-1, 3)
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
