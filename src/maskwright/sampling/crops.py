"""Augmented crops. Each is a pure function of the seed and its position, whatever process or worker makes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from maskwright.sampling.pixels import PixelStore, Region
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment

Batch = tuple[tuple[Tensor, ...], Tensor]
_MARGIN = 0.3
_TRIES = 16


@dataclass(frozen=True, slots=True)
class Source:
    """A region to crop from, with its pixels by class and, as `context` [y, x, class], a head's or a teacher's answer."""

    region: Region
    counts: np.ndarray
    context: np.ndarray | None = None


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
        self._sources, self._store, self._augment, self._size, self._seed = sources, store, augment, size, seed
        self._mean, self._std = np.array(card.mean, np.float32), np.array(card.std, np.float32)
        counts = np.stack([source.counts for source in sources]).astype(np.float64)
        self._present = np.flatnonzero(counts.sum(0))
        self._by_area = counts.sum(1).cumsum()
        self._by_class = np.sqrt(counts).cumsum(0).T
        sparse = counts.sum() < sum(source.region.window.area for source in sources) / 2
        self._aimed = 1.0 if sparse else augment.rare

    def batch(self, positions: Sequence[int]) -> Batch:
        """(Raw pixels, and context if the sources have it) and int16 class indices. Tensors are channels-last."""
        pixels, labels, contexts = zip(*map(self.crop, positions), strict=True)
        inputs = (pixels,) if contexts[0] is None else (pixels, contexts)
        return tuple(torch.from_numpy(np.stack(x)).permute(0, 3, 1, 2) for x in inputs), torch.from_numpy(
            np.stack(labels)
        )

    def crop(self, position: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        rng = np.random.default_rng([*self._seed, position])
        source, centre = self._choose(rng)
        pixels, labels = self._store.read(source.region)
        linear = self._pose(rng)
        origin = (centre - linear @ [self._size / 2, self._size / 2]).round()
        # Only the part under the crop is touched, and outside the region there is no label.
        corners = origin[:, None] + linear @ (np.array([[0, 0, 1, 1], [0, 1, 0, 1]]) * self._size)
        low = np.clip(corners.min(1).astype(int) - 2, 0, np.array(labels.shape[::-1]) - 1)
        high = np.maximum(corners.max(1).astype(int) + 3, low + 1)
        part = slice(low[1], high[1]), slice(low[0], high[0])
        matrix = _matrix(linear, origin - low)
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST
        target = cv2.warpAffine(labels[part], matrix, (self._size, self._size), flags=flags, borderValue=IGNORE)
        context = None
        if source.context is not None:
            cells = np.array(source.context.shape[1::-1]) / labels.shape[::-1]
            half = -(-self._size // 2)
            context = _warp(source.context, _matrix(linear * cells[:, None] * self._size / half, origin * cells), half)
        return self._relight(_warp(pixels[part], matrix, self._size), rng), target, context

    def _choose(self, rng: np.random.Generator) -> tuple[Source, np.ndarray]:
        """A source and a point (x, y) in it: anywhere, or near a pixel of a class drawn evenly among the classes."""

        def draw(cumulative: np.ndarray) -> Source:
            return self._sources[int(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right"))]

        for _ in range(_TRIES if rng.random() < self._aimed else 0):
            wanted = rng.choice(self._present)
            source = draw(self._by_class[wanted])
            if not source.region.sample.has_label:
                return source, rng.uniform(*self._bounds(source))
            labels = self._store.read(source.region)[1]
            stride = int(np.clip((source.counts[wanted] / 64) ** 0.5, 1, 16))
            top, left = rng.integers(stride, size=2)
            grid = labels[top::stride, left::stride]
            if len(hits := np.flatnonzero(grid == wanted)):
                row, column = divmod(int(rng.choice(hits)), grid.shape[1])
                point = np.array([left + column * stride, top + row * stride]) + rng.uniform(-0.3, 0.3, 2) * self._size
                return source, np.clip(point, *self._bounds(source))
        source = draw(self._by_area)
        return source, rng.uniform(*self._bounds(source))

    def _bounds(self, source: Source) -> tuple[np.ndarray, np.ndarray]:
        """A crop may hang over the edge, or else the image's border would rarely be seen."""
        extent = np.array([source.region.window.width, source.region.window.height])
        margin = np.minimum(_MARGIN * self._size, extent / 2)
        return margin, extent - margin

    def _pose(self, rng: np.random.Generator) -> np.ndarray:
        """From crop to source coordinates. Without a warp, pixels are only moved, and stay as sharp as at prediction."""
        augment = self._augment
        warp = rng.random() < augment.warp
        angle = (rng.uniform(0, 4) if warp else rng.integers(4)) * np.pi / 2 * augment.turn
        linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        linear = linear * np.exp(rng.uniform(-augment.zoom, augment.zoom)) if warp else linear.round()
        return linear * [-1 if augment.mirror and rng.random() < 0.5 else 1, 1]

    def _relight(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        strength = self._augment.light
        if not strength:
            return pixels
        gain = np.float32(np.exp(0.7 * strength * rng.normal()))
        shift = strength * self._std * (rng.normal() + 0.3 * rng.normal(size=len(self._std)))
        offset = (self._mean * (1 - gain) + shift).astype(np.float32)
        if pixels.dtype != np.uint8:
            return pixels * gain + offset
        table = (np.arange(256)[:, None] * gain + offset).round().clip(0, 255).astype(np.uint8)
        return np.stack([table[:, band].take(pixels[..., band]) for band in range(pixels.shape[2])], 2)


def _matrix(linear: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """OpenCV counts from pixel centres, where `linear` and `origin` count from corners."""
    return np.column_stack([linear, origin + linear @ [0.5, 0.5] - 0.5])


def _warp(array: np.ndarray, matrix: np.ndarray, size: int) -> np.ndarray:
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    dtype = array.dtype if array.dtype == np.uint8 else np.dtype(np.float32)
    parts = (np.ascontiguousarray(array[..., band : band + 4], dtype) for band in range(0, array.shape[2], 4))
    warped = [cv2.warpAffine(part, matrix, (size, size), flags=flags, borderMode=cv2.BORDER_REFLECT) for part in parts]
    return np.concatenate([np.atleast_3d(part) for part in warped], 2)
