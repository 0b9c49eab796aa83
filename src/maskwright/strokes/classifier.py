"""Two ridge regressions, on tokens and on pixel filters. Each counts as far as it gets strokes right that it has not seen."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.strokes.ridge import fit_ridge
from maskwright.strokes.tiles import Points, Tile

_MOST_POINTS = 3000
_FOLDS = 3
_TOKEN_PENALTY = 2.5
_FILTER_PENALTY = 0.08
_HIDDEN = 192
"""Random features of the filters, which let a linear fit draw bent borders."""
_FILTER_SCORES = (0.0, 1.0)
"""Far from all strokes, that regression would be sure of anything."""
_BALANCE = 0.5
_PIXELS_AT_ONCE = 4096
_LEAST_STD = 1e-2
_GAINS = torch.tensor([0.0, 1, 2, 3, 4, 6, 8, 11, 15])
"""From a regression's scores to logits."""
_USUAL_GAINS = torch.tensor([6.0, 3.0])
"""Of the tokens and of the filters."""
_DOUBT = 0.03
"""How much held-out loss a unit of distance from the usual gains must save, with a single stroke to judge by."""


class Classifier:
    def __init__(self, points: Points) -> None:
        points = _at_most(points, _MOST_POINTS)
        self.classes, positions, numbers = points.classes.unique(return_inverse=True, return_counts=True)
        """The indices of those that were painted, in the order of the logits."""
        targets = F.one_hot(positions).float()
        shares = F.normalize(numbers[positions] ** -_BALANCE, p=1, dim=0)
        folds = _folds(points)
        self.strokes_by_class = torch.stack([positions, points.strokes]).unique(dim=1)[0].bincount()

        tokens = points.tokens.float()
        spread = tokens.std(0, correction=0).clamp(min=_LEAST_STD)
        on_tokens = fit_ridge(tokens / spread, targets, shares, folds, _TOKEN_PENALTY)
        self._hidden = _random_layer(points.filters)
        on_filters = fit_ridge(self._expanded(points.filters), targets, shares, folds, _FILTER_PENALTY)

        can_be_judged = torch.stack([targets[folds == fold].any(0) for fold in range(_FOLDS)]).sum(0)[positions] > 1
        strokes = len(points.strokes[can_be_judged].unique())
        held_out = torch.stack([on_tokens.held_out, on_filters.held_out.clamp(*_FILTER_SCORES)])
        self._token_gain, self._filter_gain = _best_gains(held_out, positions, shares * can_be_judged, strokes)
        self._on_tokens = on_tokens._replace(weights=on_tokens.weights / spread[:, None])
        self._on_filters = on_filters

    def _expanded(self, filters: Tensor) -> Tensor:
        weights, offsets = self._hidden
        return torch.addmm(offsets, filters, weights).relu_()

    def logits(self, tile: Tile) -> Tensor:
        """[painted classes, y, x], at the size of the tile's `pixels`."""
        found = tile.guide.followed_by(self.coarse_logits(tile.tokens)[None])[0].contiguous()
        if self._filter_gain:
            parts = tile.filters.flatten(1).split(_PIXELS_AT_ONCE, 1)
            for part, target in zip(parts, found.view(len(found), -1).split(_PIXELS_AT_ONCE, 1), strict=True):
                scores = self._on_filters.scores(self._expanded(part.T)).clamp_(*_FILTER_SCORES)
                target.add_(scores.T, alpha=self._filter_gain)
        return found

    def coarse_logits(self, tokens: Tensor) -> Tensor:
        """From the tokens alone, at their size."""
        return self._token_gain * self._on_tokens.scores(tokens.float()).permute(2, 0, 1)

    def indices(self, logits: Tensor) -> Tensor:
        return self.classes.to(torch.int16)[logits.max(0).indices]


def _at_most(points: Points, most: int) -> Points:
    """Rare classes keep theirs longest."""
    if len(points.classes) <= most:
        return points
    chances = points.classes.bincount()[points.classes] ** -1.0
    return points.at(torch.multinomial(chances, most, generator=torch.Generator().manual_seed(0)))


def _folds(points: Points) -> Tensor:
    """The strokes of each class are dealt in turn."""
    _, ranks = (points.classes * (points.strokes.max() + 1) + points.strokes).unique(return_inverse=True)
    return ranks % _FOLDS


def _random_layer(filters: Tensor) -> tuple[Tensor, Tensor]:
    """Each unit bends at one of the points."""
    generator = torch.Generator().manual_seed(0)
    spread = filters.std(0, correction=0).clamp(min=_LEAST_STD)
    weights = torch.randn(len(spread), _HIDDEN, generator=generator) / spread[:, None]
    anchors = filters[torch.randint(len(filters), (_HIDDEN,), generator=generator)]
    return weights, -(anchors * weights.T).sum(1)


def _best_gains(held_out: Tensor, positions: Tensor, shares: Tensor, strokes: int) -> list[float]:
    """`held_out` is [regressions, points, classes]."""
    pairs = torch.cartesian_prod(_GAINS[1:], _GAINS)
    logits = torch.einsum("gr,rpc->gcp", pairs, held_out)
    losses = F.cross_entropy(logits, positions.expand(len(pairs), -1), reduction="none") @ F.normalize(shares, 1, 0)
    doubts = _DOUBT * (pairs - _USUAL_GAINS).square().sum(1) / max(strokes, 1)
    return pairs[(losses + doubts).argmin()].tolist()
