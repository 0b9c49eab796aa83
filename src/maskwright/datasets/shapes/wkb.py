"""Well-known binary geometries of two dimensions, as GDAL hands them over."""

import io
import math
import struct
from typing import Any

import numpy as np

from maskwright.datasets.shapes.features import Geometry

_TYPES = dict(
    enumerate(
        ("Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection"), 1
    )
)
_POINT_BYTES = 16


def parse_wkb(data: bytes) -> Geometry:
    return _geometry(io.BytesIO(data))


def _geometry(stream: io.BytesIO) -> Geometry:
    order = "<" if stream.read(1) == b"\1" else ">"

    def integer() -> int:
        return struct.unpack(f"{order}I", stream.read(4))[0]

    def points(number: int) -> list[Any]:
        return np.frombuffer(stream.read(number * _POINT_BYTES), f"{order}f8").reshape(number, 2).tolist()

    kind = _TYPES.get(integer())
    if kind is None:
        raise ValueError("a feature is a surface in three dimensions, and not a polygon, a line or a point")
    if kind == "Point":
        (point,) = points(1)
        return {"type": kind, "coordinates": [] if math.isnan(point[0]) else point}
    if kind == "LineString":
        return {"type": kind, "coordinates": points(integer())}
    if kind == "Polygon":
        return {"type": kind, "coordinates": [points(integer()) for _ in range(integer())]}
    members = [_geometry(stream) for _ in range(integer())]
    if kind == "GeometryCollection":
        return {"type": kind, "geometries": members}
    return {"type": kind, "coordinates": [member["coordinates"] for member in members]}
