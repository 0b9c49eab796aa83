"""Heads from tokens [batch, rows, columns, width] and their pixels to logits [batch, classes, rows * CELLS, columns * CELLS]."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.models.backends import takes_channels_last
from maskwright.models.families.tokens import MAX_HEAD_BANDS

CELLS = 4
"""A token is many pixels wide but knows where in its patch an edge runs, so it scores 4 x 4 cells."""
POINTS = 2 * CELLS
"""Along a token's side, how many pixels a head sees and how many labels it learns from."""
_HIDDEN = 256
_CONV_WIDTH = 160
_CONV_BLOCKS = 2
_CELL_WIDTH = 16
_ATTENTION_HEADS = 4
_ATTENTION_LAYERS = 2


def _spread(cells: Tensor) -> Tensor:
    maps = F.pixel_shuffle(cells.flatten(3).permute(0, 3, 1, 2), CELLS)
    return maps if takes_channels_last(maps.device) else maps.contiguous()


class TokenHead(nn.Module, ABC):
    """A head that can learn from small windows of cached tokens."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def forward(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        return self.decode((tokens - self.mean) / self.std, self.pixels_under(pixels, *tokens.shape[1:3]))

    def pixels_under(self, pixels: Tensor, rows: int, columns: int) -> Tensor | None:
        """What it takes of the normalised pixels, if anything: [batch, bands, rows * POINTS, columns * POINTS]."""
        return None

    def decode(self, tokens: Tensor, pixels: Tensor | None) -> Tensor:
        """From standardised tokens, and from what `pixels_under` gives. Both may be float16."""
        if tokens.dtype == torch.float16 and not torch.is_autocast_enabled(tokens.device.type):
            tokens, pixels = tokens.float(), None if pixels is None else pixels.float()
        return self._layers(tokens, pixels)

    @abstractmethod
    def _layers(self, tokens: Tensor, pixels: Tensor | None) -> Tensor: ...


class MlpHead(TokenHead):
    """An MLP on each token alone. It suits sparse labels, which say nothing about edges."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, _HIDDEN),
            nn.GELU(),
            nn.Identity(),  # Saved models number their layers around it.
            nn.Linear(_HIDDEN, classes * CELLS**2),
        )

    def _layers(self, tokens: Tensor, pixels: Tensor | None) -> Tensor:
        return _spread(self.mlp(tokens))


class ConvHead(TokenHead):
    """Separable convolutions over neighbouring tokens, and a thin layer on the cells that also sees their pixels."""

    def __init__(self, width: int, classes: int, bands: int) -> None:
        super().__init__(width)
        self.project = nn.Linear(width, _CONV_WIDTH)
        self.blocks = nn.ModuleList(_separable(_CONV_WIDTH) for _ in range(_CONV_BLOCKS))
        self.classify = nn.Linear(_CONV_WIDTH, classes * CELLS**2)
        self.to_cells = nn.Linear(_CONV_WIDTH, _CELL_WIDTH * CELLS**2)
        self.stem = nn.Conv2d(min(bands, MAX_HEAD_BANDS), _CELL_WIDTH, 4, POINTS // CELLS, 1)
        self.fuse = nn.Conv2d(_CELL_WIDTH, _CELL_WIDTH, 3, padding=1)
        self.correct = nn.Conv2d(_CELL_WIDTH, classes, 1)
        nn.init.zeros_(self.correct.weight)

    def pixels_under(self, pixels: Tensor, rows: int, columns: int) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):
            if pixels.shape[1] > MAX_HEAD_BANDS:
                pixels = torch.stack([group.mean(1) for group in pixels.tensor_split(MAX_HEAD_BANDS, 1)], 1)
            # Twice as many points are averaged, since ONNX has no antialiasing like torch's.
            return F.avg_pool2d(F.interpolate(pixels, (2 * POINTS * rows, 2 * POINTS * columns), mode="bilinear"), 2)

    def _layers(self, tokens: Tensor, pixels: Tensor | None) -> Tensor:
        x = F.gelu(self.project(tokens)).permute(0, 3, 1, 2)
        x = x if takes_channels_last(x.device) else x.contiguous()
        for block in self.blocks:
            x = x + block(x)
        x = x.permute(0, 2, 3, 1)
        cells = F.relu(_spread(self.to_cells(x)) + self.stem(pixels))
        return _spread(self.classify(x)) + self.correct(cells + F.relu(self.fuse(cells)))


def _separable(width: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1, groups=width), nn.GELU(), nn.Conv2d(width, width, 1))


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

    def forward(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        classes = self.queries.shape[1]
        x = torch.cat([self.queries.expand(tokens.shape[0], -1, -1), self.project(tokens.flatten(1, 2))], 1)
        for layer in self.layers:
            x = layer(x)
        x = self.norm(x)
        cells = self.to_cells(x[:, classes:]).unflatten(2, (CELLS**2, -1))
        logits = torch.einsum("btcd,bkd->btkc", cells, self.to_classes(x[:, :classes])) / 8
        return _spread(logits.unflatten(1, tokens.shape[1:3]))
