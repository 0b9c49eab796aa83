"""How well an encoder's tokens tell the classes apart: a linear classifier on a few training tiles, scored on others."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright import kit
from maskwright.models.inference import Arithmetic
from maskwright.models.inputs import as_batch
from maskwright.models.segmenter import Segmenter
from maskwright.planning.encoder_choice import TRIAL_TILES
from maskwright.sampling.pixels import PixelStore
from maskwright.sampling.token_pool import label_points
from maskwright.sampling.views import labelled_tiles
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Precision
from maskwright.schema.sample import Sample
from maskwright.strokes.ridge import fit_ridge

_TOKENS_PER_TILE = 300
_LEAST_TOKENS = 500
"""In each half. Fewer, as from a few strokes, cannot rank encoders."""
_RIDGE_PENALTY = 0.05
_MIN_CLASS_FRACTION = 1e-4
_LEAST_STD = 1e-2


class _Tokens(NamedTuple):
    by_depth: Tensor
    """[depth, token, width]."""
    labels: Tensor
    """[token, point]: the class indices on a fine grid under each token."""


@torch.no_grad()
def scores_by_depth(
    model: Segmenter, precision: Precision, samples: Sequence[Sample], store: PixelStore, depths: Sequence[int]
) -> dict[int, float]:
    """The mIoU with only so many blocks. Empty if the labels are too few. The model must have tokens."""
    encoder = model.token_encoder.frozen(Arithmetic.in_training(model, precision).dtype)
    tiles = []
    for tile in islice(labelled_tiles(samples, store, model.card.model.tile), TRIAL_TILES):
        pixels, labels = store.read(tile)
        normalised = model.normalise(as_batch(pixels).to(model.device))
        tiles.append(_labelled(torch.cat(encoder.at_depths(normalised, depths)).cpu(), labels))
    if min(sum(len(tile.labels) for tile in tiles[start::2]) for start in (0, 1)) < _LEAST_TOKENS:
        return {}
    points = torch.cat([tile.labels for tile in tiles])
    folds = torch.cat([torch.full((len(tile.labels),), number % 2) for number, tile in enumerate(tiles)])
    by_depth = torch.cat([tile.by_depth for tile in tiles], 1)
    return {
        depth: _cross_validated_miou(tokens, points, folds, len(model.card.classes))
        for depth, tokens in zip(depths, by_depth, strict=True)
    }


def _labelled(tokens: Tensor, labels: np.ndarray) -> _Tokens:
    """Of tokens [depth, rows, columns, width], some that have a label, evenly spread."""
    _, rows, columns, _ = tokens.shape
    points = torch.tensor(label_points(labels, (rows, columns))).flatten(1).long()
    labelled = (points != IGNORE).any(1).nonzero()[:, 0]
    kept = labelled[np.linspace(0, len(labelled) - 1, min(len(labelled), _TOKENS_PER_TILE)).astype(int)]
    return _Tokens(tokens.flatten(1, 2)[:, kept], points[kept])


def _cross_validated_miou(tokens: Tensor, points: Tensor, folds: Tensor, classes: int) -> float:
    """Of ridge regression onto each token's fractions of the classes, with rare classes weighted up."""
    counts = torch.zeros(len(points), 1 + classes).scatter_add_(1, points + 1, torch.ones(points.shape))
    fractions = counts[:, 1:] / points.shape[1]  # The first column counts the points without a label.
    weights = F.normalize(fractions @ fractions.mean(0).clamp(min=_MIN_CLASS_FRACTION).rsqrt(), p=1, dim=0)
    ridge = fit_ridge(tokens / tokens.std(0).clamp(min=_LEAST_STD), fractions, weights, folds, _RIDGE_PENALTY)
    matrix = kit.ConfusionMatrix(classes, ignore_index=IGNORE)
    matrix.update(ridge.held_out.argmax(1, keepdim=True).expand_as(points), points)
    return matrix.compute(all_processes=False).miou or 0.0
