"""Views: the tiles of the training images that a frozen encoder sees, in the order of their worth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from maskwright.io.images import missing_in
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment
from maskwright.schema.sample import Sample, class_pixels
from maskwright.schema.window import Window, tiles
from maskwright.support.arrays import Array, namespace
from maskwright.support.cache import cache_key
from maskwright.training.store import PixelStore, Region, class_counts, whole_blocks

_MAX_RANKED = 1000
"""Each rank costs a pass over all images. The rest follow in an order that depends only on their content."""
_MIN_DISTANCE = 0.01
"""Added to each distance, so that images which look alike are still ranked by their classes."""
_MIRROR, _FLIP, _TRANSPOSE = 1, 2, 4
"""The bits of an orientation."""
_CANDIDATES = 3
"""A random view is the best of so many crops of a block, and then of the next crops of so many blocks."""
_COARSE_SIDE = 48
"""A crop is judged by about this many labels along each side."""
_WORTH_WHEN_SEEN = 0.4
"""What is left of a place's worth each time that a view covers it."""
_PRIOR_VIEWS = 0.05
"""Each class counts as having filled this much of a view from the start."""
_DECODED_PER_ENCODED = 8
"""Further blocks are decoded only while they have under this many times the pixels of the views."""
_OVERHANG = 0.25
"""Of a crop's side. A crop that is drawn beyond the border is moved back, so that borders are seen as often as the rest."""


@dataclass(frozen=True, slots=True)
class View:
    """A tile, mirrored or rotated. The bits of `orientation` mirror it, flip it upside down, and then transpose it."""

    region: Region
    orientation: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        _, _, height, width = self.region.window
        return (width, height) if self.orientation & _TRANSPOSE else (height, width)

    def read(self, store: PixelStore) -> tuple[np.ndarray, np.ndarray]:
        """Pixels and labels, in that orientation."""
        pixels, labels = store.read(self.region)
        return self.apply(pixels), self.apply(labels)

    def apply(self, array: np.ndarray) -> np.ndarray:
        return self._transposed(self._flipped(array)).copy()

    def undo(self, array: Array) -> Array:
        return self._flipped(self._transposed(array))

    def _flipped(self, array: Array) -> Array:
        return namespace(array).flip(
            array, [axis for axis, bit in enumerate((_FLIP, _MIRROR)) if self.orientation & bit]
        )

    def _transposed(self, array: Array) -> Array:
        return array.swapaxes(0, 1) if self.orientation & _TRANSPOSE else array


def orientations(augment: Augment) -> tuple[int, ...]:
    """The plain one first, then the three rotations, then the mirror images."""
    if augment.turn:
        return (0, 6, 3, 5, 1, 4, 2, 7) if augment.mirror else (0, 6, 3, 5)
    return (0, 1) if augment.mirror else (0,)


def _view(region: Region, orientation: int, store: PixelStore) -> View:
    """With a user's own augmentation, each view is a variant of its own."""
    return View(replace(region, variant=1 + orientation) if store.custom else region, orientation)


def diverse_first(samples: Sequence[Sample]) -> list[Sample]:
    """Each next image adds the most to the classes that have least so far, and looks least like those before it.

    Being empty counts as a class. Otherwise a short run would never see what is harmless on a good part.
    """
    pixels = np.stack([sample.pixels for sample in samples]).astype(np.float32)
    pixels = np.column_stack([pixels, _are_empty(pixels)])
    fractions = pixels / pixels.sum(0).clip(min=1)
    appearances = np.stack([sample.appearance for sample in samples])
    covered = np.zeros(fractions.shape[1], np.float32)
    distance = np.ones(len(samples), np.float32)
    order: list[int] = []
    for _ in range(min(len(samples), _MAX_RANKED)):
        gain = (np.sqrt(covered + fractions) - np.sqrt(covered)).sum(1) * (distance + _MIN_DISTANCE)
        gain[order] = -1
        best = int(gain.argmax())
        order.append(best)
        covered += fractions[best]
        distance = np.minimum(distance, np.abs(appearances - appearances[best]).mean(1))
    rest = sorted(set(range(len(samples))) - set(order), key=lambda index: samples[index].digest)
    return [samples[index] for index in (*order, *rest)]


def _are_empty(pixels: np.ndarray) -> np.ndarray:
    """Whether each image holds the commonest class alone. `pixels` is [images, classes]."""
    commonest = pixels.sum(0).argmax()
    return (pixels[:, commonest] > 0) & (np.count_nonzero(pixels, axis=1) == 1)


