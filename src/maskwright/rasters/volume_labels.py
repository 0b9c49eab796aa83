"""Labels of a volume that come as regions: named segments, or a file for each class or object."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from maskwright.rasters.base import naming_errors
from maskwright.rasters.raster import open_raster
from maskwright.rasters.regions import region_of
from maskwright.rasters.volume_rasters import VolumeRaster, on_grid_of
from maskwright.schema.mask_forms import Layers
from maskwright.schema.window import Window
from maskwright.volumes.dicom_files import is_dicom_label
from maskwright.volumes.dicom_labels import DicomLabel


class VolumeOverlay:
    """Regions drawn on each other, small over large. It answers as `regions.Overlay` does, but reads each file once."""

    def __init__(self, regions: Iterable[np.ndarray], codes: Sequence[int], whole: Window) -> None:
        self._codes = np.array([0, *codes], np.int32)
        places = [np.flatnonzero(region).astype(np.int32) for region in regions]
        on_top = np.zeros(whole.area, np.min_scalar_type(len(codes)))
        contested = np.zeros(whole.area, bool)
        for number, inside in sorted(enumerate(places, 1), key=lambda region: -len(region[1])):
            below = on_top[inside]
            contested[inside] |= (below > 0) & (self._codes[below] != self._codes[number])
            on_top[inside] = number
        self._on_top = on_top.reshape(whole.height, whole.width)
        self.overlap = int(contested.sum())

    def codes(self, window: Window) -> np.ndarray:
        return self._codes[self._on_top[window.slices]]

    def numbers(self, window: Window) -> np.ndarray:
        return self._on_top[window.slices].astype(np.int32)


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
    image.doubts += mask.doubts
    image.was_resampled |= mask.was_resampled
    return mask
