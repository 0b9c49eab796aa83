"""The polygons of a sparse mask of any size, whole across its cells."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from maskwright.io.gdal import gdal
from maskwright.io.scratch import SparseArray
from maskwright.schema.window import Window

Rings = list[np.ndarray]
"""A polygon: the corners [x, y] of its outline along the pixels' edges, and then of each hole. Each ring is closed."""
_MAX_CORNERS = 1_000_000
"""A polygon with more is cut along a row of cells, so that memory has a bound."""


def trace(mask: SparseArray) -> Iterator[tuple[int, Rings]]:
    """Each region of one value above 0 whose pixels share sides. Only those that a row of cells leaves open are held."""
    held: dict[int, list[Rings]] = defaultdict(list)
    for _, places in groupby(sorted(mask.places), lambda place: place[0]):
        for cell in map(mask.cell_at, places):
            corner, beyond = (cell.left, cell.top), (cell.left + cell.width, cell.top + cell.height)
            for value, rings in _in_cell(mask.read(cell), cell):
                if (rings[0] == corner).any() or (rings[0] == beyond).any():
                    held[value].append(rings)
                else:
                    yield value, rings
        pieces, held = held, defaultdict(list)
        for value, own in pieces.items():
            for rings in _joined(own):
                if rings[0][:, 1].max() == beyond[1] and sum(map(len, rings)) < _MAX_CORNERS:
                    held[value].append(rings)
                else:
                    yield value, rings
    yield from ((value, rings) for value, own in held.items() for rings in own)


def _in_cell(values: np.ndarray, cell: Window) -> list[tuple[int, Rings]]:
    from rasterio import features

    if (values == values[0, 0]).all():
        box = np.array([(0, 0), (0, 1), (1, 1), (1, 0), (0, 0)]) * values.shape[::-1]
        shapes: list[Any] = [({"coordinates": [box]}, values[0, 0])] if values[0, 0] > 0 else []
    else:
        with gdal():
            shapes = list(features.shapes(values, values > 0))
    corner = cell.left, cell.top
    return [(int(value), [np.array(ring, int) + corner for ring in one["coordinates"]]) for one, value in shapes]


def _joined(pieces: list[Rings]) -> list[Rings]:
    """A piece's holes are final, so only the outlines take part in the union."""
    import shapely

    if len(pieces) == 1:
        return pieces
    outlines = [shapely.polygons(rings[0]) for rings in pieces]
    parts = shapely.get_parts(shapely.union_all(outlines))
    joined = [
        [_corners(shapely.get_coordinates(ring).astype(int)) for ring in shapely.get_rings(part)] for part in parts
    ]
    with_holes = [number for number, rings in enumerate(pieces) if len(rings) > 1]
    if with_holes:
        inside = shapely.STRtree(shapely.point_on_surface([outlines[number] for number in with_holes]))
        for part, piece in inside.query(parts, "contains").T.tolist():
            joined[part] += pieces[with_holes[piece]][1:]
    return joined


def _corners(ring: np.ndarray) -> np.ndarray:
    """Without the points at which it only crosses into another cell."""
    is_upright = np.diff(ring[:, 0]) == 0
    corners = ring[:-1][is_upright != np.roll(is_upright, 1)]
    return np.concatenate([corners, corners[:1]])
