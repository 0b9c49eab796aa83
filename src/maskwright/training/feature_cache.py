"""The feature cache: which tiles a frozen encoder sees, their tokens, and the pool that a head draws its batches from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.models.encoders import token_grid
from maskwright.models.fast_model import frozen_encoder
from maskwright.models.networks.heads import CELLS
from maskwright.models.segmenter import Segmenter, as_batch
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment, Precision
from maskwright.schema.sample import Sample
from maskwright.schema.window import tiles
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.codecs import histogram
from maskwright.support.console import progress
from maskwright.training.sampler import Batch
from maskwright.training.store import PixelStore, Region, whole_blocks

_MAX_RANKED = 1000
"""Each rank costs a pass over all images. The rest follow in an order that depends only on their content."""
_MIN_DISTANCE = 0.01
"""Added to each distance, so that images which look alike are still ranked by their classes."""
_MIRROR, _FLIP, _TRANSPOSE = 1, 2, 4
"""The bits of a pose."""
_POOL_BYTES = 1100 << 20
_POINTS = 2
"""Labels are kept at 2 x 2 points in each cell, and each draw takes one of them."""
POINTS_ACROSS_A_TOKEN = CELLS * _POINTS
_TOKENS_FOR_STATISTICS = 16384
_MIN_STD = 1e-2
_TOKENS_AT_ONCE = 4096
"""Standardising makes a float32 copy of this many."""
_EDGE_WORTH = 4
"""A token with more than one label is worth this many that have one."""
_ROUNDS = 8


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
    looks = np.stack([sample.appearance for sample in samples])
    covered = np.zeros(shares.shape[1], np.float32)
    distance = np.ones(len(samples), np.float32)
    order: list[int] = []
    for _ in range(min(len(samples), _MAX_RANKED)):
        gain = (np.sqrt(covered + shares) - np.sqrt(covered)).sum(1) * (distance + _MIN_DISTANCE)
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


class FeatureStore:
    """Tokens of the encoder as it is now, keyed by the pixels, the weights and every setting that shapes them.

    The model must be of a family that has tokens.
    """

    def __init__(self, model: Segmenter, cache: ArrayCache | None, precision: Precision) -> None:
        self._model = model
        self._cache = cache
        encoder, config, device = model.token_encoder, model.config, model.device
        self.spec = config.model
        self.width = encoder.info.width
        if cache:
            weights = (value.cpu().numpy() for value in encoder.state_dict().values())
            settings = repr(encoder.info), self.spec.scale, config.mean, config.std, precision, device.type
            self._identity = cache_key(*settings, *weights)
        self._encoder = frozen_encoder(model, precision)

    def tokens(self, pixels: np.ndarray) -> Tensor:
        """float16 [rows, columns, width] on the CPU, for pixels [height, width, bands]."""
        if not self._cache:
            return self._encode(pixels)
        key = cache_key(self._identity, pixels)
        cached = self._cache.get(key)
        if cached is not None:
            return torch.tensor(cached)
        tokens = self._encode(pixels)
        self._cache.put(key, tokens.numpy())
        return tokens

    def _encode(self, pixels: np.ndarray) -> Tensor:
        normalised = self._model.normalise(self._as_batch(pixels))
        return self._encoder(normalised)[0].to("cpu", torch.float16)

    def _as_batch(self, pixels: np.ndarray) -> Tensor:
        return as_batch(pixels).to(self._model.device)

    @torch.no_grad()
    def logits(self, pixels: np.ndarray) -> Tensor:
        """The whole model's [outputs, height, width], from cached tokens."""
        tokens = self.tokens(pixels).to(self._model.device)
        context = self._model.eval().context(tokens[None])
        return self._model(self._as_batch(pixels), context, all_channels=True)[0]

    def fill(
        self, views: Iterable[View], store: PixelStore, expected: int, enough: Callable[[int], bool] = lambda _: False
    ) -> list[View]:
        """Encode what is not cached yet, until so many are `enough`. Gives those views. Every process must call."""
        done: list[View] = []
        with progress("Encoding", expected) as advance:
            for one_for_each_process in kit.groups(views, kit.world_size()):
                for view in kit.shard(one_for_each_process):
                    pixels, _ = view.read(store)
                    self.tokens(pixels)
                done += one_for_each_process
                advance(by=len(one_for_each_process))
                if any(kit.gather(enough(len(done)))):
                    break
        return done


