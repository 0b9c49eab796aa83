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
from maskwright.training.views import View, class_counts, where_data_is

POOL_BYTES = 1400 << 20
_POINTS_OF_A_CELL = POINTS // CELLS
"""Along its side. Each step takes the label at one of them."""
_VIEWS_FOR_STATISTICS = 40
_MIN_STD = 1e-2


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

    def __init__(
        self, store: PixelStore, features: FeatureStore, head: TokenHead, classes: int, slot_tokens: int, room: int
    ) -> None:
        """`room` is in bytes."""
        self._store, self._features, self._head, self._classes = store, features, head, classes
        self.slot_tokens, self._room = slot_tokens, room
        self._mean, self._std = head.mean.cpu(), head.std.cpu()
        self._views: Sequence[View] = ()
        self._in_slots: list[View | None] = []
        self._arrays: dict[str, Tensor] = {}
        """Each has a row for each token of each slot. Memory is taken only as they are written."""

    def show(self, views: Sequence[View], aimed: float = 0.0) -> None:
        """Draw from these from now on, with this fraction of the windows aimed at a class. What is loaded stays."""
        if not self._arrays:
            self._allocate(views[0])
        self._views = views
        if len(views) > len(self._in_slots):
            self._views = [views[index] for index in np.random.default_rng(0).permutation(len(views))]
        self._aimed = aimed
        self._turn = -1

    def _allocate(self, example: View) -> None:
        rows = self._read(example)
        slots = max(1, self._room // (self.slot_tokens * sum(array[0].nbytes for array in rows.values())))
        self._arrays = {name: one.new_empty(slots * self.slot_tokens, *one.shape[1:]) for name, one in rows.items()}
        self._in_slots = [None] * slots
        self._grids = np.zeros((slots, 2), np.int64)
        self._labelled = np.zeros((slots, self.slot_tokens), np.int32)
        """The places of each slot's tokens that have a label, and then zeros."""
        self._counts = np.zeros((slots, 1 + self._classes), np.int64)
        """Of each slot: those tokens, and its points of each class."""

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
        under = self._head.pixels_under(self._features.normalised_on_cpu(pixels), rows, columns)
        if under is not None:
            arrays["pixels"] = torch.from_numpy(_by_token(under[0].movedim(0, -1).half().numpy()))
        return arrays

    def _load(self, slot: int, view: View) -> None:
        if self._in_slots[slot] is view:
            return
        first, arrays = slot * self.slot_tokens, self._read(view)
        for name, array in arrays.items():
            self._arrays[name][first : first + len(array)] = array
        points = arrays["labels"].flatten(1).numpy()
        labelled = np.flatnonzero((points != IGNORE).any(1))
        self._labelled[slot, : len(labelled)] = labelled
        self._counts[slot] = len(labelled), *class_counts(points, self._classes)
        self._grids[slot] = token_grid(self._features.spec, *view.shape)
        self._in_slots[slot] = view

    def _tokens_to_show(self, windows: int, slots: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """For each window, a slot and a token in it: any that has a label, or one of a class that is drawn evenly."""
        labelled, by_class = self._counts[:slots, 0], self._counts[:slots, 1:]
        if not labelled.any():
            raise MaskwrightError("The labels are too sparse for the token head to see. Use --model tiny.")
        slot = np.searchsorted(labelled.cumsum(), rng.integers(labelled.sum(), size=windows), side="right")
        token = self._labelled[slot, rng.integers(labelled[slot])]
        aimed = np.flatnonzero(rng.random(windows) < self._aimed)
        for window, wanted in zip(aimed, rng.choice(np.flatnonzero(by_class.any(0)), len(aimed)), strict=True):
            weights = np.sqrt(by_class[:, wanted]).cumsum()  # So that small things are not drowned by large ones.
            slot[window] = found = np.searchsorted(weights, rng.random() * weights[-1], side="right")
            points = self._arrays["labels"][found * self.slot_tokens :][: self._grids[found].prod()].numpy()
            token[window] = rng.choice(np.flatnonzero(points == wanted)) // POINTS**2
        return slot, token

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
        side, windows = stage.window, stage.windows
        slot, token = self._tokens_to_show(windows, slots, rng)
        grid = self._grids[slot]
        inside = np.stack(np.divmod(token, grid[:, 1]), 1)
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
