"""The frozen encoder's tokens, computed once, and the pool that a head draws from."""

import copy
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from maskwright import kit
from maskwright.models.heads import CELLS
from maskwright.models.segmenter import Segmenter
from maskwright.sampling.pixels import PixelStore
from maskwright.sampling.views import View
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Precision
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.console import progress

_POOL_BYTES = 1100 << 20
_POINTS = 2
"""Labels are kept at 2 x 2 points in each cell, and each draw takes one of them."""


class FeatureStore:
    """Tokens of the encoder as it is now, keyed by the pixels, the weights and every setting that shapes them."""

    def __init__(self, model: Segmenter, cache: ArrayCache | None, device: torch.device, precision: Precision) -> None:
        assert model.encoder is not None
        self._model, self._cache, self._device = model, cache, device
        self.spec, self.width = model.card.model, model.encoder.width
        encoder = model.encoder
        if cache:
            weights = (value.cpu().numpy() for value in encoder.state_dict().values())
            self._identity = cache_key(
                self.spec.scale, model.card.mean, model.card.std, precision, device.type, *weights
            )
        if precision == "bf16":  # Autocast would convert the weights again for every tile.
            encoder = copy.deepcopy(encoder)
            for layer in encoder.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()
        self._steps = kit.Steps(encoder, device=device, precision=precision)

    def tokens(self, pixels: np.ndarray) -> Tensor:
        """float16 [rows, columns, width] on the CPU, for pixels [height, width, bands]."""
        key = cache_key(self._identity, pixels) if self._cache else ""
        if self._cache and (found := self._cache.get(key)) is not None:
            return torch.tensor(found)
        batch = self._model.normalise(torch.tensor(pixels).to(self._device)[None].permute(0, 3, 1, 2))
        tokens = self._steps.predict(batch).output[0].to("cpu", torch.float16)
        if self._cache:
            self._cache.put(key, tokens.numpy())
        return tokens

    @torch.no_grad()
    def logits(self, pixels: np.ndarray) -> Tensor:
        """The whole model's [classes, height, width], from cached tokens."""
        context = self._model.eval().context(self.tokens(pixels).to(self._device)[None])
        return self._model(torch.tensor(pixels).to(self._device)[None].permute(0, 3, 1, 2), context)[0]

    def fill(self, views: Sequence[View], store: PixelStore) -> None:
        """Encode what is not cached yet, each process its share. Every process must call."""
        own = kit.shard(views)
        with progress("Encoding", len(own)) as advance:
            for view in own:
                self.tokens(view.apply(store.read(view.region)[0]))
                advance()
        kit.gather(None)


def label_points(labels: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """int16 [tokens, points, cells]: the labels on a fine grid under each token."""
    rows, columns = grid
    side = CELLS * _POINTS
    points = cv2.resize(labels, (columns * side, rows * side), interpolation=cv2.INTER_NEAREST_EXACT)
    points = points.reshape(rows, CELLS, _POINTS, columns, CELLS, _POINTS).transpose(0, 3, 2, 5, 1, 4)
    return points.reshape(rows * columns, _POINTS**2, CELLS**2)


class TokenPool:
    """Labelled tokens in memory. If they do not all fit, those inside large regions of common classes are thinned."""

    def __init__(self, views: Sequence[View], store: PixelStore, features: FeatureStore, classes: int) -> None:
        points = []
        for view in views:
            labels = view.apply(store.read(view.region)[1])
            points.append(label_points(labels, features.spec.grid(*labels.shape)))
        kept = _thin(points, classes, _POOL_BYTES // (2 * features.width))
        self.labels = torch.from_numpy(np.concatenate([own[keep] for own, (keep, _) in zip(points, kept, strict=True)]))
        self._cumulative = np.concatenate([weight for _, weight in kept]).cumsum()
        self.tokens = torch.empty(len(self.labels), features.width, dtype=torch.float16)
        filled = 0
        for view, (keep, _) in zip(views, kept, strict=True):
            tokens = features.tokens(view.apply(store.read(view.region)[0])).flatten(0, 1)
            self.tokens[filled : filled + len(keep)] = tokens[keep]
            filled += len(keep)

    def statistics(self) -> tuple[Tensor, Tensor]:
        some = self.tokens[:: len(self.tokens) // 16384 + 1].float()
        return some.mean(0), some.std(0, correction=0).clamp(min=1e-2)

    def standardise(self, mean: Tensor, std: Tensor) -> None:
        for part in self.tokens.split(4096):
            part.copy_((part - mean) / std)

    def draw(self, rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows and label points. A token that stands for several thinned ones is drawn as often as all of them."""
        rows = np.searchsorted(self._cumulative, rng.random(size) * self._cumulative[-1], side="right")
        return rows, rng.integers(_POINTS**2, size=size)

    def batch(self, rows: np.ndarray, points: np.ndarray) -> tuple[tuple[Tensor], Tensor]:
        index = torch.tensor(rows)
        return (self.tokens.index_select(0, index),), self.labels[index, torch.tensor(points)]


def _thin(points: list[np.ndarray], classes: int, most: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each view, the tokens to keep and how many each stands for."""
    highest = [own.max((1, 2)) for own in points]
    counts = np.bincount(np.concatenate(highest) + 1, minlength=classes + 1)[1:]
    rarity = np.append((counts / counts.sum().clip(min=1)).clip(min=1e-6) ** -0.5, 0)  # IGNORE picks the last.
    worth = [rarity[top] * np.where(own.min((1, 2)) != top, 4, 1) for own, top in zip(points, highest, strict=True)]
    factor = np.inf
    if counts.sum() > most:
        every = np.concatenate(worth)
        factor = most / every.sum()
        for _ in range(8):
            factor *= most / np.minimum(every * factor, 1).sum()
    rng = np.random.default_rng(0)
    kept = []
    for own, top in zip(worth, highest, strict=True):
        labelled = np.flatnonzero(top != IGNORE)
        chance = np.minimum(own[labelled] * factor, 1)
        lucky = rng.random(len(chance)) < chance
        kept.append((labelled[lucky], 1 / chance[lucky]))
    return kept
