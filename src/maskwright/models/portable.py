"""A model rewritten, without changing its results, in operations that ONNX has at any height and width."""

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import PATCH

if TYPE_CHECKING:
    from maskwright.models.networks.vit import TokenEncoder


def _resizing(old: int, new: int, *, cubic: bool) -> Tensor:
    """[new, old]: the weights of torch's antialiased resizing along one side."""
    centres, source = torch.arange(new) + 0.5, torch.arange(old) + 0.5
    ratio = (source[-1] + 0.5) / (centres[-1] + 0.5)
    x = (source - ratio * centres[:, None]).abs() / ratio.clamp(min=1)
    if cubic:
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((-0.5 * x + 2.5) * x - 4) * x + 2) * (x < 2))
    else:
        weights = (1 - x).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


def _resize(maps: Tensor, height: int, width: int, *, cubic: bool = False) -> Tensor:
    return _resizing(maps.shape[2], height, cubic=cubic) @ maps @ _resizing(maps.shape[3], width, cubic=cubic).T


class _Encoder(nn.Module):
    """A TokenEncoder that resizes by products of matrices."""

    def __init__(self, encoder: "TokenEncoder") -> None:
        super().__init__()
        self.original = encoder

    def forward(self, pixels: Tensor) -> Tensor:
        encoder, vit = self.original, self.original.vit
        assert vit.pos_embed is not None
        assert vit.cls_token is not None
        rows, columns = encoder.spec.grid(*pixels.shape[2:])
        size = (rows * PATCH, columns * PATCH)
        rgb = (pixels.permute(0, 2, 3, 1) @ encoder.mix.T).permute(0, 3, 1, 2)
        rgb = _resize(rgb, *size) if encoder.antialias else nn.functional.interpolate(rgb, size, mode="bilinear")
        positions = vit.pos_embed[:, 1:].unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)
        patches = vit.patch_embed.proj(rgb) + _resize(positions, rows, columns, cubic=True)
        class_token = (vit.cls_token + vit.pos_embed[:, :1]).expand(patches.shape[0], -1, -1)
        x = torch.cat([class_token, patches.flatten(2).transpose(1, 2)], 1)
        taps = []
        for depth, block in enumerate(vit.blocks):
            x = block(x)
            if depth in encoder.shape.taps:
                taps.append(vit.norm(x)[:, 1:])
        return torch.cat(taps, 2).reshape(-1, rows, columns, encoder.width)


def _pooling(old: int, new: int) -> Tensor:
    """[new, old]: the weights of adaptive average pooling along one side."""
    source, target = torch.arange(old), torch.arange(new)[:, None]
    inside = (((source + 1) * new > target * old) & (source * new < (target + 1) * old)).float()
    return inside / inside.sum(1, keepdim=True)


class _Pool(nn.Module):
    """Adaptive average pooling."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def forward(self, maps: Tensor) -> Tensor:
        return _pooling(maps.shape[2], self.height) @ maps @ _pooling(maps.shape[3], self.width).T


def portable(model: Segmenter) -> Segmenter:
    model = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
    if model.family.has_tokens:
        model.set_submodule("encoder", _Encoder(model.token_encoder))
    for name, part in list(model.named_modules()):
        if isinstance(part, nn.AdaptiveAvgPool2d):
            size = part.output_size
            height, width = size if isinstance(size, tuple | list) else (size, size)
            if height and width and (height, width) != (1, 1):
                model.set_submodule(name, _Pool(height, width))
    return model.eval().requires_grad_(False)
