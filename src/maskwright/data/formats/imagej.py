"""ImageJ's ROIs: `.roi` files, and zips of them. They name neither their image nor, as a rule, a class."""

import re
import struct
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from maskwright.data import notes
from maskwright.data.formats import base, geometry
from maskwright.data.formats.base import Candidate, DrawnShape, Row, ShapeFile, ShapeFormat, Table
from maskwright.data.text import fold, read_within, tidy
from maskwright.errors import FileError
from maskwright.schema.classes import MODEL_MADE
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat

if TYPE_CHECKING:
    from roifile import ImagejRoi

_AREAS = ("POLYGON", "FREEHAND", "TRACED", "RECT", "OVAL")
_LINES = ("LINE", "POLYLINE", "FREELINE")
_DECORATIONS = ("TEXT", "ARROW", "IMAGE")
_SPLINE_FIT = 1
_MOVE, _CLOSE = 0, 4
_POINTS_BY_STEP = {_MOVE: 1, 1: 1, 2: 2, 3: 3, _CLOSE: 0}
"""The steps of a Java path: a move, a line, two kinds of curve, and the way back to the start."""
_POINTS_ON_A_CURVE = 16
_MAX_BYTES = 256 << 20
ROI_WORD = re.compile(r"(?<![a-z])(roi[ _-]?sets?|rois?|outlines?)(?![a-z])|roiset")
ON_SEVERAL_SLICES = "lie on several slices of a stack. Save each slice with a set of its own."
_COUNTER = re.compile(r"[\d\s_.#()-]+$")


def shape_of(roi: "ImagejRoi") -> tuple[Shape, float] | None:
    """The ROI without a name, and its area. None for points, angles, text, arrows and images."""
    kind = roi.roitype.name
    if roi.subtype.name in _DECORATIONS or kind not in (*_AREAS, *_LINES):
        return None
    if kind in _LINES:
        width = max(round(roi.float_stroke_width or roi.stroke_width), 1)
        return geometry.line("", _corners(roi, is_closed=False), width), 0.0
    if roi.multi_coordinates is not None:
        rings = path_rings(roi.multi_coordinates.tolist())
    elif kind in ("RECT", "OVAL"):
        rings = [_within_bounds(roi)]
    else:
        rings = [_corners(roi, is_closed=True)]
    rings = [geometry.checked(ring) for ring in rings if len(ring) > 2]
    if not rings:
        return None
    # A hole runs the other way round.
    return Shape("", "pixels", geometry.polygon(rings)), abs(sum(map(geometry.signed_area, rings)))


def _within_bounds(roi: "ImagejRoi") -> np.ndarray:
    """An oval, or a rectangle whose corners may be rounded."""
    if roi.subpixelrect:
        left, top, width, height = roi.xd, roi.yd, roi.widthd, roi.heightd
    else:
        left, top, width, height = roi.left, roi.top, roi.right - roi.left, roi.bottom - roi.top
    half = np.array([width, height]) / 2
    radii = half if roi.roitype.name == "OVAL" else np.minimum(half, roi.rounded_rect_arc_size / 2)
    if not radii.all():
        return geometry.box(left, top, left + width, top + height)
    arcs = geometry.ellipse(0, 0, *radii)
    return np.array([left, top]) + half + arcs + np.copysign(half - radii, arcs)


def _corners(roi: "ImagejRoi", *, is_closed: bool) -> np.ndarray:
    points = np.asarray(roi.coordinates(), np.float64)
    if roi.options & _SPLINE_FIT and len(points) > 2:
        return _spline(geometry.checked(points), is_closed=is_closed)
    return points


def _spline(points: np.ndarray, *, is_closed: bool) -> np.ndarray:
    """The file has only the handles. The curve is cubic, and spaces them by the root of their distance."""
    from scipy.interpolate import CubicSpline

    if is_closed:
        points = np.concatenate([points, points[:1]])
    steps = np.sqrt(np.linalg.norm(np.diff(points, axis=0), axis=1)).clip(min=0.001)
    places = np.concatenate([[0], np.cumsum(steps)])
    curve = CubicSpline(places, points, bc_type="periodic" if is_closed else "natural")
    return curve(np.linspace(0, places[-1], _POINTS_ON_A_CURVE * len(points)))


