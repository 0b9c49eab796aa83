"""The classifier that learns from a few strokes: ridge regressions on tokens and on a bank of pixel filters."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.models.networks.guided_filter import Guide
from maskwright.models.networks.resizing import features_at
from maskwright.models.segmenter import as_batch, normalised
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import ModelConfig

_SCALES = (0.8, 1.6, 3.2, 6.4)
"""Of the Gaussians, in pixels."""
_SURROUNDINGS = 16.0
_COLORS = 3
_MAX_BANDS = 24
_MIN_CONTRAST = 0.02
_FAINT = 0.05
"""In standard deviations of a band. Responses above this count by their logarithm."""
_POINTS_OF_A_CLASS = 160
"""The most in one tile."""
_MAX_JOINED = 20_000
_STRETCH = 128
"""In pixels. A region that is larger than this counts as a stroke for each square of it."""
_MAX_POINTS = 3000
_FOLDS = 3
_TOKEN_PENALTY = 2.5
_FILTER_PENALTY = 0.08
_HIDDEN = 192
"""Random features of the filters, which let a linear fit draw bent borders."""
_FILTER_SCORES = (0.0, 1.0)
"""Far from all strokes, that regression would be sure of anything."""
_BALANCE = 0.5
_PIXELS_AT_ONCE = 4096
_MIN_STD = 1e-2
_GAINS = torch.tensor([0.0, 1, 2, 3, 4, 6, 8, 11, 15])
"""From a regression's scores to logits."""
_USUAL_GAINS = torch.tensor([6.0, 3.0])
"""Of the tokens and of the filters."""
_DOUBT = 0.03
"""How much held-out loss a unit of distance from the usual gains must save, with a single stroke to judge by."""


class Ridge(NamedTuple):
    weights: Tensor
    """[features, classes]"""
    offsets: Tensor
    held_out: Tensor
    """[points, classes]: each point's scores from a fit without its fold."""

    def scores(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.offsets


def fit_ridge(features: Tensor, targets: Tensor, shares: Tensor, folds: Tensor, penalty: float) -> Ridge:
    """`shares` weigh the points, and add up to 1. The `penalty` is relative to the features' mean variance."""
    centre, prior = shares @ features, shares @ targets
    centred = features - centre
    rooted = centred * shares.sqrt()[:, None]
    wanted = (targets - prior) * shares.sqrt()[:, None]
    members = [folds == fold for fold in folds.unique()]
    sums = [(rooted[rows].T @ rooted[rows], rooted[rows].T @ wanted[rows]) for rows in members]
    gram, moments = (torch.stack(terms).sum(0) for terms in zip(*sums, strict=True))
    gram.diagonal().add_(penalty * gram.diagonal().mean() + torch.finfo().eps)

    held_out = torch.empty_like(targets)
    for rows, (fold_gram, fold_moments) in zip(members, sums, strict=True):
        held_out[rows] = centred[rows] @ _solve(gram - fold_gram, moments - fold_moments) + prior
    weights = _solve(gram, moments)
    return Ridge(weights, prior - centre @ weights, held_out)


def _solve(gram: Tensor, moments: Tensor) -> Tensor:
    return torch.cholesky_solve(moments, torch.linalg.cholesky(gram))


def _few_bands(pixels: np.ndarray, most: int = _COLORS) -> np.ndarray:
    """Neighbouring bands are averaged, until there are at most so many."""
    if pixels.shape[2] <= most:
        return pixels
    return np.stack([group.mean(2) for group in np.array_split(pixels, most, axis=2)], 2)


def filter_bank(pixels: np.ndarray) -> np.ndarray:
    """float32 [filters, height, width] from normalised [height, width, bands]."""
    found = []
    for band in np.moveaxis(_few_bands(pixels, _MAX_BANDS), 2, 0):
        found += [band, *(_blurred(band, scale) for scale in _SCALES[::2])]
    for band in np.moveaxis(_few_bands(pixels), 2, 0):
        found += _local_contrasts(band)
    grey = pixels.mean(2)
    for scale in _SCALES:
        found += [np.arcsinh(response / _FAINT) for response in _slope_and_curvatures(grey, scale)]
    return np.stack(found)


def _blurred(band: np.ndarray, scale: float) -> np.ndarray:
    return cv2.GaussianBlur(np.ascontiguousarray(band), (0, 0), scale)


def _local_contrasts(band: np.ndarray) -> list[np.ndarray]:
    """They are the same in a dim image as in a bright one."""
    around = _blurred(band, _SURROUNDINGS)
    spread = np.sqrt(_blurred((band - around) ** 2, _SURROUNDINGS)) + _MIN_CONTRAST
    return [np.log(spread), *((_blurred(band, scale) - around) / spread for scale in _SCALES[:3])]


def _slope_and_curvatures(band: np.ndarray, scale: float) -> list[np.ndarray]:
    """The length of the gradient, and both eigenvalues of the Hessian."""
    smooth = _blurred(band, scale)

    def derivative(across: int, down: int) -> np.ndarray:
        order = across + down
        return cv2.Sobel(smooth, cv2.CV_32F, across, down, scale=scale**order / 2 ** (4 - order))

    xx, yy, xy = derivative(2, 0), derivative(0, 2), derivative(1, 1)
    mean, radius = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    return [np.hypot(derivative(1, 0), derivative(0, 1)), mean + radius, mean - radius]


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
        step = 1 + sum(len(part.classes) for part in parts) // _MAX_JOINED
        parts = [part.at(torch.arange(0, len(part.classes), step)) for part in parts]
        firsts = np.cumsum([0, *(int(part.strokes.max()) + 1 for part in parts[:-1])]).tolist()
        apart = [part._replace(strokes=part.strokes + first) for part, first in zip(parts, firsts, strict=True)]
        return cls(*map(torch.cat, zip(*apart, strict=True)))

    def at(self, rows: Tensor) -> "Points":
        return Points(*(column[rows] for column in self))


class Tile:
    def __init__(self, pixels: np.ndarray, tokens: Tensor, config: ModelConfig) -> None:
        """`pixels` are as `read_pixels` gives them, and `tokens` are theirs, [rows, columns, width]."""
        mean, std = torch.tensor([config.mean, config.std])[..., None, None]
        picture = normalised(as_batch(pixels)[0], mean, std)
        if config.model.scale < 1:
            height, width = (max(1, round(config.model.scale * side)) for side in pixels.shape[:2])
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


class Classifier:
    """Two ridge regressions, each weighted by how well it predicts held-out strokes.

    One takes the tokens, and a guided filter moves its edges to the image's. The other takes random features of the filters.
    """

    def __init__(self, points: Points) -> None:
        points = _at_most(points, _MAX_POINTS)
        self.classes, positions, numbers = points.classes.unique(return_inverse=True, return_counts=True)
        """The indices of those that were painted, in the order of the logits."""
        targets = F.one_hot(positions).float()
        shares = F.normalize(numbers[positions] ** -_BALANCE, p=1, dim=0)
        folds = _folds(points)
        self.strokes_by_class = torch.stack([positions, points.strokes]).unique(dim=1)[0].bincount()

        tokens = points.tokens.float()
        spread = tokens.std(0, correction=0).clamp(min=_MIN_STD)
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
    spread = filters.std(0, correction=0).clamp(min=_MIN_STD)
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
