"""The range of an image's values, measured alike for training and for prediction."""

from typing import NamedTuple

import numpy as np

_GRID_POINTS = 4096
"""About this many pixels of each image are looked at."""
_OUTLIERS = 0.002
"""The fraction at each end that does not count, so that hot pixels do not set the range."""


class ValueRange(NamedTuple):
    low: float
    high: float

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    def __str__(self) -> str:
        return " to ".join(f"{end:.0f}" if 100 <= abs(end) < 1e9 else f"{end:.3g}" for end in self)


def on_grid(area: int) -> tuple[slice, slice]:
    """The index that thins out any window of an image with so many pixels."""
    stride = max(1, round((area / _GRID_POINTS) ** 0.5))
    return np.s_[::stride, ::stride]


def band_ranges(values: np.ndarray) -> np.ndarray:
    """The low and high end [2, bands] of `values` [pixels, bands], apart from NaN. NaN for a band with nothing else."""
    if not len(values):
        return np.full((2, values.shape[1]), np.nan)
    ordered = np.sort(values, axis=0)  # NaN goes last.
    counts = np.count_nonzero(~np.isnan(values), axis=0)
    outliers = (counts * _OUTLIERS).astype(int)
    return np.take_along_axis(ordered, np.stack([outliers, counts - 1 - outliers]), axis=0)
