"""A 2-D array that is too large for memory, in a temporary file."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile, gettempdir

import numpy as np
from numpy.typing import DTypeLike

from maskwright.schema.window import Window
from maskwright.support.files import naming_writes

_IN_MEMORY = 32 << 20


class Scratch:
    """Windows are written in any order, and can be read once they are."""

    def __init__(self, width: int, dtype: DTypeLike) -> None:
        self._width, self._dtype = width, np.dtype(dtype)
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115

    def write(self, window: Window, values: np.ndarray) -> None:
        with naming_writes(gettempdir()):
            for stretch in self._stretches(window, np.ascontiguousarray(values, self._dtype)):
                self._file.write(stretch.data)

    def read(self, window: Window) -> np.ndarray:
        values = np.empty((window.height, window.width), self._dtype)
        for stretch in self._stretches(window, values):
            self._file.readinto(stretch.data)
        return values

    def _stretches(self, window: Window, values: np.ndarray) -> Iterator[np.ndarray]:
        """The bytes of `values` that lie together in the file, each once the file is at its place."""
        rows = values.reshape(1 if window.width == self._width else window.height, -1)
        for top, row in enumerate(rows, window.top):
            self._file.seek((top * self._width + window.left) * self._dtype.itemsize)
            yield row.view(np.uint8)

    def close(self) -> None:
        self._file.close()