def labelled_tiles(samples: Sequence[Sample], store: PixelStore, tile: int) -> Iterator[Region]:
    """One tile of each block in turn, those with the rarest classes first. Tiles with no label are left out."""
    if not samples:
        return
    rarity = 1 / class_pixels(samples).clip(min=1)
    queues = []
    for block in whole_blocks(diverse_first(samples)):
        queue = _tiles_by_worth(block, store, tile, rarity)
        queues.append(queue)
        yield from queue[:1]
    # Large blocks give their tiles faster, so that all run out together.
    later = [(turn / len(queue), region) for queue in queues for turn, region in enumerate(queue) if turn]
    yield from (region for _, region in sorted(later, key=itemgetter(0)))


def _tiles_by_worth(block: Region, store: PixelStore, tile: int, rarity: np.ndarray) -> list[Region]:
    _, labels = store.read(block)
    worth = {
        window: np.sqrt(class_counts(labels[window.slices], store.classes) * rarity).sum()
        for window in tiles(block.window.height, block.window.width, tile)
    }
    ranked = sorted(worth, key=lambda window: -worth[window])
    return [replace(block, window=window) for window in ranked if worth[window]]


def grid_views(samples: Sequence[Sample], store: PixelStore, tile: int, augment: Augment) -> Iterator[View]:
    """Every tile that has a label, and then all of them again in each other orientation."""
    regions = []
    for region in labelled_tiles(samples, store, tile):
        regions.append(region)
        yield _view(region, 0, store)
    for orientation in orientations(augment)[1:]:
        yield from (_view(region, orientation, store) for region in regions)


class _Crop(NamedTuple):
    view: View
    fractions: np.ndarray
    """Of its pixels, by class."""
    novelty: float
    """1 if no earlier crop covers any of it."""

    def worth(self, seen: np.ndarray) -> float:
        """Classes count for more, the fewer views they have filled."""
        return self.novelty * float(np.sqrt(self.fractions / (seen + _PRIOR_VIEWS)).sum())


def random_views(
    samples: Sequence[Sample], store: PixelStore, side: int, augment: Augment, seed: int
) -> Iterator[View]:
    """Endless random crops. The first show every class, and the rest favour rare classes and places that no view has covered.

    Without any labels, as for unlabelled images, only the places count.
    """
    blocks = _blocks_in_turn(samples)
    seen = np.zeros(())
    for crop in _first_of_each_class(blocks, store, side, seed):
        seen = seen + crop.fractions
        yield crop.view

    rng = np.random.default_rng(seed)
    streams: list[Iterator[_Crop]] = []
    waiting: list[_Crop] = []
    ends = [0]
    """Of each stream, the area of its block and those before it."""
    for number in count():
        newest: list[int] = []
        while blocks and ends[-1] <= _DECODED_PER_ENCODED * side**2 * number and not newest:
            block = blocks.pop(0)
            stream = _crops_of(block, store, side, augment, seed)
            if first := next(stream, None):
                newest = [len(streams)]
                streams.append(stream)
                waiting.append(first)
                ends.append(ends[-1] + block.window.area)
        if not streams:
            return
        drawn = np.searchsorted(ends, rng.integers(ends[-1], size=_CANDIDATES - len(newest)), side="right") - 1
        best = max([*newest, *drawn.tolist()], key=lambda index: waiting[index].worth(seen))
        crop, waiting[best] = waiting[best], next(streams[best])
        seen = seen + crop.fractions
        yield crop.view


def _key(block: Region) -> int:
    return int(cache_key(block.sample.digest, block.sample.plane, block.block), 16)


def _blocks_in_turn(samples: Sequence[Sample]) -> list[Region]:
    """A block of each image, and then the next of each. Any start of the list is spread over the images and over a scene."""
    labelled = [sample for sample in samples if sample.pixels.any()]
    unlabelled = sorted((sample for sample in samples if not sample.has_label), key=attrgetter("digest"))
    queues = [
        sorted(whole_blocks([sample]), key=_key) for sample in (diverse_first(labelled) if labelled else unlabelled)
    ]
    turns = [(turn / len(queue), block) for queue in queues for turn, block in enumerate(queue)]
    return [block for _, block in sorted(turns, key=itemgetter(0))]


