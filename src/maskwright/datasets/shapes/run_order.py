"""Whether runs go down the columns or along the rows. Files do not say, and the wrong order gives a wrong mask."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np

from maskwright.datasets.layout.content import spread_over
from maskwright.errors import FileError
from maskwright.rasters.drawing import Runs
from maskwright.rasters.raster import open_raster
from maskwright.schema.sample import Label

_IMAGES_MEASURED = 24
_CLEARLY_SHORTER = 0.85
"""The wrong order tears a shape into stripes, or at the least shears it, and either lengthens its outline."""


def order_of_whole_shapes(pairs: dict[Path, Label]) -> Literal["columns", "rows", "unknown"]:
    """The one order that gives whole shapes at the images' size. On square images both do."""
    outline = np.zeros(2)  # For columns, and for rows.
    for path in spread_over([path for path, label in pairs.items() if label.shapes], _IMAGES_MEASURED):
        masks = [shape.data for shape in pairs[path].shapes or ()]
        with suppress(FileError), open_raster(path) as image:  # The scan names the file and the cause.
            if image.height != image.width and all(runs.end <= image.height * image.width for runs in masks):
                outline += [sum(open_pixels(runs, side) for runs in masks) for side in (image.height, image.width)]
    if outline.min() >= _CLEARLY_SHORTER * outline.max():
        return "unknown"
    return "rows" if outline.argmin() else "columns"


def open_pixels(runs: Runs, line_length: int) -> float:
    """How many of a mask's pixels have none of the mask beside them in the next line."""
    order = np.argsort(runs.starts)
    starts, lengths = runs.starts[order], runs.lengths[order]
    totals = np.cumsum(lengths)
    edges = np.stack([starts, starts + lengths], axis=1).ravel()
    covered_at_edges = np.stack([totals - lengths, totals], axis=1).ravel()
    covered = np.interp(edges + line_length, edges, covered_at_edges)
    return runs.area - float((covered[1::2] - covered[::2]).sum())
