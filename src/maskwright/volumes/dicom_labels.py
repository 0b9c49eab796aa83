"""DICOM SEG and RTSTRUCT. Both place their segments plane by plane in the patient, and so on any image's grid."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.errors import FileError
from maskwright.volumes.base import Grid, affine_of, library
from maskwright.volumes.dicom_files import plane_steps, read_dataset
from maskwright.volumes.positions import resample_onto

_MOST_OFF_PLANE = 0.25
"""In slices. Further from one, a plane was drawn on another series."""
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_OTHER_SERIES = "Pair it with the series that it was drawn on, or export it as a label map on this one."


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
        if np.abs(points[axis] - index).max() > _MOST_OFF_PLANE or not 0 <= index < grid.shape[axis]:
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
