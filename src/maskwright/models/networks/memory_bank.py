"""The head of an anomaly detector: the distance from each token to the nearest in a memory bank of good ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DIMENSIONS = 192
"""A random projection onto so many keeps the order of distances, at a sixth of the work."""
_WORST_TOKENS = 4
"""A tile counts as much as the mean of so many, since good parts have single odd tokens too."""
_STEEPNESS = 8.0
"""The odds of an anomaly are the distance over the threshold, to this power."""
_MIN_DISTANCE = 1e-2


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    """[..., points, others]."""
    return points.square().sum(-1, keepdim=True) + (others.square().sum(-1) - points @ (2 * others.T))


def anomaly_map(squared: Tensor) -> Tensor:
    """From each token's squared distance to the bank, [tiles, tokens]. Its maximum is the tile's score."""
    distances = squared.clamp(min=_MIN_DISTANCE**2).sqrt()
    worst = F.pad(distances, (0, _WORST_TOKENS)).topk(_WORST_TOKENS).values
    return torch.minimum(distances, worst.mean(1, keepdim=True))


class MemoryBank(nn.Module):
    """From tokens [batch, rows, columns, width] to logits of background and anomaly, [batch, 2, rows, columns]."""

    projection: Tensor
    bank: Tensor
    threshold: Tensor

    def __init__(self, width: int, levels: int, size: int) -> None:
        super().__init__()
        self._levels = levels
        self.register_buffer("projection", torch.randn(width, _DIMENSIONS) / _DIMENSIONS**0.5)
        self.register_buffer("bank", torch.zeros(size, _DIMENSIONS))
        self.register_buffer("threshold", torch.ones(()))

    def embed(self, tokens: Tensor) -> Tensor:
        """Each of the encoder's levels gets unit length first, or a few tokens of large norm would decide."""
        levels = tokens.float().chunk(self._levels, -1)
        return torch.cat([F.normalize(level, dim=-1) for level in levels], -1) @ self.projection

    def forward(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            nearest = squared_distances(self.embed(tokens.flatten(1, 2)), self.bank).amin(-1)
            logits = _STEEPNESS * (anomaly_map(nearest) / self.threshold).log().unflatten(1, tokens.shape[1:3])
        return torch.stack([torch.zeros_like(logits), logits], 1)
