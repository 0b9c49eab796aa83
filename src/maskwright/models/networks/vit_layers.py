"""The layers of a vision transformer, under timm's keys. Importing timm itself takes as long as predicting ten images."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.schema.plan import PATCH

MLP_RATIO = 4
POSITION_GRID = 37
"""The side, in tokens, of the grid that position embeddings are stored for."""
_NORM_EPS = 1e-6
_FIRST_LAYER_SCALE = 0.1
_WEIGHT_STD = 0.02
_CLASS_TOKEN_STD = 1e-6


class _Attention(nn.Module):
    """On a CPU in bfloat16, plain products beat the fused kernel."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.heads = heads

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        if q.dtype == torch.bfloat16 and q.device.type == "cpu":
            scaled = q * q.shape[-1] ** -0.5
            heads = zip(scaled.unbind(1), k.unbind(1), v.unbind(1), strict=True)
            attended = [(query @ key.mT).softmax(-1) @ value for query, key, value in heads]
            return self.proj(torch.cat(attended, 2))
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), _FIRST_LAYER_SCALE))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        hidden = MLP_RATIO * width
        self.norm1 = nn.LayerNorm(width, _NORM_EPS)
        self.attn = _Attention(width, heads)
        self.ls1 = _LayerScale(width)
        self.norm2 = nn.LayerNorm(width, _NORM_EPS)
        self.mlp = nn.Sequential(OrderedDict(fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width)))
        self.ls2 = _LayerScale(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.ls1(self.attn(self.norm1(x)))
        return x + self.ls2(self.mlp(self.norm2(x)))


class VitLayers(nn.Module):
    """A TokenEncoder runs them. Checkpoints hold an optimizer's state by position, so their order must stay."""

    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + POSITION_GRID**2, width))
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, PATCH, PATCH)))
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, _NORM_EPS)

    def draw_weights(self) -> None:
        """For training from scratch."""
        nn.init.normal_(self.cls_token, std=_CLASS_TOKEN_STD)
        nn.init.normal_(self.pos_embed, std=_WEIGHT_STD)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=_WEIGHT_STD)
                nn.init.zeros_(layer.bias)
