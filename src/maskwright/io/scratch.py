"""Arrays that wait in temporary files. Of a slide's, only the cells with content take memory, disk or time."""

import copy
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import pairwise, product
from tempfile import SpooledTemporaryFile, TemporaryFile, gettempdir
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from maskwright.io.raster import Read
from maskwright.schema.window import Window, window_of
from maskwright.support.files import naming_writes

_IN_MEMORY = 32 << 20
CELL = 512
Place = tuple[int, ...]
"""A cell's row and column."""


class Scratch:
    """Windows are written in any order. What is not written is 0."""

    def __init__(self, width: int, dtype: DTypeLike) -> None:
        self._width, self._dtype = width, np.dtype(dtype)
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._top = 0

    def below(self, rows: int) -> "Scratch":
        """Another in the same file, so that many take no more memory or open files than one."""
        other = copy.copy(self)
        other._top += rows
        return other

    def write(self, window: Window, values: np.ndarray) -> None:
        with naming_writes(gettempdir()):
            # A gap before it would take memory.
            if (self._top + window.top) * self._width * self._dtype.itemsize > _IN_MEMORY:
                self._file.rollover()
            for stretch in self._stretches(window, np.ascontiguousarray(values, self._dtype)):
                self._file.write(stretch.data)

    def read(self, window: Window) -> np.ndarray:
        values = np.zeros((window.height, window.width), self._dtype)
        for stretch in self._stretches(window, values):
            self._file.readinto(stretch.data)
        return values

    def _stretches(self, window: Window, values: np.ndarray) -> Iterator[np.ndarray]:
        """The bytes of `values` that lie together in the file, each once the file is at its place."""
        rows = values.reshape(1 if window.width == self._width else window.height, -1)
        for top, row in enumerate(rows, self._top + window.top):
            self._file.seek((top * self._width + window.left) * self._dtype.itemsize)
            yield row.view(np.uint8)

    def close(self) -> None:
        self._file.close()


class Spooled(NamedTuple):
    start: int
    length: int
    dtype: np.dtype
    shape: tuple[int, ...]


class Spool:
    """Whole arrays, compressed one after the other."""

    def __init__(self, *, starts_in_memory: bool) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY) if starts_in_memory else TemporaryFile()  # noqa: SIM115

    def write(self, values: np.ndarray, level: int = 1) -> Spooled:
        with naming_writes(gettempdir()):
            start = self._file.seek(0, 2)
            return Spooled(start, self._file.write(zlib.compress(values.tobytes(), level)), values.dtype, values.shape)

    def read(self, array: Spooled) -> np.ndarray:
        self._file.seek(array.start)
        return np.frombuffer(zlib.decompress(self._file.read(array.length)), array.dtype).reshape(array.shape)

    def close(self) -> None:
        self._file.close()


class SparseArray:
    """`load` gives the window of each cell in `places`, and all else is `fill`. A row of cells is cached."""

    def __init__(self, whole: Window, fill: np.ndarray, places: Collection[Place], load: Read) -> None:
        self.whole, self.fill, self.places = whole, fill, places
        self._cell = lru_cache(whole.width // CELL + 2)(lambda place: load(self.cell_at(place)))

    def cell_at(self, place: Place) -> Window:
        top, left = place[0] * CELL, place[1] * CELL
        return Window(top, left, min(CELL, self.whole.height - top), min(CELL, self.whole.width - left))

    def _pieces(self, window: Window) -> Iterator[tuple[Place, Window]]:
        for place in product(*(range(span.start // CELL, (span.stop - 1) // CELL + 1) for span in window.slices)):
            piece = self.cell_at(place).shared_with(window)
            assert piece is not None
            yield place, piece

    def _filled(self, height: int, width: int, dtype: np.dtype) -> np.ndarray:
        return np.full((height, width, *self.fill.shape), self.fill, dtype)

    def read(self, window: Window) -> np.ndarray:
        values = self._filled(window.height, window.width, self.fill.dtype)
        for place, piece in self._pieces(window):
            if place in self.places:
                cell = self._cell(place)
                if cell.dtype != values.dtype:  # Pixels of 8 bits are floats where some have no data.
                    values = values.astype(np.result_type(values, cell), copy=False)
                values[piece.seen_from(window).slices] = cell[piece.seen_from(self.cell_at(place)).slices]
        return values

    def take(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """The values where these rising rows and columns cross. None if no cell has content there."""
        values = None
        for (row, down), (column, across) in product(_by_cell(rows), _by_cell(columns)):
            if (row, column) in self.places:
                values = self._filled(len(rows), len(columns), self.fill.dtype) if values is None else values
                cell = self._cell((row, column))
                values[down, across] = cell.take(rows[down] % CELL, 0).take(columns[across] % CELL, 1)
        return values

    def boxes(self) -> list[Window]:
        """Around the cells with content. None touches another, so no connected region lies in two."""
        from scipy import ndimage

        covered = np.zeros((-(-self.whole.height // CELL), -(-self.whole.width // CELL)), bool)
        for place in self.places:
            covered[place] = True
        while True:
            boxes = ndimage.find_objects(ndimage.label(covered, np.ones((3, 3)))[0])
            if all(covered[box].all() for box in boxes):
                break
            for box in boxes:
                covered[box] = True
        scaled = (Window(*(CELL * side for side in window_of(box))) for box in boxes)
        return [box for one in scaled if (box := one.shared_with(self.whole))]


def _by_cell(indices: np.ndarray) -> list[tuple[int, slice]]:
    cells, starts = np.unique(indices // CELL, return_index=True)
    return list(zip(cells.tolist(), (slice(*ends) for ends in pairwise([*starts.tolist(), None])), strict=True))


class SparseScratch(SparseArray):
    """Windows are written in any order, and wait compressed in a temporary file. What is not written is `fill`."""

    def __init__(self, whole: Window, fill: np.ndarray) -> None:
        self._written: dict[Place, list[tuple[Window, Spooled]]] = defaultdict(list)
        self._spool = Spool(starts_in_memory=False)
        super().__init__(whole, fill, self._written, self._load)

    def write(self, window: Window, values: np.ndarray) -> None:
        self._cell.cache_clear()
        for place, piece in self._pieces(window):
            content = np.asarray(values[piece.seen_from(window).slices], self.fill.dtype)
            self._written[place].append((piece, self._spool.write(content)))

    def _load(self, cell: Window) -> np.ndarray:
        values = self._filled(cell.height, cell.width, self.fill.dtype)
        for piece, content in self._written[cell.top // CELL, cell.left // CELL]:
            values[piece.seen_from(cell).slices] = self._spool.read(content)
        return values

    def close(self) -> None:
        self._cell.cache_clear()
        self._spool.close()
