"""Ridge regression onto classes, in closed form."""

from typing import NamedTuple

import torch
from torch import Tensor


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
