"""Labels of a volume that come as regions: named segments, or a file for each class or object."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from maskwright.rasters.base import naming_errors
from maskwright.rasters.raster import open_raster
from maskwright.rasters.regions import region_of
from maskwright.rasters.volume_rasters import VolumeRaster, on_grid_of
from maskwright.schema.mask_forms import Layers
from maskwright.volumes.dicom_files import is_dicom_label
from maskwright.volumes.dicom_labels import DicomLabel


def segment_names(path: Path) -> tuple[str, ...] | None:
    """Of a DICOM SEG, an RTSTRUCT or a `.seg.nrrd`. None for any other file."""
    if is_dicom_label(path):
        with naming_errors(path):
            return tuple(DicomLabel(path).names.values())
    if path.suffix.lower() not in (".nrrd", ".nhdr"):
        return None
    with open_raster(path) as mask:
        if not isinstance(mask, VolumeRaster):
            return None
        is_empty_segmentation = path.stem.lower().endswith(".seg") and not mask.file.segments and not mask.voxels.any()
        return tuple(segment.name for segment in mask.file.segments) or (() if is_empty_segmentation else None)


def segment_regions(path: Path, image: VolumeRaster) -> Iterator[np.ndarray]:
    """In the order of `segment_names`."""
    with naming_errors(path):
        if is_dicom_label(path):
            yield from DicomLabel(path).regions(image.grid)
        else:
            mask = _open_on(image, path)
            yield from (mask.voxels[..., segment.layer] == segment.value for segment in mask.file.segments)


def layer_regions(layers: Layers, image: VolumeRaster) -> Iterator[np.ndarray]:
    return (region_of(_open_on(image, layer.path)) for layer in layers.items)


def _open_on(image: VolumeRaster, path: Path) -> VolumeRaster:
    """The image is told what there is to say of the fit."""
    mask = on_grid_of(image, open_raster(path))
    assert isinstance(mask, VolumeRaster)
    image.warnings += mask.warnings
    image.was_resampled |= mask.was_resampled
    return mask
