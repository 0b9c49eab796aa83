"""Spatial splits: holding out blocks or whole polygons of a few scenes, where no whole file can be spared."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from maskwright.io.images import open_image
from maskwright.io.masks import bounding_box
from maskwright.io.pyramid import Pyramid, tissue_of
from maskwright.io.sample_reader import SampleReader
from maskwright.io.sides import apart_from, at_level, with_cut
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.metrics import MIN_GROUPS
from maskwright.schema.sample import GAP, Digest, Sample
from maskwright.schema.spec import Bands
from maskwright.schema.splits import MAX_CELLS, PackedGrid, SpatialSplit
from maskwright.schema.window import Window

_MAX_SPARSE_FRACTION = 0.5
_MAX_REGIONS = 1000
_LOOKS_ALONG_A_CELL = 4
"""In a slide, whose labels are too large to read at full size."""
_SAME_REGION_WITHIN = 3
"""In cells. A stroke that another crosses stays one, and so does a polygon with a stripe of no data through it."""
_MIN_GAP = 8
"""In pixels."""
_MAX_GAP_FRACTION = 1 / 6
"""Of the scene's side."""
_UNRELATED = 0.1
"""Cohen's kappa between labels that lie some way apart. Below it, one says little of the other."""
_GAP_PER_RANGE = 1.25
_LAGS = 24
_BLOCKS = 64
_CLUSTER_PER_GAP = 3.5
"""With a fifth of the scene held out in clusters this wide, half of it is left to train on."""
_MIN_CLUSTERS = 4
_MAX_FILES = 12
_MIN_SIDE = 64
_MIN_SIDE_OF_SCENES = 768
"""A smaller image with no place on the map is one of a kind of images, and says most if it is held out whole."""
_FRACTION_OF_BLOCKS = 0.2
_FRACTION_OF_REGIONS = 0.3
_MAX_REGIONS_OF_A_CLASS = 40
_MIN_FRACTION_KEPT = 0.2
"""Of each class's pixels, for training."""


def stride_of(sample: Sample) -> int:
    return math.ceil(max(sample.height, sample.width) / MAX_CELLS)


