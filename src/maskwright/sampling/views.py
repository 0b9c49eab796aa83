"""Which tiles go through the encoder, and in what order. A larger budget takes a longer start of the same list."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from maskwright.sampling.pixels import PixelStore, Region, whole_blocks
from maskwright.schema.plan import Augment
from maskwright.schema.sample import Sample
from maskwright.schema.window import tiles
from maskwright.support.runlength import histogram

_MOST_RANKED = 1000
"""Each rank costs a pass over all images. The rest follow in an order that depends only on their content."""
_LEAST_DISTANCE = 0.01
"""Added to each distance, so that images which look alike are still ranked by their classes."""
_MIRROR, _FLIP, _TRANSPOSE = 1, 2, 4
"""The bits of a pose."""


@dataclass(frozen=True, slots=True)
class View:
    """A tile, mirrored or turned. The bits of `pose` mirror it, flip it upside down, and then transpose it."""

    region: Region
    pose: int = 0

    def read(self, store: PixelStore) -> tuple[np.ndarray, np.ndarray]:
        """Pixels and labels, in the pose."""
        pixels, labels = store.read(self.region)
        return self.apply(pixels), self.apply(labels)

    def apply(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._transposed(self._flipped(array)))

    def undo(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._flipped(self._transposed(array)))

    def _flipped(self, array: np.ndarray) -> np.ndarray:
        if self.pose & _FLIP:
            array = array[::-1]
        return array[:, ::-1] if self.pose & _MIRROR else array

    def _transposed(self, array: np.ndarray) -> np.ndarray:
        return array.swapaxes(0, 1) if self.pose & _TRANSPOSE else array


def poses(augment: Augment) -> tuple[int, ...]:
    """The plain one first, then the three turns, then the mirror images."""
    if augment.turn:
        return (0, 6, 3, 5, 1, 4, 2, 7) if augment.mirror else (0, 6, 3, 5)
    return (0, 1) if augment.mirror else (0,)


def diverse_first(samples: Sequence[Sample]) -> list[Sample]:
    """Each next image adds the most to the classes that have least so far, and looks least like those before it.

    Being empty counts as a class. Otherwise a short run would never see what is harmless on a good part.
    """
    pixels = np.stack([sample.pixels for sample in samples]).astype(np.float32)
    pixels = np.column_stack([pixels, _are_empty(pixels)])
    shares = pixels / pixels.sum(0).clip(min=1)
    looks = np.stack([sample.look for sample in samples])
    covered = np.zeros(shares.shape[1], np.float32)
    distance = np.ones(len(samples), np.float32)
    order: list[int] = []
    for _ in range(min(len(samples), _MOST_RANKED)):
        gain = (np.sqrt(covered + shares) - np.sqrt(covered)).sum(1) * (distance + _LEAST_DISTANCE)
        gain[order] = -1
        best = int(gain.argmax())
        order.append(best)
        covered += shares[best]
        distance = np.minimum(distance, np.abs(looks - looks[best]).mean(1))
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
    rarity = 1 / np.sum([sample.pixels for sample in samples], axis=0).clip(min=1)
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
        window: np.sqrt(class_counts(labels[window.slices], len(rarity)) * rarity).sum()
        for window in tiles(block.window.height, block.window.width, tile)
    }
    ranked = sorted(worth, key=lambda window: -worth[window])
    return [replace(block, window=window) for window in ranked if worth[window]]


def views_in_order(samples: Sequence[Sample], store: PixelStore, tile: int, augment: Augment) -> Iterator[View]:
    """Every tile once before any tile twice. With a user's own augmentation, each view is a variant of its own."""

    def view(region: Region, pose: int) -> View:
        return View(replace(region, variant=1 + pose) if store.custom else region, pose)

    regions = []
    for region in labelled_tiles(samples, store, tile):
        regions.append(region)
        yield view(region, 0)
    for pose in poses(augment)[1:]:
        yield from (view(region, pose) for region in regions)


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    values, counts = histogram(labels)
    return np.bincount(values[values >= 0], counts[values >= 0], classes)
