"""Augmented crops. Each is a pure function of the seed and its position, whatever process or worker makes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.sampling.augmentation import Affine, random_pose, relight, warp_bands, warp_labels
from maskwright.sampling.batch import Batch
from maskwright.sampling.pixels import PixelStore, Region, whole_blocks
from maskwright.schema.card import Card
from maskwright.schema.plan import Augment
from maskwright.schema.sample import Sample

_MARGIN = 0.3
"""Of a crop's side, how near its centre comes to the edge. Crops hang over, or the border would rarely be seen."""
_JITTER = 0.3
"""Of a crop's side, how far its centre may be from the pixel that it aims at."""
_TRIES = 16
_CANDIDATES = 64
"""A class is looked for on a grid that is fine enough to meet about this many of its pixels."""
_MOST_STRIDE = 16
_UNIT_SQUARE = np.array([[0, 0, 1, 1], [0, 1, 0, 1]])


@dataclass(frozen=True, slots=True)
class Source:
    """A region to crop from. Its maps are [y, x, class] of any size, and cover the whole of it."""

    region: Region
    counts: np.ndarray
    """Its pixels by class."""
    context: np.ndarray | None = None
    """A frozen head's log-probabilities."""
    teacher: np.ndarray | None = None
    """A teacher's probabilities, out of 255."""


class Crop(NamedTuple):
    """One item of a Batch, with the channels last."""

    pixels: np.ndarray
    labels: np.ndarray
    context: np.ndarray | None
    teacher: np.ndarray | None
    depths: np.ndarray | None


def pixel_sources(samples: Sequence[Sample]) -> list[Source]:
    """Each block, with its image's class counts shared out by area. No pixel is read."""
    sources = []
    for region in whole_blocks(samples):
        share = region.block.area / (region.sample.height * region.sample.width)
        sources.append(Source(region, region.sample.pixels * share))
    return sources


