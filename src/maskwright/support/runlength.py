"""Runs of equal values. Masks are mostly flat, so work done once a run is far less than once a pixel."""

import numpy as np


def runs(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Starts and lengths of the stretches over which all of these flat, non-empty arrays are constant."""
    size = arrays[0].size
    change = np.empty(size + 1, dtype=bool)
    change[0] = change[size] = True
    inner = change[1:size]
    np.not_equal(arrays[0][1:], arrays[0][:-1], out=inner)
    for array in arrays[1:]:
        inner |= array[1:] != array[:-1]
    edges = change.nonzero()[0]
    return edges[:-1], edges[1:] - edges[:-1]


def histogram(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values of an integer array, and their int64 counts."""
    flat = array.ravel()
    if not flat.size:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    starts, lengths = runs(flat)
    values, inverse = np.unique(flat[starts], return_inverse=True)
    return values.astype(np.int64), np.bincount(inverse, lengths).astype(np.int64)
