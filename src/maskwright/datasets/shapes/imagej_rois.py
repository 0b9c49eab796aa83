"""The geometry of an ImageJ ROI. Its coordinates are the corners of pixels, and it holds those whose centre it covers."""

from typing import TYPE_CHECKING

import numpy as np

from maskwright.datasets.shapes import outlines
from maskwright.schema.sample import Shape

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


def shape_of(roi: "ImagejRoi") -> tuple[Shape, float] | None:
    """The ROI without a name, and its area. None for points, angles, text, arrows and pictures."""
    kind = roi.roitype.name
    if roi.subtype.name in _DECORATIONS or kind not in (*_AREAS, *_LINES):
        return None
    if kind in _LINES:
        width = max(round(roi.float_stroke_width or roi.stroke_width), 1)
        return outlines.line("", _corners(roi, is_closed=False), width), 0.0
    if roi.multi_coordinates is not None:
        rings = path_rings(roi.multi_coordinates.tolist())
    elif kind in ("RECT", "OVAL"):
        rings = [_within_bounds(roi)]
    else:
        rings = [_corners(roi, is_closed=True)]
    rings = [outlines.checked(ring) for ring in rings if len(ring) > 2]
    if not rings:
        return None
    # A hole runs the other way round.
    return Shape("", "pixels", outlines.polygon(rings)), abs(sum(map(outlines.signed_area, rings)))


def _within_bounds(roi: "ImagejRoi") -> np.ndarray:
    """An oval, or a rectangle whose corners may be rounded."""
    if roi.subpixelrect:
        left, top, width, height = roi.xd, roi.yd, roi.widthd, roi.heightd
    else:
        left, top, width, height = roi.left, roi.top, roi.right - roi.left, roi.bottom - roi.top
    half = np.array([width, height]) / 2
    radii = half if roi.roitype.name == "OVAL" else np.minimum(half, roi.rounded_rect_arc_size / 2)
    if not radii.all():
        return outlines.box(left, top, left + width, top + height)
    arcs = outlines.ellipse(0, 0, *radii)
    return np.array([left, top]) + half + arcs + np.copysign(half - radii, arcs)


def _corners(roi: "ImagejRoi", *, is_closed: bool) -> np.ndarray:
    points = np.asarray(roi.coordinates(), np.float64)
    if roi.options & _SPLINE_FIT and len(points) > 2:
        return _spline(outlines.checked(points), is_closed=is_closed)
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
    shares = np.linspace(0, 1, _POINTS_ON_A_CURVE)[:, None]
    points = controls[:, None]
    while len(points) > 1:
        points = points[:-1] * (1 - shares) + points[1:] * shares
    return points[0]