class Crops:
    def __init__(
        self,
        sources: Sequence[Source],
        store: PixelStore,
        card: Card,
        augment: Augment,
        size: int,
        seed: tuple[int, ...],
    ) -> None:
        self._sources = sources
        self._store = store
        self._augment = augment
        self._size = size
        self._seed = seed
        self._with_depths = card.model.objects
        self._mean = np.array(card.mean, np.float32)
        self._std = np.array(card.std, np.float32)
        counts = np.stack([source.counts for source in sources]).astype(np.float64)
        self._aimed_classes = np.flatnonzero(counts.sum(0))
        if self._with_depths and len(self._aimed_classes) > 1:  # Any other crop shows the background.
            self._aimed_classes = self._aimed_classes[self._aimed_classes != card.classes.background]
        self._cumulative_area = counts.sum(1).cumsum()
        self._cumulative_by_class = np.sqrt(counts).cumsum(0).T
        # Where most pixels have no label, a crop that is not aimed would often have none.
        sparse = counts.sum() < sum(source.region.window.area for source in sources) / 2
        self._aimed_share = 1.0 if sparse else augment.rare

    def batch(self, positions: Sequence[int]) -> Batch:
        crops = [self.crop(position) for position in positions]
        depths = _stacked([crop.depths for crop in crops])
        return Batch(
            labels=torch.from_numpy(np.stack([crop.labels for crop in crops])),
            pixels=_stacked([crop.pixels for crop in crops]),
            context=_stacked([crop.context for crop in crops]),
            teacher=_stacked([crop.teacher for crop in crops]),
            depths=None if depths is None else depths[:, 0],
        )

    def crop(self, position: int) -> Crop:
        rng = np.random.default_rng([*self._seed, position])
        source, centre = self._choose(rng)
        linear = random_pose(self._augment, rng)
        origin = (centre - linear @ [self._size / 2, self._size / 2]).round()
        affine = Affine(linear, origin)
        pixels, labels = self._cut(source.region, affine)
        pixels = relight(pixels, self._augment.light, self._mean, self._std, rng)
        if self._store.custom and source.context is None:  # A source with a context is a variant already.
            pixels, labels = self._store.custom(pixels, labels, rng)
        return Crop(
            pixels=pixels,
            labels=labels,
            context=self._cut_map(source.context, source.region, affine),
            teacher=self._cut_map(source.teacher, source.region, affine),
            depths=self._cut_depths(source.region, affine) if self._with_depths else None,
        )

    def _cut(self, region: Region, affine: Affine) -> tuple[np.ndarray, np.ndarray]:
        """Pixels and labels."""
        pixels, labels = self._store.read(region)
        under, within = _under(affine, self._size, _extent(region))
        return warp_bands(pixels[under], within, self._size), warp_labels(labels[under], within, self._size)

    def _cut_depths(self, region: Region, affine: Affine) -> np.ndarray:
        under, within = _under(affine, self._size, _extent(region))
        return warp_bands(self._store.depths(region)[under][..., None], within, self._size)

    def _cut_map(self, class_map: np.ndarray | None, region: Region, affine: Affine) -> np.ndarray | None:
        """The same place in a map of the region, at half the crop's size."""
        if class_map is None:
            return None
        rows, columns, _ = class_map.shape
        cells_per_pixel = np.array([columns, rows]) / _extent(region)
        half = math.ceil(self._size / 2)
        linear = affine.linear * cells_per_pixel[:, None] * self._size / half
        under, within = _under(Affine(linear, affine.origin * cells_per_pixel), half, np.array([columns, rows]))
        # torch widens float16 many times as fast as NumPy does.
        part = class_map[under] if class_map.dtype == np.uint8 else torch.from_numpy(class_map[under]).float().numpy()
        return warp_bands(part, within, half)

    def _choose(self, rng: np.random.Generator) -> tuple[Source, np.ndarray]:
        """A source and a point (x, y) in it: anywhere, or near a pixel of a class drawn evenly among the classes."""
        if rng.random() < self._aimed_share:
            for _ in range(_TRIES):
                wanted = rng.choice(self._aimed_classes)
                source = self._draw(self._cumulative_by_class[wanted], rng)
                point = self._near_class(source, wanted, rng)
                if point is not None:
                    return source, point
        source = self._draw(self._cumulative_area, rng)
        return source, rng.uniform(*self._bounds(source))

    def _draw(self, cumulative: np.ndarray, rng: np.random.Generator) -> Source:
        return self._sources[int(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right"))]

    def _near_class(self, source: Source, wanted: int, rng: np.random.Generator) -> np.ndarray | None:
        """None if the grid meets no pixel of the class. In an image without a label, any point will do."""
        if not source.region.sample.has_label:
            return rng.uniform(*self._bounds(source))
        _, labels = self._store.read(source.region)
        stride = int(np.clip((source.counts[wanted] / _CANDIDATES) ** 0.5, 1, _MOST_STRIDE))
        top, left = rng.integers(stride, size=2)
        grid = labels[top::stride, left::stride]
        hits = np.flatnonzero(grid == wanted)
        if not len(hits):
            return None
        row, column = divmod(int(rng.choice(hits)), grid.shape[1])
        hit = np.array([left + column * stride, top + row * stride])
        return np.clip(hit + rng.uniform(-_JITTER, _JITTER, 2) * self._size, *self._bounds(source))

    def _bounds(self, source: Source) -> tuple[np.ndarray, np.ndarray]:
        """The least and the largest centre."""
        extent = _extent(source.region)
        margin = np.minimum(_MARGIN * self._size, extent / 2)
        return margin, extent - margin


def _under(affine: Affine, size: int, extent: np.ndarray) -> tuple[tuple[slice, slice], Affine]:
    """The part of a source that a crop touches, with a rim for interpolation, and the crop's place in that part."""
    corners = affine.origin[:, None] + affine.linear @ (_UNIT_SQUARE * size)
    low = np.clip(corners.min(1).astype(int) - 2, 0, extent - 1)
    high = np.maximum(corners.max(1).astype(int) + 3, low + 1)
    (left, top), (right, bottom) = low, high
    return (slice(top, bottom), slice(left, right)), Affine(affine.linear, affine.origin - low)


def _extent(region: Region) -> np.ndarray:
    return np.array([region.window.width, region.window.height])


def _stacked(maps: Sequence[np.ndarray | None]) -> Tensor | None:
    """[crops, channels, y, x], channels-last. Either all crops have the map, or none has."""
    present = [item for item in maps if item is not None]
    return torch.from_numpy(np.stack(present)).permute(0, 3, 1, 2) if present else None
