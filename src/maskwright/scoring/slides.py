"""Where a slide is scored, and how finely. Only the slide and its labels decide that, so all models meet the same pixels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.errors import FileError
from maskwright.io.masks import bounding_box
from maskwright.io.pyramid import Pyramid, Tissue
from maskwright.io.pyramid_writing import ADDED_DOWNSAMPLE
from maskwright.io.sample_reader import SampleReader
from maskwright.models.targets import Target
from maskwright.schema.classes import IGNORE
from maskwright.schema.sample import Sources
from maskwright.schema.spec import Bands
from maskwright.schema.window import Window
from maskwright.scoring.boundaries import MAX_PIXELS

_COARSE_SIDE = 2048
_MAX_SCORED_PIXELS = 1 << 26
"""More labelled pixels than this are sampled on a coarser level."""
_MAX_PIXELS_WITH_OBJECTS = 1 << 31


class Scored(NamedTuple):
    labelled: Tissue
    """The squares that may have a label."""
    downsample: int
    """Each scored pixel stands for a square of level 0 with this side."""

    def box(self, whole: Window) -> Window:
        """Around the labels, in `whole`, which is the slide at the downsample."""
        top, left, height, width = bounding_box(self.labelled.cells)
        scale = self.labelled.stride / self.downsample
        box = Window(int(top * scale), int(left * scale), math.ceil(height * scale) + 1, math.ceil(width * scale) + 1)
        return box.shared_with(whole) or whole

    def is_near(self, window: Window, downsample: float, margin: int) -> bool:
        """Whether a label lies within the margin of a window of the slide at this downsample."""
        top, left = max(window.top - margin, 0), max(window.left - margin, 0)
        around = Window(top, left, window.height + 2 * margin, window.width + 2 * margin)
        return self.labelled.is_in(around, downsample)


def what_is_scored(reader: SampleReader, target: Target, *, whole: bool) -> Scored:
    """`reader` reads all of level 0. Objects are scored there, as sampling would change them. Boundaries need it `whole`."""
    slide, label, classes = reader.image, reader.sources.label, target.classes
    assert isinstance(slide, Pyramid)
    if whole:
        if slide.whole.area > MAX_PIXELS:
            raise FileError(slide.path, f"has over {MAX_PIXELS:,} pixels, the limit for --boundaries. Leave that out.")
        return Scored(Tissue.all_of(slide), 1)
    step = slide.halved_to(_COARSE_SIDE)
    with reader.at(step) as coarse:
        cells = (coarse.all_labels() != IGNORE).view(np.uint8)
    pixels = int(cells.sum()) * step**2
    if label and label.shapes is None and slide.whole.area <= _MAX_SCORED_PIXELS:
        cells[:] = 1
    for shape in (label and label.shapes) or ():  # A thin one can lie between the cells' centres.
        if shape.kind == "geometry" and "bbox" in shape.data and classes.table.get(classes.drawn[shape.name]) != IGNORE:
            left, top, right, bottom = (max(int(end // step), 0) for end in shape.data["bbox"])
            cells[top : bottom + 1, left : right + 1] = 1
    labelled = Tissue(cv2.dilate(cells, np.ones((3, 3), np.uint8)) > 0, step)
    if target.has_instances and pixels > _MAX_PIXELS_WITH_OBJECTS:
        limit = f"has over {_MAX_PIXELS_WITH_OBJECTS:,} labelled pixels, the limit for scoring objects."
        raise FileError(slide.path, f"{limit} In QuPath, draw a `Region*` around what is annotated.")
    stored = [int(one) for one in slide.downsamples if one % 1 == 0]
    downsamples = (
        [1] if target.has_instances else stored if len(stored) > 1 else [ADDED_DOWNSAMPLE**n for n in range(4)]
    )
    return Scored(
        labelled, next((one for one in downsamples if pixels <= _MAX_SCORED_PIXELS * one**2), downsamples[-1])
    )


@contextmanager
def scored_reader(truth: Sources, target: Target, bands: Bands | None, *, whole: bool) -> Iterator[SampleReader]:
    """Of any labels. A slide's are read as they are scored."""
    with SampleReader(truth, target.classes, bands) as reader:
        if isinstance(reader.image, Pyramid):
            scored = what_is_scored(reader, target, whole=whole)
            level = reader.at(scored.downsample)
            level.labelled = scored.labelled
            yield level
        else:
            yield reader