def path_rings(numbers: list[float]) -> list[np.ndarray]:
    """The rings of a composite ROI. roifile would refuse the curves that an oval leaves in one."""
    rings: list[list[np.ndarray]] = []
    place = 0
    while place < len(numbers):
        step = int(numbers[place])
        if step not in _POINTS_BY_STEP:
            raise ValueError("a composite outline is damaged")
        end = place + 1 + 2 * _POINTS_BY_STEP[step]
        points = np.reshape(numbers[place + 1 : end], (_POINTS_BY_STEP[step], 2))
        place = end
        if step == _MOVE:
            rings.append([])
        if len(points) > 1:
            points = _bezier(np.array([rings[-1][-1], *points]))
        rings[-1].extend(points)
    return [np.array(ring) for ring in rings]


def _bezier(controls: np.ndarray) -> np.ndarray:
    fractions = np.linspace(0, 1, _POINTS_ON_A_CURVE)[:, None]
    points = controls[:, None]
    while len(points) > 1:
        points = points[:-1] * (1 - fractions) + points[1:] * fractions
    return points[0]


def _is_imagej(file: Candidate) -> bool:
    if file.suffix != ".zip":
        return file.suffix == ".roi"
    members = base.member_names(file.path)
    if not members:  # So that a damaged one is reported.
        return ROI_WORD.search(fold(file.path.stem)) is not None
    return all(name.suffix.lower() == ".roi" for name in members)


def _read_imagej(file: Candidate, _: LabelFormat) -> ShapeFile:
    from roifile import ImagejRoi

    rows: list[Row] = []
    found = ShapeFile(file.path, tables=[Table(file.path, rows)])
    for stem, content in _contents(file):
        try:
            roi = ImagejRoi.frombytes(content)
        except struct.error:
            raise ValueError("an outline is cut short") from None
        shape_and_area = shape_of(roi)
        if shape_and_area is None:
            found.passed_over["point or other mark"] += 1
            continue
        found.regions.append(DrawnShape(*shape_and_area))
        plane = (0 if roi.c_position else roi.position, roi.z_position, roi.t_position)
        rows.append({"name": tidy(roi.name or stem), "group": roi.group, "plane": plane})
    if file.suffix == ".zip":
        with zipfile.ZipFile(file.path) as archive:  # The ROI Manager saves without the comment.
            found.is_model_made = archive.comment == MODEL_MADE.encode()
    if any(region.shape.kind == "line" for region in found.regions):
        message = "Lines among these outlines are drawn at their width. If they only measure something, delete them."
        notes.warn("shapes", message, file.path)
    if not found.regions:
        notes.leave_out("ImageJ file(s) without an outline", file.path)
    return found


def are_on_one_plane(files: Sequence[ShapeFile]) -> bool:
    """An outline has a place in a stack, in depth and in time. 0 stands for any."""
    by_axis = zip(*(row["plane"] for file in files for row in file.tables[0].rows), strict=True)
    return all(len(set(places) - {0}) <= 1 for places in by_axis)


def outline_table(files: Sequence[ShapeFile], image: Path) -> list[Table]:
    """One table for all of an image's outlines."""
    if not are_on_one_plane(files):
        raise FileError(files[0].path, f"has outlines that {ON_SEVERAL_SLICES}")
    return [Table(files[0].path, _attributes(image.stem, [row for file in files for row in file.tables[0].rows]))]


def _contents(file: Candidate) -> list[tuple[str, bytes]]:
    if file.suffix == ".zip":
        return [(name.stem, data) for name, data in base.read_members(file.path, {".roi"}, _MAX_BYTES).items()]
    return [(file.path.stem, read_within(file.path, _MAX_BYTES))]


def _attributes(image_stem: str, outlines: list[Row]) -> list[Row]:
    """`name` as it is, and `kind` without the counter: `cell` for `cell-3`. ImageJ's own `0012-0034` has neither.

    A name that repeats, such as `grade 2`, has no counter.
    """
    uses = Counter(outline["name"] for outline in outlines)
    has_counters = all(number == 1 for name, number in uses.items() if _COUNTER.search(name))
    rows = []
    for outline in outlines:
        name = re.sub(rf"(?i)^{re.escape(image_stem)}($|[\s_.-]+)", "", outline["name"])
        kind = _COUNTER.sub("", name)
        if not kind:
            name = ""
        rows.append({"kind": kind if has_counters else name, "name": name, "group": outline["group"]})
    return rows


IMAGEJ = ShapeFormat(_is_imagej, _read_imagej, outline_table, comes_second=lambda _: True)
