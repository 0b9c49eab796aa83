"""A fast model for much prediction: the first stages of a timm encoder, and a thin decoder."""

from pathlib import Path

import timm
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTHS = (32, 64, 96)


def _layer(inputs: int, outputs: int, size: int = 3, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2 * dilation, dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(True))


class Compact(nn.Module):
    """From normalised pixels whose sides are multiples of 16, to logits at a quarter of their size."""

    def __init__(self, encoder: str, bands: int, classes: int, weights: Path | None) -> None:
        super().__init__()
        self.encoder = timm.create_model(
            encoder,
            pretrained=weights is not None,
            pretrained_cfg_overlay={"file": str(weights)} if weights else None,
            features_only=True,
            out_indices=(1, 2, 3),
            in_chans=bands,
        )
        channels = self.encoder.feature_info.channels()  # type: ignore[operator,union-attr]
        self.lateral = nn.ModuleList(_layer(a, b, 1) for a, b in zip(channels, _WIDTHS, strict=True))
        self.wide = nn.ModuleList(_layer(_WIDTHS[2], _WIDTHS[2], dilation=dilation) for dilation in (1, 3))
        self.narrow = nn.ModuleList(_layer(_WIDTHS[at + 1], _WIDTHS[at], 1) for at in range(2))
        self.fuse = nn.ModuleList(_layer(width, width) for width in _WIDTHS[:2])
        self.out = nn.Conv2d(_WIDTHS[0], classes, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        *skips, x = (lateral(level) for lateral, level in zip(self.lateral, self.encoder(pixels), strict=True))
        for wide in self.wide:
            x = x + wide(x)
        for narrow, fuse in zip(reversed(self.narrow), reversed(self.fuse), strict=True):
            x = skips.pop() + F.interpolate(narrow(x), scale_factor=2.0, mode="bilinear")
            x = x + fuse(x)
        return self.out(x).float()
