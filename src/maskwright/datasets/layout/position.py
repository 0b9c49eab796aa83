"""Pairing labels with images by their place on the map or in the patient, where names say nothing."""

from pathlib import Path

from maskwright.datasets.shapes.features import fit_to_image
from maskwright.errors import FileError
from maskwright.rasters.base import Raster
from maskwright.rasters.composed import open_image
from maskwright.rasters.raster import grid_of, open_raster
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.sample import Label, Sources
from maskwright.volumes.positions import are_same


def images_under(label: Label, images: list[Sources]) -> list[Path]:
    """The georeferenced images that a label lies on. A label with no place of its own fits only a lone scene."""
    lone = len(images) == 1
    fits = []
    for sources in images:
        try:
            with open_image(sources.images) as image:
                if isinstance(image, VolumeRaster):
                    fits += [sources.path] if lone or _is_on_grid(label, image) else []
                    continue
                if image.geo is None or image.geo.transform is None:
                    return [sources.path] if lone and label.shapes else []
                if _lies_on(label, image, lone=lone):
                    fits.append(sources.path)
        except FileError:  # The scan names the file and the cause.
            continue
    return fits


def _lies_on(label: Label, image: Raster, *, lone: bool) -> bool:
    assert image.geo is not None
    if label.shapes is not None:
        return bool(fit_to_image(label, image).shapes)
    with open_raster(label.path) as mask:
        if mask.whole != image.whole:
            return False
        if mask.geo is None or not mask.geo.transform:
            return lone
        return bool(mask.geo.transform.almost_equals(image.geo.transform))


def _is_on_grid(label: Label, image: VolumeRaster) -> bool:
    grid = grid_of(label.path)
    return grid is not None and grid.is_placed and image.grid.is_placed and are_same(grid, image.grid)