def coarse_classes(sample: Sample, classes: Classes, bands: Bands) -> np.ndarray:
    """For each cell, a class that it holds, or IGNORE. No label is lost, however thin."""
    if sample.side:
        return sample.side.classes
    if sample.cut:
        return sample.cut.class_of_cells
    stride = stride_of(sample)
    cells = np.full((math.ceil(sample.height / stride), math.ceil(sample.width / stride)), IGNORE, np.int16)
    if sample.slide and stride > _LOOKS_ALONG_A_CELL:
        sample, stride = at_level(sample, stride / _LOOKS_ALONG_A_CELL), _LOOKS_ALONG_A_CELL
    with SampleReader.of(sample, classes, bands) as reader:
        for window in reader.blocks():
            largest, place = reader.labels(window), []
            for axis, span in enumerate(window.slices):
                numbers, starts = np.unique(np.arange(span.start, span.stop) // stride, return_index=True)
                largest = np.maximum.reduceat(largest, starts, axis)
                place.append(slice(numbers[0], numbers[-1] + 1))
            cells[tuple(place)] = np.maximum(cells[tuple(place)], largest)
    return cells


def cut_scene(cells: np.ndarray, stride: int, *, by_region: bool = False, overlap: bool = False) -> SpatialSplit:
    """`cells` has the scene's `coarse_classes`, of which some are labelled. Nothing is held out yet."""
    classes = PackedGrid.of(cells)
    if by_region or _is_sparse(cells):
        regions = _regions(cells.clip(max=1) if overlap else cells)  # Polygons that overlap stay together.
        if regions.max() <= _MAX_REGIONS:
            alone = tuple((number,) for number in range(1, regions.max() + 1))
            numbers = PackedGrid.of(regions)
            return SpatialSplit(kind="region", stride=stride, gap=0, classes=classes, numbers=numbers, clusters=alone)
    return _in_blocks(cells, stride)


def _without_glass(cells: np.ndarray, slide: Sample, classes: Classes) -> np.ndarray:
    """Or else most blocks would be glass, which says nothing of a model."""
    with open_image(slide.sources.images) as image:
        assert isinstance(image, Pyramid)
        kept = tissue_of(image).under(Window(0, 0, *cells.shape), stride_of(slide)) | (cells != classes.empty_label)
    return np.where(kept, cells, IGNORE) if (cells[kept] != IGNORE).any() else cells


def _in_blocks(cells: np.ndarray, stride: int, *, is_slide: bool = False) -> SpatialSplit:
    """A slide's regions are small scenes with much between them, so only they count towards its size."""
    classes, area = PackedGrid.of(cells), np.count_nonzero(cells != IGNORE) if is_slide else cells.size
    gap = _gap(cells, math.ceil(_MIN_GAP / stride), round(_MAX_GAP_FRACTION * math.sqrt(area)))
    blocks, clusters = _blocks(cells != IGNORE, gap)
    return SpatialSplit(
        kind="block", stride=stride, gap=gap, classes=classes, numbers=PackedGrid.of(blocks), clusters=clusters
    )


def _pairs(cells: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
    """All cells that lie so far apart, down and across."""
    first = np.concatenate([cells[:-lag].ravel(), cells[:, :-lag].ravel()])
    return first, np.concatenate([cells[lag:].ravel(), cells[:, lag:].ravel()])


def _is_sparse(cells: np.ndarray) -> bool:
    """Most has no label, and regions border more on that than on each other."""
    first, second = _pairs(cells, 1)
    borders_on_nothing = np.minimum(first, second)[first != second] == IGNORE
    return bool((cells != IGNORE).mean() < _MAX_SPARSE_FRACTION and borders_on_nothing.mean() > 0.5)


def _regions(cells: np.ndarray) -> np.ndarray:
    """Numbered from 1, class by class."""
    numbers = np.zeros(cells.shape, np.int32)
    reach = np.ones((_SAME_REGION_WITHIN,) * 2, np.uint8)
    for index in np.unique(cells[cells != IGNORE]).tolist():
        inside = cells == index
        _, found = cv2.connectedComponents(cv2.dilate(inside.view(np.uint8), reach))
        numbers[inside] = found[inside] + numbers.max()
    return numbers


def _gap(cells: np.ndarray, least: int, most: int) -> int:
    """A little more than the distance over which labels agree, which is about the width of a field."""
    most = max(least, most)
    for gap in np.unique(np.geomspace(least, most, _LAGS).round().astype(int)).tolist():
        if _kappa(*_pairs(cells, math.ceil(gap / _GAP_PER_RANGE))) < _UNRELATED:
            return gap
    return most


def _kappa(first: np.ndarray, second: np.ndarray) -> float:
    """Over the pairs that both have a label. With none of those, nothing shows that they are unrelated."""
    both = (first != IGNORE) & (second != IGNORE)
    if not both.any():
        return 1.0
    first, second = first[both], second[both]
    fractions = np.bincount(np.concatenate([first, second])) / (2 * len(first))
    by_chance = fractions @ fractions
    return float(((first == second).mean() - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0


def _blocks(is_labelled: np.ndarray, gap: int) -> tuple[np.ndarray, tuple[tuple[int, ...], ...]]:
    """A grid over the labelled area: each cell's block, and the blocks of each cluster. None is narrower than the gap."""
    top, left, height, width = bounding_box(is_labelled)
    side = math.sqrt(width * height)
    block_side = max(side / math.sqrt(_BLOCKS), gap)
    cluster_side = min(max(block_side, _CLUSTER_PER_GAP * gap), side / math.sqrt(_MIN_CLUSTERS))
    per_cluster = max(1, min(math.ceil(cluster_side / block_side), int(cluster_side / gap)))

    def places(length: int) -> np.ndarray:
        return np.arange(length) * max(1, round(length / cluster_side)) * per_cluster // length

    rows, columns = places(height), places(width)
    across = columns[-1] + 1
    grid = np.zeros(is_labelled.shape, np.int32)
    grid[top : top + height, left : left + width] = 1 + rows[:, None] * across + columns
    with_labels = np.unique(grid[is_labelled])
    clusters = defaultdict(list)
    for number, place in enumerate(with_labels.tolist(), 1):
        row, column = divmod(place - 1, across)
        clusters[row // per_cluster, column // per_cluster].append(number)
    numbers = np.where(np.isin(grid, with_labels), np.searchsorted(with_labels, grid) + 1, 0)
    return numbers, tuple(map(tuple, clusters.values()))


class Cluster(NamedTuple):
    """Parts of one scene that are held out together."""

    group: str
    parts: tuple[int, ...]
    pixels: np.ndarray


def can_be_cut(samples: Sequence[Sample]) -> bool:
    are_large = all(min(sample.height, sample.width) >= _MIN_SIDE and not sample.scan for sample in samples)
    return len(samples) <= _MAX_FILES and are_large


def are_few_scenes(samples: Sequence[Sample]) -> bool:
    """Too few for an interval, so that holding out one of them would say less than parts of all."""
    are_scenes = all(sample.footprint or sample.window.area >= _MIN_SIDE_OF_SCENES**2 for sample in samples)
    return are_scenes and len({sample.membership.unit for sample in samples}) < MIN_GROUPS and can_be_cut(samples)


def with_cuts(samples: Sequence[Sample], classes: Classes, bands: Bands, *, by_region: bool = False) -> list[Sample]:
    """Each scene in parts. A file that shows the same ground or image as an earlier one shares its cut, or waits."""
    done: dict[str, Sample] = {}
    for sample in sorted(samples, key=lambda sample: -sample.pixels.sum()):
        twins = [one for one in done.values() if one.cut and _show_the_same(one, sample)]
        if twins:
            is_alike = len(twins) == 1 and _have_the_same_labels(twins[0], sample)
            sample = replace(sample, cut=twins[0].cut, group=twins[0].group) if is_alike else replace(sample, split=GAP)
        elif sample.pixels.any():
            cells, stride = coarse_classes(sample, classes, bands), stride_of(sample)
            if sample.slide and (cells[cells != IGNORE] == classes.empty_label).any() and not by_region:
                cut = _in_blocks(_without_glass(cells, sample, classes), stride, is_slide=True)
            else:
                cut = cut_scene(cells, stride, by_region=by_region, overlap=classes.overlap)
            sample = replace(sample, cut=cut.replace(combinations=classes.combinations), group=sample.name)
        done[sample.name] = sample
    return [done[sample.name] for sample in samples]


def _show_the_same(one: Sample, other: Sample) -> bool:
    return one.membership.original == other.membership.original or one.name in other.membership.overlaps


def _have_the_same_labels(one: Sample, other: Sample) -> bool:
    """As two dates of one place have."""
    return one.window == other.window and Digest.parse(one.digest).label == Digest.parse(other.digest).label


def clusters_of(samples: Sequence[Sample]) -> list[Cluster]:
    """In an order that is random, and the same on every run."""
    classes = len(samples[0].pixels)
    found = []
    for group, cut in _cuts_by_group(samples).items():
        by_part = np.argsort(cut.part_of_cells, None, kind="stable")
        cells = np.split(by_part, np.bincount(cut.part_of_cells.ravel(), minlength=cut.parts + 1).cumsum())
        for parts in cut.clusters:
            found.append(Cluster(group, parts, cut.pixels(np.concatenate([cells[part] for part in parts]), classes)))
    return [found[index] for index in np.random.RandomState(0).permutation(len(found))]


def _cuts_by_group(samples: Sequence[Sample]) -> dict[str, SpatialSplit]:
    return {sample.group: sample.cut for sample in sorted(samples, key=lambda one: one.name) if sample.cut}


def holding_out(samples: Sequence[Sample], clusters: Sequence[Cluster]) -> list[Sample]:
    parts: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for cluster in clusters:
        parts[cluster.group] += cluster.parts
    return [with_cut(one, one.cut.holding_out(parts[one.group])) if one.cut else one for one in samples]


def choose_clusters(samples: Sequence[Sample]) -> list[Cluster]:
    """A fraction of the blocks, and of each class's regions. Each class stays in training, and is held out if it can be."""
    clusters, cuts = clusters_of(samples), _cuts_by_group(samples)
    totals = np.sum([cluster.pixels for cluster in clusters], axis=0)
    left = {group: apart_from(cut, ()).pixels(len(totals)) for group, cut in cuts.items()}
    chosen: list[Cluster] = []

    def take(candidates: Sequence[Cluster], wanted: int) -> None:
        for cluster in candidates:
            taken = tuple(part for one in chosen if one.group == cluster.group for part in one.parts)
            if not wanted or cluster.parts[0] in taken:
                continue
            then = left | {cluster.group: apart_from(cuts[cluster.group], taken + cluster.parts).pixels(len(totals))}
            if (sum(then.values()) >= _MIN_FRACTION_KEPT * totals).all():
                left.update(then)
                chosen.append(cluster)
                wanted -= 1

    blocks = [cluster for cluster in clusters if cuts[cluster.group].kind == "block"]
    regions = [cluster for cluster in clusters if cuts[cluster.group].kind == "region"]
    take(blocks, max(1, round(_FRACTION_OF_BLOCKS * len(blocks))))
    for index in np.flatnonzero(totals).tolist():
        of_class = [cluster for cluster in regions if cluster.pixels.argmax() == index]
        take(of_class, min(round(_FRACTION_OF_REGIONS * len(of_class)), _MAX_REGIONS_OF_A_CLASS))
        if not any(cluster.pixels[index] for cluster in chosen):
            take([cluster for cluster in clusters if cluster.pixels[index]], 1)
    return chosen


def describe_parts(samples: Sequence[Sample]) -> str:
    cuts = _cuts_by_group(samples).values()
    held, parts = sum(len(cut.held_out) for cut in cuts), sum(cut.parts for cut in cuts)
    gap = max(cut.gap * cut.stride for cut in cuts)
    if not gap:
        return f"Held out {held:,} of {parts:,} whole polygons or strokes for validation."
    return f"Held out {held:,} of {parts:,} blocks for validation, with a gap of {gap:,} pixels that is not trained on."
