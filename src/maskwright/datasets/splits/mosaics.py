"""Georeferenced files that overlap or adjoin."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maskwright.rasters.placement import moved_between
from maskwright.schema.traces import Footprint

_MOST_AT_ONE_PLACE = 32
"""More files with the very same place have had it copied into them."""
_SLACK = 0.02
"""Of a side. Tiles that adjoin can share a pixel, or lack one."""


class Meeting(NamedTuple):
    first: int
    second: int
    overlaps: bool


def believable(footprints: Sequence[Footprint | None]) -> list[Footprint | None]:
    uses = Counter(footprints)
    return [footprint if uses[footprint] <= _MOST_AT_ONE_PLACE else None for footprint in footprints]


def boxes_of(footprints: Sequence[Footprint | None], crs: str | None = None) -> np.ndarray:
    """[files, 2, 2]: the least and the largest x and y, in `crs` or else the commonest. NaN without a place."""
    if crs is None:
        crs = max(uses := Counter(one.crs for one in footprints if one), key=uses.__getitem__, default="")
    boxes = np.full((len(footprints), 2, 2), np.nan)
    for index, footprint in enumerate(footprints):
        if footprint:
            corners = moved_between(footprint.on_map(), footprint.crs, crs)
            boxes[index] = corners.min(1), corners.max(1)
    return boxes


def shared_sides(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[others, 2]: how much of the smaller one's width and height two boxes share. Below 0, they lie apart."""
    shared = np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])
    return shared / np.minimum(box[1] - box[0], others[:, 1] - others[:, 0])


def overlap(sides: np.ndarray) -> np.ndarray:
    return sides.min(1) > _SLACK


def meetings(boxes: np.ndarray) -> Iterator[Meeting]:
    """Each pair that overlaps or adjoins."""
    placed = np.flatnonzero(~np.isnan(boxes[:, 0, 0]))
    from_west = placed[np.argsort(boxes[placed, 0, 0], kind="stable")]
    wests = boxes[from_west, 0, 0]
    for rank, index in enumerate(from_west.tolist()):
        west, east = boxes[index, :, 0]
        later = from_west[rank + 1 : np.searchsorted(wests, east + _SLACK * (east - west), side="right")]
        sides = shared_sides(boxes[index], boxes[later])
        meets = sides.min(1) >= -_SLACK
        for other, overlaps in zip(later[meets].tolist(), overlap(sides[meets]).tolist(), strict=True):
            yield Meeting(index, other, overlaps)


def across(members: Sequence[int], boxes: np.ndarray) -> list[int]:
    """In the order of their places along the mosaic's longer side."""
    centres = boxes[list(members)].mean(1)
    axis = int(np.ptp(centres, axis=0).argmax())
    return [members[rank] for rank in np.lexsort((centres[:, 1 - axis], centres[:, axis]))]
