"""Spatial splits of a scene, and the fingerprints by which a run knows its training images again."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from maskwright.schema.classes import IGNORE
from maskwright.schema.record import Record
from maskwright.schema.window import Window
from maskwright.support.codecs import pack, unpack

MAX_CELLS = 1024
"""Along a side of a grid over a scene. In a larger scene, a cell is a square of several pixels."""
PartKind = Literal["block", "region"]
"""Squares of the scene, or where labels are sparse, whole polygons and strokes."""
_CELL = np.dtype("<i2")
_UNIT_CORNERS = np.array([[0, 1, 1, 0], [0, 0, 1, 1]])


class PackedGrid(Record):
    """Small integers, compressed into text."""

    rows: int = Field(gt=0, le=MAX_CELLS)
    columns: int = Field(gt=0, le=MAX_CELLS)
    packed: str

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Damage shows on loading, where the file can be named."""
        self.unpacked()
        return self

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        packed = pack(values.astype(_CELL).tobytes())
        return cls(rows=values.shape[0], columns=values.shape[1], packed=packed)

    def unpacked(self) -> np.ndarray:
        content = unpack(self.packed, _CELL.itemsize * self.rows * self.columns)
        return np.frombuffer(content, _CELL).reshape(self.rows, self.columns)


class SpatialSplit(Record):
    kind: PartKind
    stride: int
    """The side of a cell, in pixels."""
    gap: int
    """In cells. Labels this near to a held-out part are not trained on."""
    classes: PackedGrid
    """A label index that each cell holds, or IGNORE."""
    numbers: PackedGrid
    """The part of each cell, from 1, or 0."""
    clusters: tuple[tuple[int, ...], ...]
    """Parts that are held out together, because a gap around each would cost too much."""
    held_out: tuple[int, ...] = ()
    combinations: tuple[tuple[int, ...], ...] | None = None
    """As `Classes` had them."""

    @cached_property
    def class_of_cells(self) -> np.ndarray:
        return self.classes.unpacked()

    @cached_property
    def part_of_cells(self) -> np.ndarray:
        return self.numbers.unpacked()

    @property
    def parts(self) -> int:
        return sum(map(len, self.clusters))

    def pixels(self, cells: np.ndarray, classes: int) -> np.ndarray:
        """As `Sample.pixels`, with so many entries. Exact only if a cell is one pixel. `cells` is a mask, or flat positions."""
        labels = self.class_of_cells.ravel()[cells.ravel()]
        counts = np.bincount(labels[labels != IGNORE], minlength=classes) * self.stride**2
        if self.combinations is None:
            return counts[:classes]
        by_class = np.zeros(classes, np.int64)
        for label in np.flatnonzero(counts).tolist():
            by_class[list(self.combinations[label]) or -1] += counts[label]
        return by_class

    def fits(self, scene: Window) -> bool:
        return self.part_of_cells.shape == (math.ceil(scene.height / self.stride), math.ceil(scene.width / self.stride))

    def holding_out(self, parts: tuple[int, ...]) -> "SpatialSplit":
        return self.model_copy(update={"held_out": tuple(sorted(parts))})


@dataclass(frozen=True, eq=False)
class SplitSide:
    """The cells of a scene whose labels a sample keeps. It keeps all of the scene's pixels. `io/sides.py` makes it."""

    cut: SpatialSplit
    parts: tuple[int, ...]
    """If it is held out."""
    cells: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        return np.where(self.cells, self.cut.class_of_cells, IGNORE)

    def pixels(self, classes: int) -> np.ndarray:
        return self.cut.pixels(self.cells, classes)

    def digest(self) -> str:
        return hashlib.sha256(np.packbits(self.cells).data).hexdigest()[:16]


class Footprint(NamedTuple):
    """The ground that an image covers."""

    crs: str
    """As WKT or a code. Empty if the file names none."""
    to_map: tuple[float, ...]
    """A matrix [2, 3] from fractions of the image's width and height."""

    def on_map(self, fractions: np.ndarray = _UNIT_CORNERS) -> np.ndarray:
        """Both are [2, points]."""
        matrix = np.reshape(self.to_map, (2, 3))
        return matrix[:, :2] @ fractions + matrix[:, 2:]

    def in_image(self, points: np.ndarray) -> np.ndarray:
        matrix = np.reshape(self.to_map, (2, 3))
        return np.linalg.solve(matrix[:, :2], points - matrix[:, 2:])


class ImageFingerprint(Record):
    """Of an image that a run trains on."""

    digest: str = ""
    """Of its file."""
    fingerprint: str = ""
    minority: float = 0
    """The fraction of its labelled pixels that are not of its commonest class."""
    footprint: Footprint | None = None
    labelled: PackedGrid | None = None
    """1 where it has labels. None stands for everywhere."""
    stride: tuple[float, float] = (1, 1)
    """The fraction of its width and of its height that a cell of that grid takes."""


class SeenImages(Record):
    """The images whose labels shaped a model. Its folder holds them as `seen.json`."""

    images: tuple[ImageFingerprint, ...] = ()
    is_complete: bool = True
    """Whether an image that matches none of them is sure to be unseen."""

    def without_places(self) -> "SeenImages":
        """A model folder is passed on, so it does not tell where its scenes lie. Their crops are then not known again."""
        return SeenImages(
            images=tuple(one.replace(footprint=None) for one in self.images),
            is_complete=self.is_complete and not any(one.footprint for one in self.images),
        )
