"""The plane geometry that formats share. Points are arrays [count, 2] of x and y."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from shapely import affinity

from maskwright.schema.sample import Shape

LINE_WIDTH = 3
"""In pixels, for a format whose lines have no width. Thinner ones are hard to learn."""
_ELLIPSE_POINTS = 180
_FARTHEST_PIXEL = 1e7


def box(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> np.ndarray:
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_POINTS, endpoint=False)
    return np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1)


def rotated(points: np.ndarray, degrees: float, about: np.ndarray | None = None) -> np.ndarray:
    """The points rotated clockwise on an image, about a point or else about their mean."""
    origin = "centroid" if about is None else tuple(about)
    return shapely.get_coordinates(affinity.rotate(shapely.multipoints(points), degrees, origin))


def area(ring: Any) -> float:
    return float(shapely.polygons(ring).area)


def signed_area(ring: Any) -> float:
    """The area, which is negative for a ring that runs the other way round."""
    return area(ring) if shapely.linearrings(ring).is_ccw else -area(ring)


def checked(points: Any) -> np.ndarray:
    """Points in pixels as an array. ValueError for anything else."""
    array = np.asarray(points, np.float64)
    if array.ndim != 2 or array.shape[1] != 2 or not (np.abs(array) < _FARTHEST_PIXEL).all():
        raise ValueError("a shape has no x y points, or points far outside any image")
    return array


def line(name: str, points: np.ndarray, width: int = LINE_WIDTH) -> Shape:
    corners = [(x, y) for x, y in checked(points).tolist()]
    return Shape(name, "line", (corners * 2 if len(corners) == 1 else corners, width))


def polygon(rings: Sequence[np.ndarray]) -> dict[str, Any]:
    """A GeoJSON polygon that covers what lies within an odd count of the rings."""
    return {"type": "Polygon", "coordinates": [[*ring.tolist(), ring[0].tolist()] for ring in rings]}
