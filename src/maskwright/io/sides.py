"""The sides of a spatial split: which of a scene's pixels keep their labels."""

import math
from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np

from maskwright.io.masks import bounding_box
from maskwright.io.pyramid import size_at
from maskwright.schema.classes import IGNORE
from maskwright.schema.sample import Sample
from maskwright.schema.splits import SpatialSplit, SplitSide
from maskwright.schema.window import Window

_MARGIN_OF_PARTS = 64
"""In pixels. A part is shown with this much of its surroundings."""


def inside(cut: SpatialSplit, parts: tuple[int, ...]) -> SplitSide:
    return SplitSide(cut, parts, np.isin(cut.part_of_cells, np.array(parts, int), kind="table"))


def apart_from(cut: SpatialSplit, parts: tuple[int, ...]) -> SplitSide:
    """All that lies beyond the gap around them."""
    reach = np.ones((2 * cut.gap + 1,) * 2, np.uint8)
    return SplitSide(cut, (), cv2.dilate(inside(cut, parts).cells.view(np.uint8), reach) == 0)


def with_cut(sample: Sample, cut: SpatialSplit | None) -> Sample:
    sides = (apart_from(cut, cut.held_out), inside(cut, cut.held_out)) if cut and cut.held_out else None
    return replace(sample, cut=cut, sides=sides)


def at_level(slide: Sample, downsample: float) -> Sample:
    """A whole slide as it was read, with its window, its counts and its split in pixels of this downsample."""

    def scaled(cut: SpatialSplit) -> SpatialSplit:
        return cut.model_copy(update={"stride": cut.stride / downsample})  # Only here is it no whole number.

    level = replace(
        slide,
        sources=replace(slide.sources, downsample=downsample),
        window=Window(0, 0, *size_at(slide.height, slide.width, downsample)),
        pixels=np.ceil(slide.pixels / downsample**2).astype(np.int64),
        smallest_object=math.ceil(slide.smallest_object / downsample**2),
        side=slide.side and replace(slide.side, cut=scaled(slide.side.cut)),
    )
    return with_cut(level, slide.cut and scaled(slide.cut))


def no_larger_than(sample: Sample, side: int) -> Sample:
    """A slide at a level with no longer side. Any other sample as it is."""
    is_large_slide = sample.slide and not sample.sources.downsample and max(sample.height, sample.width) > side
    return at_level(sample, math.ceil(max(sample.height, sample.width) / side)) if is_large_slide else sample


def under(cut: SpatialSplit, window: Window, cells: np.ndarray) -> np.ndarray:
    """The value in `cells` for each pixel of a window of the scene."""
    rows, columns = ((np.arange(span.start, span.stop) // cut.stride).astype(int) for span in window.slices)
    return cells.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def kept_by(side: SplitSide, window: Window) -> np.ndarray:
    """For each pixel of a window of the scene."""
    return under(side.cut, window, side.cells)


def has_labels_in(side: SplitSide, window: Window) -> bool:
    stride = side.cut.stride
    cells = tuple(slice(int(span.start // stride), int((span.stop - 1) // stride) + 1) for span in window.slices)
    return bool((side.cells[cells] & (side.cut.class_of_cells[cells] != IGNORE)).any())


def each_part(sample: Sample) -> Iterator[Sample]:
    """Of the held-out side of a scene, each in a window of its own. Any other sample is its own one part."""
    if sample.side is None:
        yield sample
        return
    cut = sample.side.cut
    for number in sample.side.parts:
        side = inside(cut, (number,))
        yield replace(
            sample.on_side(side, sample.split),
            window=_box(side, sample.window),
            membership=sample.membership._replace(unit=f"{sample.group}, {cut.kind} {number}"),
        )


def _box(side: SplitSide, scene: Window) -> Window:
    top, left, height, width = (round(length * side.cut.stride) for length in bounding_box(side.cells))
    bottom, right = top + height + _MARGIN_OF_PARTS, left + width + _MARGIN_OF_PARTS
    top, left = max(top - _MARGIN_OF_PARTS, 0), max(left - _MARGIN_OF_PARTS, 0)
    return Window(top, left, min(bottom, scene.height) - top, min(right, scene.width) - left)
