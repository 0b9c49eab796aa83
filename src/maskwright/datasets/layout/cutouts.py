"""Recognising masks that are photos with a transparent background, so that their alpha is the label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright.datasets.layout.content import spread_over
from maskwright.datasets.layout.looks import Look, look_of_region
from maskwright.errors import FileError
from maskwright.rasters.base import Raster
from maskwright.rasters.raster import open_raster
from maskwright.rasters.regions import opaque_in
from maskwright.schema.catalog import Notes
from maskwright.schema.mask_forms import Cutout
from maskwright.schema.sample import Label
from maskwright.schema.window import blocks, middle

_CUTOUTS_LOOKED_AT = 12


def with_cutouts(labels: Mapping[Path, Label], notes: Notes) -> dict[Path, Label]:
    if not are_cutouts([label.path for label in labels.values() if label.is_plain_mask]):
        return dict(labels)
    notes.assume("The masks are cut-outs of photos, so their alpha is the mask. What is half opaque or more is set.")
    return {key: replace(label, form=Cutout()) if label.is_plain_mask else label for key, label in labels.items()}


def are_cutouts(paths: Sequence[Path]) -> bool:
    """Flat colours on a transparent ground could be classes, so one such file speaks against all."""
    looks = []
    for path in spread_over(paths, _CUTOUTS_LOOKED_AT):
        try:
            with open_raster(path) as picture:
                if not picture.alpha or picture.dtype.kind != "u":
                    return False
                looks.append(_look_of_opaque_part(picture))
        except FileError:  # The scan names the file and the cause.
            continue
    return "mask" not in looks and looks.count("photo") > looks.count(None)


def _look_of_opaque_part(picture: Raster) -> Look | None:
    window = middle(blocks(picture.height, picture.width))
    opaque = opaque_in(picture, window)
    if not opaque.any():
        return "blank"
    look = look_of_region(picture.read(window)[..., :-1], opaque)
    return None if look == "photo" and np.all(opaque) else look