class _Cropper:
    """Random crops of one block, judged by a coarse grid of its labels."""

    def __init__(self, block: Region, store: PixelStore, side: int, seed: int) -> None:
        self._block, self._store, self._step = block, store, max(1, side // _COARSE_SIDE)
        self.rng = np.random.default_rng([seed, _key(block)])
        self._labels = _coarse_labels(block, store, self._step)
        self.counts = class_counts(self._labels, store.classes)
        self._extent = np.array([block.window.height, block.window.width])
        self._size = np.minimum(self._extent, side)
        self._novelty = np.ones(self._labels.shape, np.float32)

    def anywhere(self, orientation: int) -> _Crop:
        corner = self.rng.uniform(-_OVERHANG * self._size, self._extent - (1 - _OVERHANG) * self._size)
        return self._at(corner, orientation)

    def aimed_at(self, index: int, orientation: int) -> _Crop:
        point = self._step * self.rng.choice(np.argwhere(self._store.classes.where(self._labels, index)))
        return self._at(point - self._size * self.rng.uniform(_OVERHANG, 1 - _OVERHANG, 2), orientation)

    def cover(self, crop: _Crop) -> None:
        self._novelty[self._coarse(crop.view.region.window)] *= _WORTH_WHEN_SEEN

    def _coarse(self, window: Window) -> tuple[slice, ...]:
        return tuple(slice(span.start // self._step, -(-span.stop // self._step)) for span in window.slices)

    def _at(self, corner: np.ndarray, orientation: int) -> _Crop:
        window = Window(*np.clip(corner, 0, self._extent - self._size).astype(int).tolist(), *self._size.tolist())
        inside = self._labels[self._coarse(window)]
        fractions = class_counts(inside, self._store.classes) / inside.size
        view = _view(replace(self._block, window=window), orientation, self._store)
        return _Crop(view, fractions, float(self._novelty[self._coarse(window)].mean()))


def _first_of_each_class(blocks: Sequence[Region], store: PixelStore, side: int, seed: int) -> Iterator[_Crop]:
    """The rarest first, and none for a class that an earlier crop shows. A large scene may be searched to its end."""
    missing = np.sum([block.sample.pixels for block in blocks], axis=0) if blocks else np.zeros(0)
    for index in np.argsort(missing, kind="stable").tolist():
        croppers = (_Cropper(block, store, side, seed) for block in blocks if block.sample.pixels[index])
        cropper = next((one for one in croppers if one.counts[index]), None) if missing[index] else None
        if cropper:
            crop = cropper.aimed_at(index, 0)
            missing = missing * (crop.fractions == 0)
            yield crop


def _crops_of(block: Region, store: PixelStore, side: int, augment: Augment, seed: int) -> Iterator[_Crop]:
    """They depend on this block alone, so that folds and runs on other subsets find each other's tokens in the cache."""
    cropper = _Cropper(block, store, side, seed)
    rng, present = cropper.rng, np.flatnonzero(cropper.counts)
    seen = np.zeros(len(cropper.counts))
    for orientation in cycle(rng.permutation(orientations(augment)).tolist() if len(present) else ()):
        crops = [cropper.anywhere(orientation) for _ in range(_CANDIDATES)]
        unseen = present[(seen + sum(crop.fractions for crop in crops))[present] == 0]
        if len(unseen) or rng.random() < augment.rare / _CANDIDATES or not any(crop.fractions.any() for crop in crops):
            crops.append(cropper.aimed_at(rng.choice(unseen if len(unseen) else present), orientation))
        best = max(crops, key=lambda crop: crop.worth(seen))
        yield best
        seen += best.fractions
        cropper.cover(best)


def where_data_is(pixels: np.ndarray) -> np.ndarray:
    """In place of the labels of an unlabelled image: 0 for each pixel that has data."""
    missing = missing_in(pixels)
    return np.zeros(pixels.shape[:2], np.int16) if missing is None else np.where(missing, IGNORE, 0).astype(np.int16)


def _coarse_labels(block: Region, store: PixelStore, step: int) -> np.ndarray:
    """One for each square of `step` pixels. No class is lost."""
    pixels, labels = store.read(block)
    if not block.sample.has_label:
        return where_data_is(pixels[::step, ::step])
    coarse, classes = labels[::step, ::step].copy(), store.classes
    fell_between = (class_counts(labels, classes) > 0) & (class_counts(coarse, classes) == 0)
    for index in np.flatnonzero(fell_between).tolist():
        rows, columns = classes.where(labels, index).nonzero()
        coarse[rows // step, columns // step] = labels[rows, columns]
    return coarse
