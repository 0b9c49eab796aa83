"""Batches of augmented crops, of images or volumes. A crop is a pure function of the seed and its position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from maskwright.models.targets import target_of
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import Augment
from maskwright.schema.sample import Sample
from maskwright.training.augmentation import Affine, PlaneKernel, VolumeKernel, color_jitter, random_affine
from maskwright.training.store import Decoded, PixelStore, Region, counted_area, whole_blocks

_MAX_OFFSET = 0.3
"""Of a crop's side, how far its centre may be from the pixel that it aims at."""
_TRIES = 16
_CANDIDATES = 64
"""A class is looked for on a grid that is fine enough to meet about this many of its pixels."""
_MAX_STRIDE = 16


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Crops or tokens, with their labels. Each tensor has a row for each item, and maps are channels-last."""

    labels: Tensor
    """int16 class indices: [crops, *axes], or those of the cells of windows of tokens."""
    pixels: Tensor | None = None
    """Raw [crops, bands, *axes]. Beside tokens, what the head takes of them."""
    tokens: Tensor | None = None
    """Standardised float16 [windows, rows, columns, width]."""
    context: Tensor | None = None
    """A frozen head's log-probabilities [crops, classes, y / 2, x / 2]. An input of the detail network."""
    teacher: Tensor | None = None
    """A teacher's probabilities out of 255, [crops, classes, y / 2, x / 2]. A second target."""
    extra: Tensor | None = None
    """The target's extra map, if it has one: uint8, in the shape of the labels."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def pin_memory(self) -> Self:
        """A DataLoader calls this too."""
        return replace(self, **{name: tensor.pin_memory() for name, tensor in self._tensors().items()})

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: one.to(device, non_blocking=True) for name, one in self._tensors().items()})

    def joined(self, other: Self) -> Self:
        theirs = other._tensors()
        return replace(self, **{name: torch.cat([one, theirs[name]]) for name, one in self._tensors().items()})

    def split(self, parts: int) -> list[Self]:
        """Batches of about one size."""
        pieces = {name: tensor.tensor_split(parts) for name, tensor in self._tensors().items()}
        return [replace(self, **{name: pieces[name][part] for name in pieces}) for part in range(parts)]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}


class _Rules(NamedTuple):
    """All that depends on the number of axes. A stored run resumes exactly only while these stay as they are."""

    kernel: type[PlaneKernel | VolumeKernel]
    margin: float
    """Of a crop's side, how near its centre comes to the edge. Crops hang over, or the border would rarely be seen."""
    play: float
    """Of a crop's side, how far it still shifts either way when it covers its whole source."""
    weighs_by_size: bool
    """Whether a source with more labels is drawn more often. A volume is one case, and all cases count alike."""
    skips_commonest: bool
    """Whether no crop is aimed at the commonest class, if labels are dense. The others show it anyway."""
    draw_order: int
    """1 if the coordinates of a point are drawn in the order of the axes, and -1 for the reverse."""
    jitter_dtype: type


_RULES_BY_AXES = {
    2: _Rules(
        PlaneKernel,
        margin=0.3,
        play=0.0,
        weighs_by_size=True,
        skips_commonest=False,
        draw_order=-1,
        jitter_dtype=np.float32,
    ),
    3: _Rules(
        VolumeKernel,
        margin=0.4,
        play=0.1,
        weighs_by_size=False,
        skips_commonest=True,
        draw_order=1,
        jitter_dtype=np.float64,
    ),
}


@dataclass(frozen=True, slots=True)
class Source:
    """A region to crop from. Its class maps are [*axes, class] of any size, and cover the whole of it."""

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
    extra: np.ndarray | None


def pixel_sources(samples: Sequence[Sample]) -> list[Source]:
    """Each block, with its sample's class counts scaled to its area. No pixel is read."""
    return [
        Source(region, region.sample.pixels * (region.block.area / counted_area(region.sample)))
        for region in whole_blocks(samples)
    ]


