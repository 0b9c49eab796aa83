"""Which tiles go through the encoder, and in what order. A larger budget takes a longer start of the same list."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from maskwright.sampling.pixels import PixelStore, Region, whole_blocks
from maskwright.schema.plan import Augment
from maskwright.schema.sample import Sample
from maskwright.schema.window import tiles
from maskwright.support.runlength import histogram

_MOST_RANKED = 1000


@dataclass(frozen=True, slots=True)
class View:
    """A tile, mirrored or turned. Bit 0 of `pose` mirrors, bit 1 flips upside down, and bit 2 transposes."""

    region: Region
    pose: int = 0

    def apply(self, array: np.ndarray) -> np.ndarray:
        array = array[:: -1 if self.pose & 2 else 1, :: -1 if self.pose & 1 else 1]
        return np.ascontiguousarray(array.swapaxes(0, 1) if self.pose & 4 else array)

    def undo(self, array: np.ndarray) -> np.ndarray:
        return View(self.region, self.pose & 3).apply(array.swapaxes(0, 1) if self.pose & 4 else array)


def poses(augment: Augment) -> tuple[int, ...]:
    if augment.turn:
        return (0, 6, 3, 5, 1, 4, 2, 7) if augment.mirror else (0, 6, 3, 5)
    return (0, 1) if augment.mirror else (0,)


def diverse_first(samples: Sequence[Sample]) -> list[Sample]:
    """Each next image adds the most to the classes that have least so far, and looks least like those before it."""
    pixels = np.stack([sample.pixels for sample in samples]).astype(np.float32)
    shares = pixels / pixels.sum(0).clip(min=1)
    looks = np.stack([sample.look for sample in samples])
    covered, distance = np.zeros(shares.shape[1], np.float32), np.ones(len(samples), np.float32)
    order: list[int] = []
    for _ in range(min(len(samples), _MOST_RANKED)):
        gain = (np.sqrt(covered + shares) - np.sqrt(covered)).sum(1) * (distance + 0.01)
        gain[order] = -1
        order.append(int(gain.argmax()))
        covered += shares[order[-1]]
        distance = np.minimum(distance, np.abs(looks - looks[order[-1]]).mean(1))
    rest = sorted(set(range(len(samples))) - set(order), key=lambda index: samples[index].digest)
    return [samples[index] for index in (*order, *rest)]


def labelled_tiles(samples: Sequence[Sample], store: PixelStore, tile: int) -> Iterator[Region]:
    """One tile of each block in turn, those with the rarest classes first. Tiles with no label are left out."""
    if not samples:
        return
    rarity = 1 / np.sum([sample.pixels for sample in samples], axis=0).clip(min=1)
    queues = []
    for block in whole_blocks(diverse_first(samples)):
        labels = store.read(block)[1]
        worth = {
            window: np.sqrt(class_counts(labels[window.slices], len(rarity)) * rarity).sum()
            for window in tiles(*block.window[2:], tile)
        }
        queues.append([replace(block, window=w) for w in sorted(worth, key=lambda w: -worth[w]) if worth[w]])
        yield from queues[-1][:1]
    # Large blocks give their tiles faster, so that all run out together.
    later = [(turn / len(queue), region) for queue in queues for turn, region in enumerate(queue) if turn]
    yield from (region for _, region in sorted(later, key=lambda item: item[0]))


def choose_views(samples: Sequence[Sample], store: PixelStore, tile: int, augment: Augment, number: int) -> list[View]:
    """Every tile once before any tile twice. There may be fewer than `number`."""
    regions = list(islice(labelled_tiles(samples, store, tile), number))
    return list(islice((View(region, pose) for pose in poses(augment) for region in regions), number))


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    values, counts = histogram(labels)
    return np.bincount(values[values >= 0], counts[values >= 0], classes)
