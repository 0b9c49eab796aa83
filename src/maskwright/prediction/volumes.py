"""Predicting a volume: resampled to the model's spacing, tiled, and resampled back to its own grid, slice by slice."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.rasters.images import read_pixels
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.bands import Bands
from maskwright.schema.volume import AIR, UNIT, Shape3, Spacing, VolumeSpec, show_spacing
from maskwright.tiling.tiler import Blended
from maskwright.volumes.orientation import VIEWS
from maskwright.volumes.preparing import check_resampled_size, prepare, sample_of, with_neighbours

Slabs = Callable[[np.ndarray], Iterator[Tensor]]
"""From an array that the network takes to its outputs, as the tiler's `slabs` gives them."""
_FAR_FROM_USUAL = 4
"""Times the mean side of a voxel. Thin and thick slices differ by less."""


def predict_volume(image: VolumeRaster, spec: VolumeSpec, bands: Bands, slabs: Slabs) -> Iterator[Blended]:
    """The outputs for each slice of the image."""
    shape, spacing = image.grid.shape, _spacing_of(image, spec)
    check_resampled_size(image.path, shape, spacing, spec)
    resampled = spec.resampled_shape(shape, spacing)

    def read(index: int) -> np.ndarray:
        return read_pixels(image, bands, image.slice_at(index))

    planes = _planes(prepare(read, shape, spacing, spec), spec, slabs)
    weights = torch.ones(shape[1]), torch.ones(shape[2])
    for index, outputs in enumerate(_on_grid(_upright(planes, spec.slice_axis(spacing)), resampled[0], shape)):
        yield Blended(image.slice_at(index).slices, read(index), outputs, weights)


def _planes(voxels: np.ndarray, spec: VolumeSpec, slabs: Slabs) -> Iterator[Tensor]:
    """[channels, rows, columns] for each slice of a prepared volume."""
    if spec.in_slices:
        for index in range(len(voxels)):
            yield torch.cat(list(slabs(with_neighbours(voxels, index))), 1)
        return
    for slab in slabs(voxels):
        yield from map(torch.clone, slab.unbind(1))
        del slab  # With only copies handed out, this frees it before the next is filled.


def _upright(planes: Iterator[Tensor], slice_axis: int) -> Iterator[Tensor]:
    """Along the volume's own first axis, even if the model has cut its slices across another."""
    if slice_axis == 0:
        return planes
    whole = VIEWS[slice_axis].undo(np.stack([plane.half().movedim(0, 2).numpy() for plane in planes]))
    return (torch.from_numpy(plane.copy()).movedim(2, 0).float() for plane in whole)


def _on_grid(planes: Iterator[Tensor], number: int, shape: Shape3) -> Iterator[Tensor]:
    """So many planes, interpolated to this shape. Both grids cover the same extent."""
    slices, rows, columns = shape
    lower = upper = next(planes)
    reached = 0
    for index in range(slices):
        position = min(max((index + 0.5) * number / slices - 0.5, 0), number - 1)
        while reached < position:
            lower, upper, reached = upper, next(planes), reached + 1
        outputs = upper if reached == position else upper.lerp(lower, reached - position)
        if outputs.shape[1:] != (rows, columns):
            outputs = F.interpolate(outputs[None], (rows, columns), mode="bilinear")[0]
        yield outputs


def _spacing_of(image: VolumeRaster, spec: VolumeSpec) -> Spacing:
    """What training was told stands in for a header that says nothing, or only 1 x 1 x 1."""
    if spec.given_spacing and not image.is_given_spacing and image.spacing == UNIT:
        return image.reorientation.spacing(spec.given_spacing)
    return image.spacing if image.is_measured else spec.assumed_spacing


def volume_warnings(image: VolumeRaster, spec: VolumeSpec, bands: Bands) -> Iterator[str]:
    """Why its prediction may be wrong."""
    yield from image.file.warnings
    if spec.is_placed and not image.grid.is_placed:
        yield "A volume does not say which way it lies. It is taken to run to the head, the back and the left."
    if not image.is_measured and not spec.given_spacing and spec.usual_spacing != UNIT:
        usual = show_spacing(spec.usual_spacing)
        yield f"A volume does not say how large its voxels are. They are taken to be {usual} mm, unless you pass --spacing."

    zoom = np.cbrt(np.prod(np.divide(_spacing_of(image, spec), spec.usual_spacing)))
    if not 1 / _FAR_FROM_USUAL < zoom < _FAR_FROM_USUAL:
        usual = show_spacing(spec.usual_spacing)
        yield f"A volume's voxels are far from the {usual} mm of training. If its header is wrong, pass --spacing."

    if spec.thick_axes and spec.slice_axis(_spacing_of(image, spec)) not in spec.thick_axes:
        yield "A volume's slices lie in another plane than those of training."

    if any(spec.ct):
        sampled = sample_of(lambda index: read_pixels(image, bands, image.slice_at(index)), image.grid.shape)
        for values, ct in zip(np.nan_to_num(sampled), spec.ct, strict=True):
            if ct and ct.has_air and values.min() > AIR:
                yield "The model trained on CT, and a volume holds no air in Hounsfield units. Check that it is in those."
