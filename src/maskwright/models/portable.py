"""A model rewritten, without changing its results, in operations that ONNX has at any height and width."""

import copy

import torch
from torch import Tensor, nn

from maskwright.models.encoder import TokenEncoder
from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import PATCH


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
    def __init__(self, encoder: TokenEncoder) -> None:
        super().__init__()
        self.original = encoder

    def forward(self, pixels: Tensor) -> Tensor:
        own, vit = self.original, self.original.vit
        assert vit.pos_embed is not None
        assert vit.cls_token is not None
        rows, columns = own.spec.grid(*pixels.shape[2:])
        rgb, size = (pixels.permute(0, 2, 3, 1) @ own.mix.T).permute(0, 3, 1, 2), (rows * PATCH, columns * PATCH)
        rgb = _resize(rgb, *size) if own.antialias else nn.functional.interpolate(rgb, size, mode="bilinear")
        places = vit.pos_embed[:, 1:].unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)
        x = vit.patch_embed.proj(rgb) + _resize(places, rows, columns, cubic=True)
        first = (vit.cls_token + vit.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
        x, taps = torch.cat([first, x.flatten(2).transpose(1, 2)], 1), []
        for depth, block in enumerate(vit.blocks):
            x = block(x)
            if depth in own.shape.taps:
                taps.append(vit.norm(x)[:, 1:])
        return torch.cat(taps, 2).reshape(-1, rows, columns, own.width)


class _Pool(nn.Module):
    """Adaptive average pooling."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, maps: Tensor) -> Tensor:
        def bins(old: int, new: int) -> Tensor:
            at, own = torch.arange(old), torch.arange(new)[:, None]
            inside = (((at + 1) * new > own * old) & (at * new < (own + 1) * old)).float()
            return inside / inside.sum(1, keepdim=True)

        return bins(maps.shape[2], self.size[0]) @ maps @ bins(maps.shape[3], self.size[1]).T


def portable(model: Segmenter) -> Segmenter:
    model = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
    if model.encoder is not None:
        model.set_submodule("encoder", _Encoder(model.encoder))
    for name, part in list(model.named_modules()):
        if isinstance(part, nn.AdaptiveAvgPool2d):
            size = part.output_size if isinstance(part.output_size, tuple | list) else (part.output_size,) * 2
            if size[0] and size[1] and tuple(size) != (1, 1):
                model.set_submodule(name, _Pool((size[0], size[1])))
    return model.eval().requires_grad_(False)
