"""Whether a label lies on its image."""

from pathlib import Path

import numpy as np

from maskwright.datasets.shapes.geojson import fit_to_image
from maskwright.errors import FileError
from maskwright.rasters.raster import Raster
from maskwright.schema.sample import Label
from maskwright.schema.window import blocks

_MOST_SHIFT = 1.5
"""In pixels. Programs disagree by half a pixel about where a grid starts."""


class Misfit(FileError):
    """A label does not lie on its image."""

    blank = False
    """Whether it is a mask with nothing in it."""


def check_size(image: Raster, label: Path, height: int, width: int) -> None:
    if (height, width) == (image.height, image.width):
        return
    remedy = "Export the labels again at the image's size."
    if (width, height) == (image.height, image.width):
        remedy = (
            f"The sides are swapped, which points to EXIF rotation (the image's orientation is {image.orientation}). "
            "Save both upright."
        )
    sizes = f"is {height}x{width} (height x width), but its image is {image.height}x{image.width}"
    raise Misfit(label, f"{sizes}. {remedy}")


def check_mask_fits(image: Raster, mask: Raster) -> None:
    try:
        check_size(image, mask.path, mask.height, mask.width)
    except Misfit as misfit:
        misfit.blank = not any(mask.read(window).any() for window in blocks(mask.height, mask.width))
        raise
    shift = shift_on_map(image, mask)
    if shift > _MOST_SHIFT:
        raise Misfit(mask.path, f"lies {shift:,.0f} pixels from its image on the map. Warp it to the image's grid.")


def shift_on_map(image: Raster, mask: Raster) -> float:
    """How many of the image's pixels lie between its corners and the mask's. 0 unless both have a place."""
    if not (image.geo and image.geo.transform and image.geo.crs and mask.geo and mask.geo.transform and mask.geo.crs):
        return 0.0
    corners = np.array([[0, 0, 1], [image.width, image.height, 1]]).T
    on_map = np.reshape(mask.geo.transform[:9], (3, 3)) @ corners
    in_image = np.linalg.solve(np.reshape(image.geo.transform[:9], (3, 3)), on_map)
    return float(np.abs(in_image - corners).max())


def place_features(image: Raster, label: Label) -> Label:
    """The label's map features that lie on this image, in the image's own coordinates."""
    try:
        placed = fit_to_image(label, image)
    except FileError:
        raise
    except Exception as error:  # PROJ's errors have no public type.
        raise Misfit(label.path, f"cannot be moved to its image's CRS ({error}). Check both CRSs.") from None
    if not placed.shapes:
        raise Misfit(label.path, "has no feature on its image. Check the CRS of both.")
    return placed
