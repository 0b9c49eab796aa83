"""The token pool: the cached views in memory, and the windows of them that a head learns from."""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.encoders import token_grid
from maskwright.models.networks.heads import CELLS, POINTS, TokenHead
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Stage
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.sampler import Batch
from maskwright.training.store import PixelStore
from maskwright.training.views import View, where_data_is

POOL_BYTES = 1400 << 20
_POINTS_OF_A_CELL = POINTS // CELLS
"""Along its side. Each step takes the label at one of them."""
_VIEWS_FOR_STATISTICS = 40
_MIN_STD = 1e-2
_RARITY_POWER = 0.25
"""A window is aimed at a class more often by its frequency to the power of minus this."""
_MIN_FREQUENCY = 1e-5


def label_points(labels: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """int16 [tokens, POINTS, POINTS]: the labels on a fine grid under each token."""
    rows, columns = grid
    return _by_token(cv2.resize(labels, (columns * POINTS, rows * POINTS), interpolation=cv2.INTER_NEAREST_EXACT))


def _by_token(points: np.ndarray) -> np.ndarray:
    """[rows * POINTS, columns * POINTS, ...] as [tokens, POINTS, POINTS, ...]."""
    rows, columns, rest = points.shape[0] // POINTS, points.shape[1] // POINTS, points.shape[2:]
    return points.reshape(rows, POINTS, columns, POINTS, *rest).swapaxes(1, 2).reshape(-1, POINTS, POINTS, *rest)


def _side_by_side(squares: Tensor, window: int) -> Tensor:
    """[windows * window * window, y, x, ...] as [windows, window * y, window * x, ...]."""
    return squares.unflatten(0, (-1, window, window)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def dropout_factors(dropout: float, rng: np.random.Generator, windows: int, width: int) -> Tensor:
    """[windows, 1, 1, width]: all tokens of a window lose the same features."""
    return torch.from_numpy(rng.random((windows, 1, 1, width), np.float32) >= dropout).half() / (1 - dropout)


def token_statistics(views: Sequence[View], store: PixelStore, features: FeatureStore) -> tuple[Tensor, Tensor]:
    """The mean and std of each feature, over the labelled tokens of some of the views."""
    labelled = []
    for view in views[:: math.ceil(len(views) / _VIEWS_FOR_STATISTICS)]:
        pixels, labels = view.read(store)
        tokens = features.tokens(pixels)
        has_label = (label_points(labels, (tokens.shape[0], tokens.shape[1])) != IGNORE).any((1, 2))
        labelled.append(tokens.flatten(0, 1)[has_label if has_label.any() else ...])
    std, mean = torch.std_mean(torch.cat(labelled).float(), 0, correction=0)
    return mean, std.clamp(min=_MIN_STD)


class TokenPool:
    """Views in slots of one size: their standardised tokens, their labels, and the pixels that the head takes.

    If there are more views than slots, they take turns. Which are in the pool depends only on the step.
    """

    def __init__(self, store: PixelStore, features: FeatureStore, head: TokenHead, slot_tokens: int, room: int) -> None:
        """`room` is in bytes."""
        self._room = room
        self._store, self._features, self._head, self.slot_tokens = store, features, head, slot_tokens
        self._mean, self._std = head.mean.cpu(), head.std.cpu()
        self._views: Sequence[View] = ()
        self._in_slots: list[View | None] = []
        self._arrays: dict[str, Tensor] = {}
        """Each has a row for each token of each slot. Memory is taken only as they are written."""

    def show(self, views: Sequence[View], class_pixels: np.ndarray | None) -> None:
        """Draw from these from now on. With `class_pixels`, rare classes more often. What is loaded already stays."""
        if not self._arrays:
            self._allocate(views[0])
        self._views = views
        if len(views) > len(self._in_slots):
            self._views = [views[index] for index in np.random.default_rng(0).permutation(len(views))]
        frequencies = None if class_pixels is None else (class_pixels / class_pixels.sum()).clip(min=_MIN_FREQUENCY)
        self._rarity = None if frequencies is None else np.append(frequencies**-_RARITY_POWER, 0)  # IGNORE picks the 0.
        self._turn = -1

    def _allocate(self, example: View) -> None:
        rows = self._read(example)
        slots = max(1, self._room // (self.slot_tokens * sum(array[0].nbytes for array in rows.values())))
        self._arrays = {name: one.new_empty(slots * self.slot_tokens, *one.shape[1:]) for name, one in rows.items()}
        self._in_slots = [None] * slots
        self._grids = np.zeros((slots, 2), np.int64)
        self._weights = np.zeros(slots)
        self._cumulative = np.empty((slots, self.slot_tokens))
        """A slot's index, plus the fraction of its weight up to each token."""

    @torch.no_grad()
    def _read(self, view: View) -> dict[str, Tensor]:
        pixels, labels = view.read(self._store)
        labels = labels if view.region.sample.has_label else where_data_is(pixels)
        tokens = self._features.tokens(pixels)
        rows, columns, _ = tokens.shape
        arrays = {
            "tokens": tokens.flatten(0, 1).float().sub_(self._mean).div_(self._std).half(),
            "labels": torch.from_numpy(label_points(labels, (rows, columns))),
        }
        under = self._head.pixels_under(self._features.normalised(pixels), rows, columns)
        if under is not None:
            arrays["pixels"] = torch.from_numpy(_by_token(under[0].movedim(0, -1).half().cpu().numpy()))
        return arrays

    def _load(self, slot: int, view: View) -> None:
        first = slot * self.slot_tokens
        if self._in_slots[slot] is not view:
            for name, array in self._read(view).items():
                self._arrays[name][first : first + len(array)] = array
            self._in_slots[slot] = view
            self._grids[slot] = token_grid(self._features.spec, *view.shape)
        points = self._arrays["labels"][first : first + self._grids[slot].prod()].flatten(1).numpy()
        weights = (points != IGNORE).any(1) if self._rarity is None else self._rarity[points].mean(1)
        self._weights[slot] = weights.sum()
        self._cumulative[slot] = slot + 1
        self._cumulative[slot, : len(weights)] = slot + np.minimum(weights.cumsum() / (weights.sum() or 1), 1)

    def _advance(self, turn: int) -> int:
        """With each turn, the view that has been in the pool longest gives way. Returns the number of slots in use."""
        views, slots = self._views, min(len(self._views), len(self._in_slots))
        turn = turn if len(views) > slots else 0
        if turn != self._turn:
            for place in range(turn if self._turn < 0 else max(turn, self._turn + slots), turn + slots):
                self._load(place % slots, views[place % len(views)])
            self._turn = turn
        return slots

    def batches(self, stage: Stage, seed: tuple[int, ...], steps: range) -> Iterator[Batch]:
        """This process's."""
        shard = np.array(kit.shard(range(stage.windows)))
        return (self.draw(stage, step, np.random.default_rng([*seed, step]), shard) for step in steps)

    def draw(self, stage: Stage, step: int, rng: np.random.Generator, shard: np.ndarray) -> Batch:
        """The windows at the places `shard` of a step's batch. Steps must come in order."""
        slots = self._advance(step // math.ceil(self.slot_tokens / stage.batch))
        weights = self._weights[:slots].cumsum()
        if not weights[-1]:
            raise MaskwrightError("The labels are too sparse for the token head to see. Use --model tiny.")
        side, windows = stage.window, stage.windows
        slot = np.searchsorted(weights, rng.random(windows) * weights[-1], side="right")
        aimed_at = np.searchsorted(self._cumulative[:slots].ravel(), slot + rng.random(windows), side="right")
        grid = self._grids[slot]
        inside = np.stack(np.divmod(aimed_at - slot * self.slot_tokens, grid[:, 1]), 1)
        corner = (inside - rng.integers(side, size=(windows, 2))).clip(0, np.maximum(grid - side, 0))

        # A window that is larger than its view repeats the last tokens, without labels.
        wanted = (corner[:, :, None] + np.arange(side))[shard]
        found = np.minimum(wanted, grid[shard, :, None] - 1)
        places = found[:, 0, :, None] * grid[shard, 1, None, None] + found[:, 1, None, :]
        index = torch.from_numpy((slot[shard, None, None] * self.slot_tokens + places).ravel())
        is_outside = (wanted != found)[:, 0, :, None] | (wanted != found)[:, 1, None, :]
        taken = {name: array.index_select(0, index) for name, array in self._arrays.items()}

        down, across = rng.integers(_POINTS_OF_A_CELL, size=2)
        labels = taken["labels"][:, down::_POINTS_OF_A_CELL, across::_POINTS_OF_A_CELL]
        labels[torch.from_numpy(is_outside.ravel())] = IGNORE
        tokens = taken["tokens"].view(len(shard), side, side, -1)
        if stage.dropout:
            tokens *= dropout_factors(stage.dropout, rng, windows, tokens.shape[3])[shard]
        pixels = _side_by_side(taken["pixels"], side).movedim(-1, 1) if "pixels" in taken else None
        return Batch(tokens=tokens, pixels=pixels, labels=_side_by_side(labels, side))
