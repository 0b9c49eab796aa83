"""Whole slides as a model trains on them: pieces of their labelled tissue, at its level."""

import math
from dataclasses import replace

import cv2
import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.io.pyramid import Level, size_at, tissue_of
from maskwright.io.sample_reader import SampleReader
from maskwright.io.sides import at_level
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import ModelSpec
from maskwright.schema.sample import GAP, UNLABELLED, Sample
from maskwright.schema.splits import SplitSide
from maskwright.schema.window import Window, blocks
from maskwright.support.cache import cache_key, common_cache
from maskwright.support.threads import in_threads, raising
from maskwright.training.store import class_counts

_COARSE_SIDE = 4096
"""The labels are looked for on a grid of at most this side."""
_PIECE = 1024
_MARGIN = 32
"""In pixels of the level, around the labelled tissue. Labels that lie this near to each other share a piece."""


def at_level_of(catalog: Catalog, spec: ModelSpec) -> Catalog:
    """Data without slides stays as it is."""
    return in_pieces(catalog, spec.microns, spec.downsample) if any(one.slide for one in catalog.samples) else catalog


def in_pieces(catalog: Catalog, microns: float | None, downsample: float | None) -> Catalog:
    """Each side of a spatial split has pieces of its own, and so has the gap between them. Test images are left out."""

    def pieces_of(sample: Sample) -> list[Sample]:
        if sample.slide is None:
            return [sample]
        level = sample.slide.downsample_for(microns, downsample)
        return [piece for side in _sides(sample) for piece in _pieces(side, level, catalog)]

    wanted = [sample for sample in catalog.samples if sample.split in (*Catalog.REFITTED, UNLABELLED)]
    samples = [piece for pieces in raising(in_threads("Finding tissue", pieces_of, wanted)) for piece in pieces]
    if not any(sample.split == "train" for sample in samples):
        raise MaskwrightError("All training labels lie on blank glass. Check them with `maskwright check --report`.")
    usual = float(np.median([one.sources.downsample or 1 for one in samples]))
    return replace(catalog, samples=tuple(samples), thickness=tuple(one and one / usual for one in catalog.thickness))


def _sides(slide: Sample) -> list[Sample]:
    if not slide.sides:
        return [replace(slide, cut=None)]
    trained, held_out = slide.sides
    gap = SplitSide(trained.cut, (), ~(trained.cells | held_out.cells))
    return [slide.on_side(trained, "train"), slide.on_side(held_out, "val"), slide.on_side(gap, GAP)]


def _pieces(slide: Sample, downsample: float, catalog: Catalog) -> list[Sample]:
    level, cache = at_level(slide, downsample), common_cache()
    key = cache_key("pieces", slide.digest, downsample, catalog.classes.model_dump_json())
    rows = cache.get(key)
    if rows is None:
        cache.put(key, rows := _find_pieces(slide, downsample, catalog))
    return [
        replace(
            level, window=window, digest=f"{slide.digest}-{cache_key(downsample, window)}", pixels=np.array(row[4:])
        )
        for row in rows
        for window in [Window(*row[:4].tolist())]
    ]


def _find_pieces(slide: Sample, downsample: float, catalog: Catalog) -> np.ndarray:
    """A row for each: its window, and about how many pixels of each class it has."""
    classes = catalog.classes
    step = math.ceil(max(slide.height, slide.width) / downsample / _COARSE_SIDE)
    with SampleReader.of(at_level(slide, step * downsample), classes, catalog.bands) as reader:
        assert isinstance(reader.image, Level)
        tissue, labels = tissue_of(reader.image.pyramid), reader.all_labels()
    is_labelled = labels != IGNORE if slide.has_label else np.ones(labels.shape, bool)
    is_drawn = (labels != IGNORE) & (labels != classes.empty_label)
    wanted = is_drawn | (is_labelled & tissue.under(reader.image.whole, step * downsample))
    reach = np.ones((2 * math.ceil(_MARGIN / step) + 1,) * 2, np.uint8)
    _, numbers, boxes, _ = cv2.connectedComponentsWithStats(cv2.dilate(wanted.view(np.uint8), reach))
    whole, rows = Window(0, 0, *size_at(slide.height, slide.width, downsample)), []
    for number, (left, top, width, height, _) in enumerate(boxes.tolist()[1:], 1):
        for block in blocks(height, width, max(1, _PIECE // step)):
            cells = block.inside(Window(top, left, height, width))
            window = Window(*(step * length for length in cells)).shared_with(whole)
            if window and (wanted[cells.slices] & (numbers[cells.slices] == number)).any():
                rows.append([*window, *class_counts(labels[cells.slices], classes) * step**2])
    return np.array(rows, np.int64)
