"""A check for formats that do not say on how large an image their shapes were drawn."""

from pathlib import Path

import numpy as np

from maskwright.datasets.layout.content import spread_over
from maskwright.errors import FileError
from maskwright.rasters.raster import open_raster
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label

_IMAGES_OPENED = 16
_MOST_OVERHANG = 0.05
"""As a share of the image's side. People do click a little past the edge."""


def warn_of_overhang(pairs: dict[Path, Label], notes: Notes) -> None:
    """Outlines that reach well past the right or lower edge were drawn before the image was shrunk, cut or turned."""
    for path in spread_over(list(pairs), _IMAGES_OPENED):
        right, bottom = _reach(pairs[path])
        try:
            with open_raster(path) as image:
                height, width = image.height, image.width
        except FileError:  # The scan names the file and the cause.
            continue
        if max(right / width, bottom / height) > 1 + _MOST_OVERHANG:
            message = (
                f"These outlines reach to {bottom:.0f}x{right:.0f} (height x width), but their image is "
                f"{height}x{width}. If it was resized, cut or turned, or is another picture, the labels are wrong. Use the original."
            )
            notes.warn("size", message, pairs[path].path, path)


def _reach(label: Label) -> np.ndarray:
    rings = [ring for shape in label.shapes or () if shape.kind == "pixels" for ring in shape.data["coordinates"]]
    return np.concatenate([[[0, 0]], *rings]).max(axis=0)
