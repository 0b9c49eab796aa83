"""Cutting a scene into blocks, or where its labels are sparse, into whole polygons and strokes."""

import math
from collections import defaultdict

import cv2
import numpy as np

from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.bands import Bands
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.cut import MOST_CELLS, Cut, PackedGrid
from maskwright.schema.sample import Sample

_MOST_SPARSE_SHARE = 0.5
_MOST_REGIONS = 1000
_SAME_REGION_WITHIN = 3
"""In cells. A stroke that another crosses stays one, and so does a polygon with a stripe of no data through it."""
_LEAST_GAP = 8
"""In pixels."""
_MOST_GAP_SHARE = 1 / 6
"""Of the scene's side."""
_UNRELATED = 0.1
"""Cohen's kappa between labels that lie some way apart. Below it, one says little of the other."""
_GAP_PER_RANGE = 1.25
_LAGS = 24
_BLOCKS = 64
_CLUSTER_PER_GAP = 3.5
"""With a fifth of the scene held out in clusters this wide, half of it is left to train on."""
_LEAST_CLUSTERS = 4


def stride_of(sample: Sample) -> int:
    return math.ceil(max(sample.height, sample.width) / MOST_CELLS)


def coarse_classes(sample: Sample, classes: Classes, bands: Bands) -> np.ndarray:
    """For each cell, a class that it holds, or IGNORE. No label is lost, however thin."""
    if sample.side:
        return sample.side.classes
    if sample.cut:
        return sample.cut.class_of_cells
    stride = stride_of(sample)
    cells = np.full((math.ceil(sample.height / stride), math.ceil(sample.width / stride)), IGNORE, np.int16)
    with SampleReader.of(sample, classes, bands) as reader:
        for window in reader.blocks():
            largest, place = reader.labels(window), []
            for axis, span in enumerate(window.slices):
                numbers, starts = np.unique(np.arange(span.start, span.stop) // stride, return_index=True)
                largest = np.maximum.reduceat(largest, starts, axis)
                place.append(slice(numbers[0], numbers[-1] + 1))
            cells[tuple(place)] = np.maximum(cells[tuple(place)], largest)
    return cells


def cut_scene(cells: np.ndarray, stride: int) -> Cut:
    """`cells` has the scene's `coarse_classes`, of which some are labelled. Nothing is held out yet."""
    classes = PackedGrid.of(cells)
    if _is_sparse(cells):
        regions = _regions(cells)
        if regions.max() <= _MOST_REGIONS:
            alone = tuple((number,) for number in range(1, regions.max() + 1))
            numbers = PackedGrid.of(regions)
            return Cut(kind="region", stride=stride, gap=0, classes=classes, numbers=numbers, clusters=alone)
    gap = _gap(cells, least=math.ceil(_LEAST_GAP / stride))
    blocks, clusters = _blocks(cells != IGNORE, gap)
    return Cut(kind="block", stride=stride, gap=gap, classes=classes, numbers=PackedGrid.of(blocks), clusters=clusters)


def _pairs(cells: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
    """All cells that lie so far apart, down and across."""
    first = np.concatenate([cells[:-lag].ravel(), cells[:, :-lag].ravel()])
    return first, np.concatenate([cells[lag:].ravel(), cells[:, lag:].ravel()])


def _is_sparse(cells: np.ndarray) -> bool:
    """Most has no label, and regions border more on that than on each other."""
    first, second = _pairs(cells, 1)
    borders_on_nothing = np.minimum(first, second)[first != second] == IGNORE
    return bool((cells != IGNORE).mean() < _MOST_SPARSE_SHARE and borders_on_nothing.mean() > 0.5)


def _regions(cells: np.ndarray) -> np.ndarray:
    """Numbered from 1, class by class."""
    numbers = np.zeros(cells.shape, np.int32)
    reach = np.ones((_SAME_REGION_WITHIN,) * 2, np.uint8)
    for index in np.unique(cells[cells != IGNORE]).tolist():
        inside = cells == index
        _, found = cv2.connectedComponents(cv2.dilate(inside.view(np.uint8), reach))
        numbers[inside] = found[inside] + numbers.max()
    return numbers


def _gap(cells: np.ndarray, least: int) -> int:
    """A little more than the distance over which labels agree, which is about the width of a field."""
    most = max(least, round(_MOST_GAP_SHARE * math.sqrt(cells.size)))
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
    shares = np.bincount(np.concatenate([first, second])) / (2 * len(first))
    by_chance = shares @ shares
    return float(((first == second).mean() - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0


def _blocks(is_labelled: np.ndarray, gap: int) -> tuple[np.ndarray, tuple[tuple[int, ...], ...]]:
    """A grid over the labelled area: each cell's block, and the blocks of each cluster. None is narrower than the gap."""
    left, top, width, height = cv2.boundingRect(is_labelled.view(np.uint8))
    side = math.sqrt(width * height)
    block_side = max(side / math.sqrt(_BLOCKS), gap)
    cluster_side = min(max(block_side, _CLUSTER_PER_GAP * gap), side / math.sqrt(_LEAST_CLUSTERS))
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
