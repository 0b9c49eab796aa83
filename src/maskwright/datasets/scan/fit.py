"""Whether a label lies on its image."""

from pathlib import Path

from maskwright.datasets.shapes.features import fit_to_image
from maskwright.errors import FileError
from maskwright.rasters.base import Raster
from maskwright.rasters.placement import MOST_SHIFT, crs_remark, shift_on_map
from maskwright.schema.sample import Label
from maskwright.schema.window import blocks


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
    check_same_place(image, mask, "image")


def check_same_place(reference: Raster, mask: Raster, role: str) -> None:
    """`role` says what `reference` is to the mask, such as its image. A file without a place fits anywhere."""
    shift = shift_on_map(reference, mask)
    if shift > MOST_SHIFT:
        where = f"lies {shift:,.0f} pixels from its {role} on the map{crs_remark(reference, mask)}"
        raise Misfit(mask.path, f"{where}. Check that they belong together, and warp it to the {role}'s grid.")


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
