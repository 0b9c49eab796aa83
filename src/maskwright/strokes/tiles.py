"""A tile as the classifier sees it, and the labelled points that it learns from."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.models.inputs import as_batch, normalised
from maskwright.models.networks.guided import Guide
from maskwright.models.networks.resizing import features_at
from maskwright.schema.card import Card
from maskwright.schema.classes import IGNORE
from maskwright.strokes.filters import filter_bank

_POINTS_OF_A_CLASS = 160
"""The most in one tile."""
_MOST_JOINED = 20_000
_STRETCH = 128
"""In pixels. A region that is larger than this counts as a stroke for each square of it."""


class Points(NamedTuple):
    """A row for each."""

    tokens: Tensor
    filters: Tensor
    classes: Tensor
    strokes: Tensor
    """The same number for those that were painted together."""

    @classmethod
    def joined(cls, parts: Sequence["Points"]) -> "Points":
        """Of very many, some are left out."""
        step = 1 + sum(len(part.classes) for part in parts) // _MOST_JOINED
        parts = [part.at(torch.arange(0, len(part.classes), step)) for part in parts]
        firsts = np.cumsum([0, *(int(part.strokes.max()) + 1 for part in parts[:-1])]).tolist()
        apart = [part._replace(strokes=part.strokes + first) for part, first in zip(parts, firsts, strict=True)]
        return cls(*map(torch.cat, zip(*apart, strict=True)))

    def at(self, rows: Tensor) -> "Points":
        return Points(*(column[rows] for column in self))


class Tile:
    def __init__(self, pixels: np.ndarray, tokens: Tensor, card: Card) -> None:
        """`pixels` are as `read_pixels` gives them, and `tokens` are theirs, [rows, columns, width]."""
        mean, std = torch.tensor([card.mean, card.std])[..., None, None]
        picture = normalised(as_batch(pixels)[0], mean, std)
        if card.model.scale < 1:
            height, width = (max(1, round(card.model.scale * side)) for side in pixels.shape[:2])
            picture = F.adaptive_avg_pool2d(picture, (height, width))
        self.pixels = picture.permute(1, 2, 0).contiguous().numpy()
        """No larger than the encoder sees them."""
        self.tokens = tokens

    @cached_property
    def filters(self) -> Tensor:
        return torch.from_numpy(filter_bank(self.pixels))

    @cached_property
    def guide(self) -> Guide:
        return Guide(torch.from_numpy(self.pixels).permute(2, 0, 1)[None])

    def points(self, labels: np.ndarray) -> Points:
        """From class indices, of which some are not IGNORE. However thin a stroke is, it has its share."""
        present = np.unique(labels[labels != IGNORE]).tolist()
        chosen = [_spread_over_strokes(labels == index) for index in present]
        rows, columns, strokes = torch.from_numpy(np.concatenate(chosen, 1))
        classes = torch.from_numpy(labels[rows.numpy(), columns.numpy()]).long()
        strokes = (classes * labels.size + strokes).unique(return_inverse=True)[1]
        rows, columns = (
            places * new // old
            for places, new, old in zip((rows, columns), self.pixels.shape, labels.shape, strict=False)
        )
        places = torch.stack([rows, columns], 1)
        tokens = features_at(self.tokens.permute(2, 0, 1)[None], places, self.pixels.shape[:2])
        return Points(tokens, self.filters[:, rows, columns].T, classes, strokes)


def _spread_over_strokes(inside: np.ndarray) -> np.ndarray:
    """[3, points]: the row, the column and the stroke. Each stroke has a share by the root of its area."""
    _, regions, boxes, _ = cv2.connectedComponentsWithStats(inside.view(np.uint8))
    rows, columns = np.nonzero(inside)
    region = regions[rows, columns].astype(np.int64)
    is_large = boxes[region, cv2.CC_STAT_WIDTH : cv2.CC_STAT_AREA].max(1) > 2 * _STRETCH
    square = rows // _STRETCH * inside.shape[1] + columns // _STRETCH
    _, strokes, areas = np.unique(np.where(is_large, -1 - square, region), return_inverse=True, return_counts=True)
    waits = np.random.default_rng(0).exponential(np.sqrt(areas[strokes]))
    first = np.argpartition(waits, min(_POINTS_OF_A_CLASS, len(waits)) - 1)[:_POINTS_OF_A_CLASS]
    return np.stack([rows[first], columns[first], strokes[first]])
