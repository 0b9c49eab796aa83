"""Heads from tokens [batch, rows, columns, width] to logits [batch, classes, rows * CELLS, columns * CELLS]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.models.backends import takes_channels_last

CELLS = 4
"""A token is many pixels wide but knows where in its patch an edge runs, so it scores 4 x 4 cells."""
_HIDDEN = 256
_ATTENTION_HEADS = 4
_ATTENTION_LAYERS = 2


def _spread(cells: Tensor) -> Tensor:
    maps = F.pixel_shuffle(cells.flatten(3).permute(0, 3, 1, 2), CELLS)
    return maps if takes_channels_last(maps.device) else maps.contiguous()


class TokenHead(nn.Module):
    """A small MLP on each token alone, so it can train on tokens drawn at random from all images."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.mlp = nn.Sequential(
            nn.Linear(width, _HIDDEN),
            nn.GELU(),
            nn.Identity(),  # Saved models number their layers around it.
            nn.Linear(_HIDDEN, classes * CELLS**2),
            nn.Unflatten(-1, (classes, CELLS**2)),
        )

    def standardise(self, tokens: Tensor) -> Tensor:
        return (tokens - self.mean) / self.std

    def forward(self, tokens: Tensor) -> Tensor:
        return _spread(self.mlp(self.standardise(tokens)))


class AttentionHead(nn.Module):
    """Tokens and one learned query for each class attend to each other. A cell's logit is their product."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, _HIDDEN)
        self.queries = nn.Parameter(torch.randn(1, classes, _HIDDEN) * 0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _HIDDEN, _ATTENTION_HEADS, 2 * _HIDDEN, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(_ATTENTION_LAYERS)
        )
        self.norm = nn.LayerNorm(_HIDDEN)
        self.to_cells = nn.Linear(_HIDDEN, 64 * CELLS**2)
        self.to_classes = nn.Linear(_HIDDEN, 64)

    def forward(self, tokens: Tensor) -> Tensor:
        classes = self.queries.shape[1]
        x = torch.cat([self.queries.expand(tokens.shape[0], -1, -1), self.project(tokens.flatten(1, 2))], 1)
        for layer in self.layers:
            x = layer(x)
        x = self.norm(x)
        cells = self.to_cells(x[:, classes:]).unflatten(2, (CELLS**2, -1))
        logits = torch.einsum("btcd,bkd->btkc", cells, self.to_classes(x[:, :classes])) / 8
        return _spread(logits.unflatten(1, tokens.shape[1:3]))