class CropSampler:
    """Chooses a source and a centre, cuts there through a random affine, and jitters the colours."""

    def __init__(
        self,
        sources: Sequence[Source],
        store: PixelStore,
        config: ModelConfig,
        augment: Augment,
        shape: tuple[int, ...],
        seed: tuple[int, ...],
    ) -> None:
        self._sources, self._store, self._augment, self._seed = sources, store, augment, seed
        self._size = np.array(shape)
        self._rules = rules = _RULES_BY_AXES[len(shape)]
        self._spacing = np.array(config.model.volume.spacing if config.model.volume else ())
        self._mean, self._std = np.array([config.mean, config.std], rules.jitter_dtype)
        self._with_extra = target_of(config).has_extra_map

        counts = np.stack([source.counts for source in sources]).astype(np.float64)
        weights = (counts.sum(1), np.sqrt(counts)) if rules.weighs_by_size else (counts.any(1), counts > 0)
        self._cumulative, self._cumulative_by_class = (np.cumsum(weight, 0).T for weight in weights)
        # Where most pixels have no label, a crop that is not aimed would often have none.
        is_sparse = counts.sum() < sum(source.region.window.area for source in sources) / 2
        self._aimed_fraction = 1.0 if is_sparse else augment.rare
        if rules.skips_commonest:
            skipped = None if is_sparse else int(counts.sum(0).argmax())
        else:
            skipped = config.classes.background if self._with_extra else None  # Any other crop shows it.
        present = np.flatnonzero(counts.sum(0))
        self._aimed_classes = present[present != skipped] if len(present) > 1 else present

    def batch(self, positions: Sequence[int]) -> Batch:
        pixels, labels, context, teacher, extra = zip(*map(self.crop, positions), strict=True)
        return Batch(
            labels=torch.from_numpy(np.stack(labels)),
            pixels=_stacked(pixels),
            context=_stacked(context),
            teacher=_stacked(teacher),
            extra=torch.from_numpy(np.stack(extra)) if self._with_extra else None,
        )

    def crop(self, position: int) -> Crop:
        rng = np.random.default_rng([*self._seed, position])
        source, whole, centre = self._choose(rng)
        affine = random_affine(self._augment, centre, self._size, self._spacing, rng)
        kernel = self._rules.kernel(affine, self._size, whole.extent)
        pixels = color_jitter(kernel.bands(whole.pixels), self._augment.light, self._mean, self._std, rng)
        labels = kernel.labels(whole.labels)
        if self._store.custom and source.context is None:  # A source with a context is a variant already.
            pixels, labels = self._store.custom(pixels, labels, rng)
        context, teacher = (self._cut_map(one, affine, whole.extent) for one in (source.context, source.teacher))
        return Crop(pixels, labels, context, teacher, _cut_extra(whole, kernel, labels) if self._with_extra else None)

    def _cut_map(self, class_map: np.ndarray | None, affine: Affine, extent: np.ndarray) -> np.ndarray | None:
        """The same place in a class map of the source, at half the crop's size."""
        if class_map is None:
            return None
        cells, half = np.array(class_map.shape[:-1]), (self._size + 1) // 2
        cells_per_pixel = cells / extent
        scaled = Affine(affine.linear * cells_per_pixel[:, None] * self._size / half, affine.origin * cells_per_pixel)
        return self._rules.kernel(scaled, half, cells).bands(class_map)

    def _choose(self, rng: np.random.Generator) -> tuple[Source, Decoded, np.ndarray]:
        """A source, its arrays, and a centre: anywhere, or near a pixel of a class drawn evenly among the classes."""
        if rng.random() < self._aimed_fraction:
            for _ in range(_TRIES):
                wanted = int(_one_of(self._aimed_classes, rng))
                source, whole = self._draw_source(self._cumulative_by_class[wanted], rng)
                if not source.region.sample.has_label:
                    return source, whole, self._anywhere(whole.extent, rng)
                pixel = _pixel_of_class(whole, wanted, source.counts[wanted], rng)
                if pixel is not None:
                    return source, whole, self._near(pixel, whole.extent, rng)
        source, whole = self._draw_source(self._cumulative, rng)
        return source, whole, self._anywhere(whole.extent, rng)

    def _draw_source(self, cumulative: np.ndarray, rng: np.random.Generator) -> tuple[Source, Decoded]:
        drawn = rng.random() * cumulative[-1] if self._rules.weighs_by_size else rng.integers(cumulative[-1])
        source = self._sources[int(cumulative.searchsorted(drawn, side="right"))]
        return source, self._store.arrays(source.region)

    def _anywhere(self, extent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        margin = self._margin(extent)
        return self._uniform(margin, extent - margin, rng)

    def _near(self, pixel: np.ndarray, extent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A centre that falls beyond the margin is put back inside it, by up to the whole play."""
        centre = pixel + self._uniform(-_MAX_OFFSET, _MAX_OFFSET, rng) * self._size
        margin = inset = self._margin(extent)
        if self._rules.play:
            inset = margin + self._uniform(0, 2 * self._play(extent), rng)
        return np.where(centre < margin, inset, np.where(centre > extent - margin, extent - inset, centre))

    def _margin(self, extent: np.ndarray) -> np.ndarray:
        return np.minimum(self._rules.margin * self._size, extent / 2 - self._play(extent))

    def _play(self, extent: np.ndarray) -> np.ndarray:
        return self._rules.play * np.minimum(self._size, extent)

    def _uniform(self, low: np.ndarray | float, high: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
        """A number for each axis."""
        return low + (high - low) * rng.random(len(self._size))[:: self._rules.draw_order]


def _pixel_of_class(whole: Decoded, wanted: int, count: float, rng: np.random.Generator) -> np.ndarray | None:
    """One of the stored points, or else of a random grid over the `count` that there are. None if none is met."""
    if whole.points is not None:
        points = whole.points[whole.points[:, 0] == wanted, 1:]
        return _one_of(points, rng) if len(points) else None
    axes = whole.labels.ndim
    stride = min(max(int((count / _CANDIDATES) ** (1 / axes)), 1), _MAX_STRIDE)
    first = rng.integers(stride, size=axes)
    grid = whole.labels[tuple(slice(start, None, stride) for start in first)]
    hits = np.flatnonzero(grid == wanted)
    return first + stride * np.array(np.unravel_index(_one_of(hits, rng), grid.shape)) if len(hits) else None


def _one_of(items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """What `rng.choice` draws, in a fraction of its time."""
    return items[rng.integers(len(items))]


def _cut_extra(whole: Decoded, kernel: PlaneKernel | VolumeKernel, labels: np.ndarray) -> np.ndarray:
    """In the shape of the crop's `labels`. All is 0 for data that has no such map."""
    return np.zeros_like(labels, np.uint8) if whole.extra is None else kernel.bands(whole.extra[..., None])[..., 0]


def _stacked(maps: Sequence[np.ndarray | None]) -> Tensor | None:
    """[crops, channels, *axes], channels-last. Either all crops have the map, or none has."""
    present = [item for item in maps if item is not None]
    return torch.from_numpy(np.stack(present)).movedim(-1, 1) if present else None