class Kept(NamedTuple):
    """The tokens of one view that are in the pool."""

    indices: np.ndarray
    weights: np.ndarray
    """How many tokens each stands for."""


def label_points(labels: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """int16 [tokens, points, cells]: the labels on a fine grid under each token."""
    rows, columns = grid
    side = POINTS_ACROSS_A_TOKEN
    points = cv2.resize(labels, (columns * side, rows * side), interpolation=cv2.INTER_NEAREST_EXACT)
    points = points.reshape(rows, CELLS, _POINTS, columns, CELLS, _POINTS).transpose(0, 3, 2, 5, 1, 4)
    return points.reshape(rows * columns, _POINTS**2, CELLS**2)


class TokenPool:
    """Labelled tokens in memory. If they do not all fit, those inside large regions of common classes are thinned."""

    def __init__(self, views: Sequence[View], store: PixelStore, features: FeatureStore, classes: int) -> None:
        points = []
        for view in views:
            _, labels = view.read(store)
            points.append(label_points(labels, token_grid(features.spec, *labels.shape)))
        token_bytes = features.width * torch.float16.itemsize
        kept_by_view = thin(points, classes, _POOL_BYTES // token_bytes)
        kept_points = [labels[kept.indices] for labels, kept in zip(points, kept_by_view, strict=True)]
        self.labels = torch.from_numpy(np.concatenate(kept_points))
        self._cumulative = np.concatenate([kept.weights for kept in kept_by_view]).cumsum()
        self.tokens = torch.empty(len(self.labels), features.width, dtype=torch.float16)
        filled = 0
        for view, kept in zip(views, kept_by_view, strict=True):
            pixels, _ = view.read(store)
            tokens = features.tokens(pixels).flatten(0, 1)[kept.indices]
            self.tokens[filled : filled + len(tokens)] = tokens
            filled += len(tokens)

    def statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and std of each feature."""
        some = self.tokens[:: len(self.tokens) // _TOKENS_FOR_STATISTICS + 1].float()
        return some.mean(0), some.std(0, correction=0).clamp(min=_MIN_STD)

    def standardise(self, mean: Tensor, std: Tensor) -> None:
        for part in self.tokens.split(_TOKENS_AT_ONCE):
            part.copy_((part - mean) / std)

    def draw(self, rng: np.random.Generator, size: int, share: np.ndarray) -> Batch:
        """The places `share` of a batch of `size`. A token that stands for several is drawn as often as all of them."""
        rows = np.searchsorted(self._cumulative, rng.random(size) * self._cumulative[-1], side="right")
        points = rng.integers(_POINTS**2, size=size)
        index = torch.tensor(rows[share])
        return Batch(tokens=self.tokens.index_select(0, index), labels=self.labels[index, torch.tensor(points[share])])


def thin(points: list[np.ndarray], classes: int, most: int) -> list[Kept]:
    """About `most` of the labelled tokens, given each view's `label_points`. Rare classes and edges stay longest."""
    token_classes = [labels.max((1, 2)) for labels in points]
    counts = np.bincount(np.concatenate(token_classes) + 1, minlength=classes + 1)[1:]
    shares = counts / counts.sum().clip(min=1)
    rarity = np.append(shares.clip(min=1e-6) ** -0.5, 0)  # IGNORE picks the last.
    worths = []
    for labels, token_class in zip(points, token_classes, strict=True):
        on_edge = labels.min((1, 2)) != token_class
        worths.append(rarity[token_class] * np.where(on_edge, _EDGE_WORTH, 1))
    factor = _chance_per_worth(np.concatenate(worths), most) if counts.sum() > most else np.inf

    rng = np.random.default_rng(0)
    kept = []
    for worth, token_class in zip(worths, token_classes, strict=True):
        labelled = np.flatnonzero(token_class != IGNORE)
        chance = np.minimum(worth[labelled] * factor, 1)
        lucky = rng.random(len(chance)) < chance
        kept.append(Kept(labelled[lucky], 1 / chance[lucky]))
    return kept


def _chance_per_worth(worth: np.ndarray, most: int) -> float:
    """The factor at which the chances, none above 1, add up to `most`."""
    factor = most / worth.sum()
    for _ in range(_ROUNDS):
        factor *= most / np.minimum(worth * factor, 1).sum()
    return factor
