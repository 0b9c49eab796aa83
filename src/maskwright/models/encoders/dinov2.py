"""DINOv2, written out. It has a faster frozen form than timm's, and importing timm takes as long as predicting ten images."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from maskwright.models.backends import WithoutRandomWeights
from maskwright.models.encoders import BUILT_IN, built_in_info
from maskwright.models.encoders.base import Encoder
from maskwright.models.encoders.dinov2_frozen import FrozenDinov2
from maskwright.models.networks.resizing import resize
from maskwright.schema.plan import EncoderInfo, ModelSpec
from maskwright.support.files import reachable

MLP_RATIO = 4
POSITION_GRID = 37
"""The side, in tokens, of the grid that position embeddings are stored for."""
_NORM_EPS = 1e-6
_FIRST_LAYER_SCALE = 0.1
_WEIGHT_STD = 0.02
_CLASS_TOKEN_STD = 1e-6
_LAYER_DECAY = 0.85
"""Each block down a pretrained encoder learns at this fraction of the learning rate of the block above it."""


class Dinov2(Encoder):
    """The tokens of three of its blocks. Its weights are a file as transformers saves it."""

    @classmethod
    def describe(cls, name: str) -> EncoderInfo:
        return built_in_info(name)

    def build(self, spec: ModelSpec, weights: Path | None) -> None:
        shape, depth = BUILT_IN[self.info.name], self.info.blocks
        self.heads = shape.heads
        self._is_pretrained = spec.pretrained
        with WithoutRandomWeights() if weights else nullcontext():
            self.vit = VitLayers(shape.width, depth, shape.heads, shape.patch)
        if weights:
            self.vit.load_state_dict(_timm_keys(load_file(reachable(weights)), depth))
        elif not spec.pretrained:
            self.vit.draw_weights()

    @property
    def network(self) -> nn.Module:
        return self.vit

    def positions(self, rows: int, columns: int) -> Tensor:
        """The position embeddings of the class token, and of a grid of this size."""
        stored = self.vit.pos_embed
        grid = stored[:, 1:].unflatten(1, (POSITION_GRID, POSITION_GRID)).permute(0, 3, 1, 2)
        with torch.autocast(stored.device.type, enabled=False):
            grid = resize(grid, rows, columns, cubic=True)
        return torch.cat([stored[:, :1], grid.flatten(2).transpose(1, 2)], 1)

    def encode(self, rgb: Tensor, rows: int, columns: int) -> Tensor:
        vit = self.vit
        patches = vit.patch_embed(rgb).flatten(2).transpose(1, 2)
        x = torch.cat([vit.cls_token.expand(patches.shape[0], -1, -1), patches], 1) + self.positions(rows, columns)
        levels = []
        for index, block in enumerate(vit.blocks):
            x = block(x)
            if index in self.info.levels:
                levels.append(vit.norm(x)[:, 1:])
        return torch.cat(levels, 2).reshape(-1, rows, columns, self.info.width)

    def lr_scales(self) -> dict[nn.Parameter, float]:
        """Layer-wise learning rate decay."""
        vit, decay = self.vit, _LAYER_DECAY if self._is_pretrained else 1.0
        scales = dict.fromkeys(vit.parameters(), decay ** len(vit.blocks))  # Left for the embeddings.
        scales |= dict.fromkeys(vit.norm.parameters(), 1.0)
        for below_top, block in enumerate(reversed(vit.blocks)):
            scales |= dict.fromkeys(block.parameters(), decay**below_top)
        return scales

    def fixed_weights(self) -> list[nn.Parameter]:
        return [self.vit.pos_embed] if self._is_pretrained else []

    def frozen(self, dtype: torch.dtype) -> FrozenDinov2:
        return FrozenDinov2(self, dtype)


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
    """Under timm's keys. Checkpoints hold an optimizer's state by position, so their order must stay."""

    def __init__(self, width: int, depth: int, heads: int, patch: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + POSITION_GRID**2, width))
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, patch, patch)))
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


def _timm_keys(stored: Mapping[str, Tensor], depth: int) -> dict[str, Tensor]:
    """DINOv2's weights as transformers names them, under timm's names."""
    weights = {"cls_token": stored["embeddings.cls_token"], "pos_embed": stored["embeddings.position_embeddings"]}
    layers = {"patch_embed.proj": ["embeddings.patch_embeddings.projection"], "norm": ["layernorm"]}
    for index in range(depth):
        ours, theirs = f"blocks.{index}", f"encoder.layer.{index}"
        layers[f"{ours}.attn.qkv"] = [f"{theirs}.attention.attention.{part}" for part in ("query", "key", "value")]
        layers[f"{ours}.attn.proj"] = [f"{theirs}.attention.output.dense"]
        layers |= {f"{ours}.{name}": [f"{theirs}.{name}"] for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2")}
        weights |= {f"{ours}.ls{number}.gamma": stored[f"{theirs}.layer_scale{number}.lambda1"] for number in (1, 2)}
    for name, sources in layers.items():
        for kind in ("weight", "bias"):
            weights[f"{name}.{kind}"] = torch.cat([stored[f"{source}.{kind}"] for source in sources])
    return weights
