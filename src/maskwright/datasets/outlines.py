"""Whether labels only trace the edges of objects, and leave their insides as background."""

import cv2
import numpy as np

from maskwright.datasets.layout.content import spread_over
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.window import middle

_SAMPLES_LOOKED_AT = 8
_MOST_OF_THE_STROKES = 0.7
_HOLLOW = 0.6
"""The share of an outline's area that its largest hole has. A thick ring and a network have less."""
_WITHOUT_BRANCHES = 0.7
"""The length around that hole, as a share of the length around the outline. A vessel with a loop has less."""


def are_closed_outlines(catalog: Catalog, background: int) -> bool:
    """Of all the classes but the one with this index."""
    painted = [sample for sample in catalog.samples if sample.pixels.sum() > sample.pixels[background]]
    shares = []
    for sample in spread_over(painted, _SAMPLES_LOOKED_AT):
        with SampleReader.of(sample, catalog.classes, catalog.bands) as reader:
            window = middle(reader.blocks())
            labels = reader.labels(window)
        shares.append(_share_in_outlines((labels != background) & (labels != IGNORE)))
    return bool(shares) and bool(np.median(shares) >= _MOST_OF_THE_STROKES)


def _share_in_outlines(strokes: np.ndarray) -> float:
    """By length."""
    contours, tree = cv2.findContours(strokes.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return 0
    parents = tree[0, :, 3].tolist()
    areas = [cv2.contourArea(contour) for contour in contours]
    lengths = [cv2.arcLength(contour, closed=True) for contour in contours]
    outlines = {
        outer
        for hole, outer in enumerate(parents)
        if outer >= 0 and areas[hole] >= _HOLLOW * areas[outer] and lengths[hole] >= _WITHOUT_BRANCHES * lengths[outer]
    }
    total = sum(length for length, outer in zip(lengths, parents, strict=True) if outer < 0)
    return sum(lengths[outer] for outer in outlines) / max(total, 1)
