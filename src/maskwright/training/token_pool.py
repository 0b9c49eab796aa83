"""The token pool: the cached views on the device, and the windows of them that a head learns from."""

import math
from collections.abc import Sequence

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
from maskwright.support.arrays import Array, to_device
from maskwright.training.balance import Balance, Lottery, by_class
from maskwright.training.batch import Batch, Batches
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.store import PixelStore, class_counts, points_in
from maskwright.training.views import View, where_data_is

POOL_BYTES = 1400 << 20
_POINTS_OF_A_CELL = POINTS // CELLS
"""Along its side. Each step takes the label at one of them."""
_VIEWS_IN_A_TURN = 8
_VIEWS_FOR_STATISTICS = 40
_MIN_STD = 1e-2


def label_points(labels: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """int16 [tokens, POINTS, POINTS]: the labels on a fine grid under each token."""
    rows, columns = grid
    return _by_token(cv2.resize(labels, (columns * POINTS, rows * POINTS), interpolation=cv2.INTER_NEAREST_EXACT))


def _by_token(points: Array) -> Array:
    """[rows * POINTS, columns * POINTS, ...] as [tokens, POINTS, POINTS, ...]."""
    rows, columns, rest = points.shape[0] // POINTS, points.shape[1] // POINTS, points.shape[2:]
    return points.reshape(rows, POINTS, columns, POINTS, *rest).swapaxes(1, 2).reshape(-1, POINTS, POINTS, *rest)


def _side_by_side(squares: Tensor, window: int) -> Tensor:
    """[windows * window * window, y, x, ...] as [windows, window * y, window * x, ...]."""
    return squares.unflatten(0, (-1, window, window)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def dropout_factors(
    dropout: float, rng: np.random.Generator, tokens: Tensor, windows: int, shard: np.ndarray
) -> Tensor:
    """For the `tokens` at the places `shard` among so many windows. All tokens of a window lose the same features."""
    is_kept = rng.random((windows, 1, 1, tokens.shape[3]), np.float32)[shard] >= dropout
    return to_device(is_kept, tokens.device).half() / (1 - dropout)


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
        self._store, self._features, self._head, self._classes = store, features, head, store.classes
        self.slot_tokens, self._room = slot_tokens, room
        self._device = head.mean.device
        self._views: Sequence[View] = ()
        self._in_slots: list[View | None] = []
        self._arrays: dict[str, Tensor] = {}
        """Each has a row for each token of each slot. On a CPU, memory is taken only as they are written."""

    def show(self, views: Sequence[View], aimed: float = 0.0) -> None:
        """Draw from these from now on, with this fraction of the windows aimed at a class. What is loaded stays."""
        if not self._arrays:
            self._allocate(views[0])
        self._reserve(min(len(views), len(self._in_slots)))
        self._views = views
        if len(views) > len(self._in_slots):
            self._views = [views[index] for index in np.random.default_rng(0).permutation(len(views))]
        self._balance = Balance(aimed, np.ones(self._classes.counted, bool))
        self._turn = -1

    def _allocate(self, example: View) -> None:
        _, rows = self._read(example)
        slots = max(1, self._room // (self.slot_tokens * sum(array[0].nbytes for array in rows.values())))
        reserved = slots * self.slot_tokens if self._device.type == "cpu" else 0
        self._arrays = {name: one.new_empty(reserved, *one.shape[1:]) for name, one in rows.items()}
        self._in_slots = [None] * slots
        self._grids = np.zeros((slots, 2), np.int64)
        self._weights = np.zeros((slots, 1 + self._classes.counted))
        self._places: list[dict[int, np.ndarray]] = [{}] * slots
        """Some tokens of each slot, by class. Under IGNORE are all that have any label."""

    def _reserve(self, slots: int) -> None:
        """A GPU gives memory at once, so it is asked only for what these views need."""
        for name, array in self._arrays.items():
            if len(array) < slots * self.slot_tokens:
                self._arrays[name] = array.new_empty(slots * self.slot_tokens, *array.shape[1:])
                self._in_slots = [None] * len(self._in_slots)

    @torch.no_grad()
    def _read(self, view: View) -> tuple[np.ndarray, dict[str, Tensor]]:
        """The label points of each token on the host, and all that the pool keeps of it."""
        pixels, labels = view.read(self._store)
        labels = labels if view.region.sample.has_label else where_data_is(pixels)
        tokens = to_device(self._features.tokens(pixels), self._device)
        rows, columns, _ = tokens.shape
        points = label_points(labels, (rows, columns))
        arrays = {
            "tokens": tokens.flatten(0, 1).float().sub_(self._head.mean).div_(self._head.std).half(),
            "labels": to_device(points, self._device),
        }
        under = self._head.pixels_under(self._features.normalised(pixels), rows, columns)
        if under is not None:
            arrays["pixels"] = _by_token(under[0].movedim(0, -1).half())
        return points.reshape(len(points), -1), arrays

    def _load(self, slot: int, view: View) -> None:
        if self._in_slots[slot] is view:
            return
        first, (points, arrays) = slot * self.slot_tokens, self._read(view)
        for name, array in arrays.items():
            self._arrays[name][first : first + len(array)] = array
        counts, labelled = class_counts(points, self._classes), np.flatnonzero((points != IGNORE).any(1))
        classes, tokens, _ = points_in(points, counts, self._classes).T
        self._places[slot] = by_class(classes, tokens.copy()) | {IGNORE: labelled}
        self._weights[slot] = self._balance.weights(counts)
        self._weights[slot, 0] = len(labelled)
        self._grids[slot] = token_grid(self._features.spec, *view.shape)
        self._in_slots[slot] = view

    def _tokens_to_show(self, windows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """For each window, a slot and a token in it: any that has a label, or one of a class that is drawn evenly."""
        slots, wanted = self._lottery.draw(windows, rng)
        choices = (self._places[slot][index] for slot, index in zip(slots.tolist(), wanted.tolist(), strict=True))
        picks = zip(choices, rng.random(windows).tolist(), strict=True)
        return slots, np.array([tokens[int(pick * len(tokens))] for tokens, pick in picks])

    def _advance(self, arrived: int) -> None:
        """In each turn, the views that have been in the pool longest give way."""
        views, slots = self._views, min(len(self._views), len(self._in_slots))
        turn = arrived - arrived % min(_VIEWS_IN_A_TURN, slots) if len(views) > slots else 0
        if turn == self._turn:
            return
        for place in range(turn if self._turn < 0 else max(turn, self._turn + slots), turn + slots):
            self._load(place % slots, views[place % len(views)])
        if not self._weights[:slots].any():
            raise MaskwrightError("The labels are too sparse for the encoder's patches. Use --model tiny.")
        self._turn, self._lottery = turn, Lottery(self._balance, self._weights[:slots])

    def batches(self, stage: Stage, seed: tuple[int, ...], steps: range) -> Batches:
        """This process's."""
        shard = np.array(kit.shard(range(stage.windows)))
        return (self.draw(stage, step, np.random.default_rng([*seed, step]), shard) for step in steps)

    def draw(self, stage: Stage, step: int, rng: np.random.Generator, shard: np.ndarray) -> Batch:
        """The windows at the places `shard` of a step's batch. Steps must come in order."""
        self._advance(step // math.ceil(self.slot_tokens / stage.batch))
        side, windows = stage.window, stage.windows
        slot, token = self._tokens_to_show(windows, rng)
        grid = self._grids[slot]
        inside = np.stack(np.divmod(token, grid[:, 1]), 1)
        corner = (inside - rng.integers(side, size=(windows, 2))).clip(0, np.maximum(grid - side, 0))

        # A window that is larger than its view repeats the last tokens, without labels.
        wanted = (corner[:, :, None] + np.arange(side))[shard]
        found = np.minimum(wanted, grid[shard, :, None] - 1)
        places = found[:, 0, :, None] * grid[shard, 1, None, None] + found[:, 1, None, :]
        index = to_device((slot[shard, None, None] * self.slot_tokens + places).ravel(), self._device)
        is_outside = (wanted != found)[:, 0, :, None] | (wanted != found)[:, 1, None, :]
        taken = {name: array.index_select(0, index) for name, array in self._arrays.items()}

        down, across = rng.integers(_POINTS_OF_A_CELL, size=2)
        labels = taken["labels"][:, down::_POINTS_OF_A_CELL, across::_POINTS_OF_A_CELL]
        labels.masked_fill_(to_device(is_outside.reshape(-1, 1, 1), self._device), IGNORE)
        tokens = taken["tokens"].view(len(shard), side, side, -1)
        if stage.dropout:
            tokens *= dropout_factors(stage.dropout, rng, tokens, windows, shard)
        pixels = _side_by_side(taken["pixels"], side).movedim(-1, 1) if "pixels" in taken else None
        return Batch(tokens=tokens, pixels=pixels, labels=_side_by_side(labels, side))
