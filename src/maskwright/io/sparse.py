"""Arrays of a slide's size, of which only the cells with content take memory, disk or time."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import pairwise, product
from tempfile import TemporaryFile, gettempdir

import numpy as np

from maskwright.schema.window import Window
from maskwright.support.files import naming_writes

CELL = 512
Place = tuple[int, ...]
"""A cell's row and column."""


class SparseArray:
    """`load` gives the window of each cell in `places`, and all else is `fill`. A row of cells is cached."""

    def __init__(
        self, whole: Window, fill: np.ndarray, places: Collection[Place], load: Callable[[Window], np.ndarray]
    ) -> None:
        self.whole, self.fill, self.places = whole, fill, places
        self._cell = lru_cache(whole.width // CELL + 2)(lambda place: load(self.window_of(place)))

    def window_of(self, place: Place) -> Window:
        top, left = place[0] * CELL, place[1] * CELL
        return Window(top, left, min(CELL, self.whole.height - top), min(CELL, self.whole.width - left))

    def _pieces(self, window: Window) -> Iterator[tuple[Place, Window]]:
        for place in product(*(range(span.start // CELL, (span.stop - 1) // CELL + 1) for span in window.slices)):
            piece = self.window_of(place).shared_with(window)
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
                values[piece.seen_from(window).slices] = cell[piece.seen_from(self.window_of(place)).slices]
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
        windows = (Window(y.start, x.start, y.stop - y.start, x.stop - x.start) for y, x in boxes)
        return [box for one in windows if (box := Window(*(CELL * side for side in one)).shared_with(self.whole))]


def _by_cell(indices: np.ndarray) -> list[tuple[int, slice]]:
    cells, starts = np.unique(indices // CELL, return_index=True)
    return list(zip(cells.tolist(), (slice(*ends) for ends in pairwise([*starts.tolist(), None])), strict=True))


class SparseScratch(SparseArray):
    """Windows are written in any order, and wait compressed in a temporary file. What is not written is `fill`."""

    def __init__(self, whole: Window, fill: np.ndarray) -> None:
        self._written: dict[Place, list[tuple[Window, int, int]]] = defaultdict(list)
        """Each piece, with its offset and length in the file."""
        self._file = TemporaryFile()  # noqa: SIM115
        super().__init__(whole, fill, self._written, self._load)

    def write(self, window: Window, values: np.ndarray) -> None:
        self._cell.cache_clear()
        with naming_writes(gettempdir()):
            for place, piece in self._pieces(window):
                content = np.ascontiguousarray(values[piece.seen_from(window).slices], self.fill.dtype).tobytes()
                start = self._file.seek(0, 2)
                self._written[place].append((piece, start, self._file.write(zlib.compress(content, 1))))

    def _load(self, cell: Window) -> np.ndarray:
        values = self._filled(cell.height, cell.width, self.fill.dtype)
        for piece, start, length in self._written[cell.top // CELL, cell.left // CELL]:
            self._file.seek(start)
            target = values[piece.seen_from(cell).slices]
            target[:] = np.frombuffer(zlib.decompress(self._file.read(length)), values.dtype).reshape(target.shape)
        return values

    def close(self) -> None:
        self._cell.cache_clear()
        self._file.close()
