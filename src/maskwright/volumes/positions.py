"""Comparing two grids, and moving voxels from one to the other by their positions."""

from itertools import product

import numpy as np

from maskwright.volumes.base import Grid

MOST_SHIFT = 0.51
"""In voxels. Programs disagree by half a voxel about where a grid starts."""
_MOST_POINTS = 100_000


def shift_between(grid: Grid, other: Grid) -> float:
    """For grids of one shape: by how many voxels the same index lies apart, at most."""
    corners = np.array([(*corner, 1) for corner in product(*((0, side - 1) for side in grid.shape))]).T
    return float(np.abs(grid.to(other) @ corners - corners).max())


def are_same(grid: Grid, other: Grid) -> bool:
    return grid.shape == other.shape and shift_between(grid, other) <= MOST_SHIFT


def resample_onto(values: np.ndarray, source: Grid, target: Grid, *, smooth: bool = False) -> np.ndarray:
    """[slices, rows, columns, bands] on the target, and 0 outside the source. Unless `smooth`, the nearest value."""
    from scipy.ndimage import affine_transform

    matrix = target.to(source).round(6)  # So that a centre that lies on a border falls the same way everywhere.
    bands = [
        affine_transform(band, matrix, output_shape=target.shape, order=int(smooth), mode="grid-constant")
        for band in np.moveaxis(values.astype(np.float32) if smooth else values, 3, 0)
    ]
    return np.stack(bands, 3)


def fraction_outside(values: np.ndarray, source: Grid, target: Grid) -> float:
    """Of the voxels that are not 0."""
    places = np.flatnonzero(values.any(3))
    if not len(places):
        return 0.0
    indices = np.unravel_index(places[:: 1 + len(places) // _MOST_POINTS], source.shape)
    matrix = source.to(target)
    there = (matrix[:3, :3] @ np.array(indices)).T + matrix[:3, 3]
    return float(((there < -1) | (there > target.shape)).any(1).mean())
