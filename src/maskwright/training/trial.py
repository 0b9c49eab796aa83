"""How well an encoder's tokens tell the classes apart: a linear classifier on a few training tiles, scored on others."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.models.inference import Arithmetic, frozen_encoder
from maskwright.models.inputs import as_batch
from maskwright.models.segmenter import Segmenter
from maskwright.planning.encoder_choice import TRIAL_TILES
from maskwright.sampling.pixels import PixelStore
from maskwright.sampling.token_pool import label_points
from maskwright.sampling.views import labelled_tiles
from maskwright.schema.plan import ModelSpec, Precision
from maskwright.schema.sample import Sample

_TOKENS_PER_TILE = 300
_LEAST_TOKENS = 500
"""In each half. Fewer, as from a few strokes, cannot rank encoders."""
_RIDGE = 0.1
_LEAST_SHARE = 1e-4
_LEAST_STD = 1e-2


class _Tokens(NamedTuple):
    by_block: Tensor
    """[block, token, width]."""
    shares: Tensor
    """[token, class]: how much of each token's patch has the class."""


@torch.no_grad()
def scores_by_depth(
    model: Segmenter, precision: Precision, samples: Sequence[Sample], store: PixelStore, depths: Sequence[int]
) -> dict[int, float]:
    """The mIoU with only so many blocks. Empty if the labels are too few. The model must have tokens."""
    spec, shape = model.card.model, model.token_encoder.shape
    encoder = frozen_encoder(model, Arithmetic.in_training(model, precision)._replace(in_bytes=False))
    tiles = []
    for tile in islice(labelled_tiles(samples, store, spec.tile), TRIAL_TILES):
        pixels, labels = store.read(tile)
        normalised = model.normalise(as_batch(pixels).to(model.device))
        tokens = torch.cat(encoder.tokens_after(normalised, tuple(range(shape.depth)))).cpu()
        tiles.append(_labelled(tokens, labels, spec, len(model.card.classes)))
    if min(sum(len(tile.shares) for tile in tiles[start::2]) for start in (0, 1)) < _LEAST_TOKENS:
        return {}
    first, second = _joined(tiles[::2]), _joined(tiles[1::2])
    scores = {}
    for depth in depths:
        taps = list(replace(shape, depth=depth).taps)
        scores[depth] = _miou(_confusion(first, second, taps) + _confusion(second, first, taps))
    return scores


def _labelled(tokens: Tensor, labels: np.ndarray, spec: ModelSpec, classes: int) -> _Tokens:
    """Some of the tokens that have a label, evenly spread."""
    points = torch.tensor(label_points(labels, spec.grid(*labels.shape))).flatten(1).long()
    counts = torch.zeros(len(points), 1 + classes).scatter_add_(1, points + 1, torch.ones(points.shape))
    shares = counts[:, 1:] / points.shape[1]  # The first column counts the points without a label.
    labelled = shares.any(1).nonzero()[:, 0]
    kept = labelled[np.linspace(0, len(labelled) - 1, min(len(labelled), _TOKENS_PER_TILE)).astype(int)]
    return _Tokens(tokens[:, kept], shares[kept])


def _joined(tiles: list[_Tokens]) -> _Tokens:
    return _Tokens(torch.cat([tile.by_block for tile in tiles], 1), torch.cat([tile.shares for tile in tiles]))


def _confusion(fitted: _Tokens, scored: _Tokens, taps: list[int]) -> Tensor:
    """Of ridge regression with rare classes weighted up. Rows are truth."""
    known, new = (torch.cat(list(part.by_block[taps]), 1) for part in (fitted, scored))
    mean, std = known.mean(0), known.std(0).clamp(min=_LEAST_STD)
    known, new = (F.pad((features - mean) / std, (0, 1), value=1) for features in (known, new))
    weights = fitted.shares @ fitted.shares.mean(0).clamp(min=_LEAST_SHARE).rsqrt()
    weighted = (known * (weights / weights.sum())[:, None]).T
    classifier = torch.linalg.solve(weighted @ known + _RIDGE * torch.eye(len(weighted)), weighted @ fitted.shares)
    predicted = F.one_hot((new @ classifier).argmax(1), fitted.shares.shape[1])
    return scored.shares.T @ predicted.float()


def _miou(confusion: Tensor) -> float:
    hits, true = confusion.diagonal(), confusion.sum(1)
    return float((hits / (true + confusion.sum(0) - hits))[true > 0].mean())
