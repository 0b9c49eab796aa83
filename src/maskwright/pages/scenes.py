"""Scenes in parts, as small layers that show where the held-out labels lie."""

import cv2
import numpy as np

from maskwright.pages.examples import Examples
from maskwright.rasters.display.previews import preview_of
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.cut import Cut

_TRAINED, _HELD_OUT, _GAP = range(3)
_MOST_SHOWN = 4


def scene_layers(catalog: Catalog, card: Card) -> Examples:
    """`photo`, `truth` and `sides`, for the scenes of which parts are held out."""
    found: dict[str, dict[str, np.ndarray]] = {}
    for sample in catalog.samples:
        if sample.cut and sample.cut.held_out and len(found) < _MOST_SHOWN:
            layers = preview_of(sample, card)
            found[sample.name] = layers | {"sides": _sides(sample.cut, layers["truth"].shape)}
    return found


def _sides(cut: Cut, shape: tuple[int, ...]) -> np.ndarray:
    sides = np.full(cut.part_of_cells.shape, _GAP, np.int16)
    sides[cut.apart_from(cut.held_out).cells] = _TRAINED
    sides[cut.inside(cut.held_out).cells] = _HELD_OUT
    sides[cut.class_of_cells == IGNORE] = IGNORE
    reach = np.ones((-(-len(sides) // shape[0]),) * 2, np.uint8)  # So that thin strokes survive the shrinking.
    return cv2.resize(cv2.dilate(sides, reach), shape[::-1], interpolation=cv2.INTER_NEAREST)
