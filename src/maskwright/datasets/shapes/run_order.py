"""Whether runs go down the columns or along the rows. Files do not say, and the wrong order gives a wrong mask."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright.datasets.layout.content import spread_over
from maskwright.errors import FileError
from maskwright.rasters.drawing import Runs
from maskwright.rasters.raster import Raster, open_raster
from maskwright.schema.sample import Label

_IMAGES_OPENED = 24
_CLEARLY_SHORTER = 0.85
"""The wrong order tears a shape into stripes, or at the least shears it, and either lengthens its outline."""
_CLEARLY_SHARPER = 1.2
_CLEARLY_SHARPER_IF_FEW = 2.0
_FEW_IMAGES = 8
_NEARLY_ALL = 0.8
_MOST_PIXELS_READ = 1 << 24
_STEP = 2
"""How many pixels to each side of an outline the image is compared at. Outlines are seldom exact."""


class Order(NamedTuple):
    down_columns: bool
    reason: str | None
    """None for a guess."""

    def applied_to(self, label: Label) -> Label:
        shapes = []
        for shape in label.shapes or ():
            shapes.append(replace(shape, data=replace(shape.data, down_columns=self.down_columns)))
        return replace(label, shapes=tuple(shapes))


def find_order(pairs: dict[Path, Label]) -> Order:
    """Once for a whole file. On square images both orders give sound shapes, so there the pictures must tell."""
    outline = np.zeros(2)  # For columns, and for rows.
    contrasts = []
    for path in spread_over([path for path, label in pairs.items() if label.shapes], _IMAGES_OPENED):
        masks = [shape.data for shape in pairs[path].shapes or ()]
        try:
            with open_raster(path) as image:
                if any(runs.end > image.height * image.width for runs in masks):
                    continue
                if image.height != image.width:
                    outline += [sum(open_pixels(runs, side) for runs in masks) for side in (image.height, image.width)]
                contrasts.append(_contrasts(masks, image))
        except FileError:  # The scan names the file and the cause.
            continue
    if outline.min() < _CLEARLY_SHORTER * outline.max():
        return Order(bool(outline.argmin() == 0), "only that gives whole shapes at the images' size")
    by_columns, by_rows = np.reshape(contrasts, (-1, 2)).T
    if is_clearly_sharper(by_columns, by_rows) or is_clearly_sharper(by_rows, by_columns):
        return Order(bool(by_columns.sum() > by_rows.sum()), "that lays the outlines on the images' edges")
    return Order(down_columns=True, reason=None)


def is_clearly_sharper(contrasts: np.ndarray, others: np.ndarray) -> bool:
    """In sum, and on nearly every image. A mirrored outline can meet an edge by chance, so few images must show more."""
    least = _CLEARLY_SHARPER if len(contrasts) >= _FEW_IMAGES else _CLEARLY_SHARPER_IF_FEW
    wins = (contrasts > others).sum()
    return bool(contrasts.sum() > least * others.sum() and wins >= _NEARLY_ALL * len(contrasts))


def open_pixels(runs: Runs, line_length: int) -> float:
    """How many of a mask's pixels have none of the mask beside them in the next line."""
    order = np.argsort(runs.starts)
    starts, lengths = runs.starts[order], runs.lengths[order]
    totals = np.cumsum(lengths)
    edges = np.stack([starts, starts + lengths], axis=1).ravel()
    covered_at_edges = np.stack([totals - lengths, totals], axis=1).ravel()
    covered = np.interp(edges + line_length, edges, covered_at_edges)
    return runs.area - float((covered[1::2] - covered[::2]).sum())


def _contrasts(masks: list[Runs], image: Raster) -> list[float]:
    """How much the image changes across the outlines, in each order, as a multiple of its mean change."""
    if image.height * image.width > _MOST_PIXELS_READ or min(image.height, image.width) <= 2 * _STEP:
        return [0.0, 0.0]
    pixels = np.nan_to_num(image.read()[..., :3].astype(np.float32)).clip(-1e9, 1e9)
    changes = [np.abs(after - before).sum(axis=2) for before, after in _across(pixels)]
    usual = float(np.mean([change.mean() for change in changes]))
    contrasts = []
    for down_columns in (True, False):
        inside = np.zeros((image.height, image.width), bool)
        for runs in masks:
            replace(runs, down_columns=down_columns).paint(inside, True)
        crossings = [before != after for before, after in _across(inside)]
        on_outline = np.concatenate([change[crosses] for change, crosses in zip(changes, crossings, strict=True)])
        contrasts.append(float(on_outline.mean()) / usual if usual and len(on_outline) else 1.0)
    return contrasts


def _across(array: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pairs of pixels a little apart, down and then sideways."""
    apart = 2 * _STEP
    return [(array[:-apart], array[apart:]), (array[:, :-apart], array[:, apart:])]
