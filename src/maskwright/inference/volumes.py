"""A volume as the model must see it, and the model's outputs back on the volume's own grid."""

from collections.abc import Callable, Iterable, Iterator

import cv2
import numpy as np

from maskwright.io.images import read_pixels
from maskwright.io.preprocessing import (
    check_resampled_size,
    misread_spacing,
    prepare,
    sample_of,
    spacing_of,
    with_neighbours,
)
from maskwright.io.volume import VIEWS, VolumeRaster
from maskwright.schema.spec import Bands
from maskwright.schema.volume import AIR, UNIT, Shape3, VolumeSpec, show_spacing
from maskwright.tiler import Blended

Slabs = Callable[[Iterable[np.ndarray]], Iterator[Iterator[np.ndarray]]]
"""From arrays that the network takes to the outputs of each, as the tiler's `slabs` gives them."""
_FAR_FROM_USUAL = 4
"""Times the mean side of a voxel. Thin and thick slices differ by less."""


def predict_volume(image: VolumeRaster, spec: VolumeSpec, bands: Bands, slabs: Slabs) -> Iterator[Blended]:
    """The outputs for each slice of the image."""
    shape, spacing = image.grid.shape, spacing_of(image, spec)
    check_resampled_size(image.path, shape, spacing, spec)
    resampled = spec.resampled_shape(shape, spacing)

    def read(index: int) -> np.ndarray:
        return read_pixels(image, bands, image.slice_at(index))

    planes = _planes(prepare(read, shape, spacing, spec), spec, slabs)
    weights = np.ones(shape[1], np.float32), np.ones(shape[2], np.float32)
    for index, outputs in enumerate(_on_grid(_upright(planes, spec.slice_axis(spacing)), resampled[0], shape)):
        yield Blended(image.slice_at(index).slices, read(index), outputs, weights)


def _planes(voxels: np.ndarray, spec: VolumeSpec, slabs: Slabs) -> Iterator[np.ndarray]:
    """[channels, rows, columns] for each slice of a prepared volume."""
    if spec.in_slices:
        for of_slice in slabs(with_neighbours(voxels, index) for index in range(len(voxels))):
            yield np.concatenate(list(of_slice), 1)
        return
    for slab in next(slabs([voxels])):
        yield from map(np.copy, slab.swapaxes(0, 1))
        del slab  # With only copies handed out, this frees it before the next is filled.


def _upright(planes: Iterator[np.ndarray], slice_axis: int) -> Iterator[np.ndarray]:
    """Along the volume's own first axis, even if the model has cut its slices across another."""
    if slice_axis == 0:
        return planes
    whole = VIEWS[slice_axis].undo(np.stack([np.moveaxis(plane, 0, 2).astype(np.float16) for plane in planes]))
    return (np.ascontiguousarray(np.moveaxis(plane, 2, 0), np.float32) for plane in whole)


def _on_grid(planes: Iterator[np.ndarray], number: int, shape: Shape3) -> Iterator[np.ndarray]:
    """So many planes, interpolated to this shape. Both grids cover the same extent."""
    slices, rows, columns = shape
    lower = upper = next(planes)
    reached = 0
    for index in range(slices):
        position = min(max((index + 0.5) * number / slices - 0.5, 0), number - 1)
        while reached < position:
            lower, upper, reached = upper, next(planes), reached + 1
        outputs = upper if reached == position else upper + (lower - upper) * (reached - position)
        if outputs.shape[1:] != (rows, columns):
            outputs = np.stack(
                [cv2.resize(channel, (columns, rows), interpolation=cv2.INTER_LINEAR) for channel in outputs]
            )
        yield outputs


def volume_warnings(image: VolumeRaster, spec: VolumeSpec, bands: Bands) -> Iterator[str]:
    """Why its prediction may be wrong."""
    yield from image.file.warnings
    if spec.is_placed and not image.grid.is_placed:
        yield "A volume has no orientation in its header, so LPS is assumed."
    if not image.is_measured and not spec.given_spacing and spec.usual_spacing != UNIT:
        usual = show_spacing(spec.usual_spacing)
        yield f"A volume has no voxel spacing. It is assumed to be {usual} mm, unless you pass --spacing."

    if misread_spacing(image, spec):
        yield (
            f"Version 0.2.0 misread such volumes as having voxels of {show_spacing(spec.usual_spacing)} mm, so its model "
            "is given them that way. Sizes are measured by the header. Train again, or if it learned from other kinds "
            "of file, pass the header's size as --spacing."
        )

    zoom = np.cbrt(np.prod(np.divide(spacing_of(image, spec), spec.usual_spacing)))
    if not 1 / _FAR_FROM_USUAL < zoom < _FAR_FROM_USUAL:
        usual = show_spacing(spec.usual_spacing)
        yield f"A volume's voxels are far from the {usual} mm of training. If its header is wrong, pass --spacing."

    if spec.thick_axes and spec.slice_axis(spacing_of(image, spec)) not in spec.thick_axes:
        yield "A volume's slices lie in another plane than those of training."

    if any(spec.ct):
        sampled = sample_of(lambda index: read_pixels(image, bands, image.slice_at(index)), image.grid.shape)
        for values, ct in zip(np.nan_to_num(sampled), spec.ct, strict=True):
            if ct and ct.has_air and values.min() > AIR:
                yield "The model trained on CT, and a volume contains no air in Hounsfield units. Check that it is in those."
