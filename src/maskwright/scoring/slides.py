"""Scoring a slide. Only the slide and its labels decide where, and how finely, so all models meet the same pixels."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.errors import FileError
from maskwright.inference.evidence import Evidence
from maskwright.inference.predictor import Predictor
from maskwright.inference.slides import for_model, glass_index
from maskwright.io.masks import bounding_box
from maskwright.io.pyramid import CoarseMask, Level, Pyramid
from maskwright.io.pyramid_writing import ADDED_DOWNSAMPLE
from maskwright.io.sample_reader import SampleReader
from maskwright.io.scratch import SparseScratch
from maskwright.io.sides import at_level, has_labels_in
from maskwright.models.targets import Target
from maskwright.schema.classes import IGNORE
from maskwright.schema.sample import Sample, Sources
from maskwright.schema.spec import Bands
from maskwright.schema.window import Window
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.boundaries import MAX_PIXELS
from maskwright.scoring.image_counter import (
    Asked,
    as_records,
    count_parts,
    count_window,
    record_type,
)

_COARSE_SIDE = 2048
_MAX_SCORED_PIXELS = 1 << 26
"""More labelled pixels than this are sampled on a coarser level."""
_MAX_PIXELS_WITH_OBJECTS = 1 << 31
_MAX_OBJECT_SIDE = 256
"""So far around a slide's labels is predicted too, so that the objects that reach them are whole."""


class Scored(NamedTuple):
    labelled: CoarseMask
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


def _what_is_scored(reader: SampleReader, target: Target, *, whole: bool) -> Scored:
    """`reader` reads all of level 0. Objects are scored there, as sampling would change them. Boundaries need it `whole`."""
    slide, label, classes = reader.image, reader.sources.label, target.classes
    assert isinstance(slide, Pyramid)
    if whole:
        if slide.whole.area > MAX_PIXELS:
            raise FileError(slide.path, f"has over {MAX_PIXELS:,} pixels, the limit for --boundaries. Leave that out.")
        return Scored(CoarseMask.all_of(slide), 1)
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
    labelled = CoarseMask(cv2.dilate(cells, np.ones((3, 3), np.uint8)) > 0, step)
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
            scored = _what_is_scored(reader, target, whole=whole)
            level = reader.at(scored.downsample)
            level.labelled = scored.labelled
            yield level
        else:
            yield reader


def count_slide(predictor: Predictor, slide: Sample, full: SampleReader, asked: Asked) -> ScoreAccumulator:
    """What is near its labels is predicted as `predict` does it, and counted as `score` counts that mask."""
    config, is_image_level = predictor.config, slide.sources.has_image_level_label
    level = for_model(full.image, config)
    assert isinstance(level, Level)
    scored = _what_is_scored(full, asked.target, whole=bool(asked.boundaries))
    settings = predictor.postprocessing.settings(config)
    margin = max(settings.min_size, _MAX_OBJECT_SIDE * (asked.target.has_instances or settings.drops_instances))

    side = None if margin else at_level(slide, level.downsample).side

    def is_needed(tile: Window) -> bool:
        if is_image_level or settings.largest_only:
            return True
        return scored.is_near(tile, level.downsample, margin) and (not side or has_labels_in(side, tile))

    glass = np.zeros((), record_type(asked.target))
    glass["index"], glass["confidence"] = glass_index(config.classes), 100
    evidence = Evidence(level, predictor.target, with_regions=bool(asked.thresholds))
    with closing(SparseScratch(level.whole, glass)) as mask:
        for part in asked.mask(predictor, evidence.watch(predictor.parts(level, needed=is_needed)), level):
            mask.write(part.window, as_records(part, asked.target))
            evidence.add_mask(part)

        scene = at_level(slide, scored.downsample)
        rows, columns = level.under_centres(scene.window[2:], scored.downsample)

        def read(window: Window) -> np.ndarray:
            found = mask.take(rows[window.slices[0]], columns[window.slices[1]])
            return np.full((window.height, window.width), glass) if found is None else found

        reader = full.at(scored.downsample).turn_to(scene)
        reader.labelled = scored.labelled
        if slide.side and slide.side.parts:
            return count_parts(scene, reader, read, asked, config)
        scene = replace(scene, window=scored.box(scene.window))
        counter = count_window(scene, reader, read, asked, config)
    return counter.finish_image(slide, evidence, asked.thresholds, lambda: full.at(level.downsample).all_labels())
