"""The labelled tokens that a head draws its batches from."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from maskwright.models.encoders import token_grid
from maskwright.models.networks.heads import CELLS
from maskwright.sampling.batch import Batch
from maskwright.sampling.features import FeatureStore
from maskwright.sampling.pixels import PixelStore
from maskwright.sampling.views import View
from maskwright.schema.classes import IGNORE

_POOL_BYTES = 1100 << 20
_POINTS = 2
"""Labels are kept at 2 x 2 points in each cell, and each draw takes one of them."""
POINTS_ACROSS_A_TOKEN = CELLS * _POINTS
_TOKENS_FOR_STATISTICS = 16384
_LEAST_STD = 1e-2
_TOKENS_AT_ONCE = 4096
"""Standardising makes a float32 copy of this many."""
_EDGE_WORTH = 4
"""A token with more than one label is worth this many that have one."""
_ROUNDS = 8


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
        return some.mean(0), some.std(0, correction=0).clamp(min=_LEAST_STD)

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
