"""A vision transformer as a grid of tokens."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from maskwright.models.families.transformer import VitShape
from maskwright.models.networks.byte_grids import ByteGrids
from maskwright.schema.bands import color_positions
from maskwright.schema.plan import PATCH, ModelSpec

_MLP_RATIO = 4


def band_mix(count: int, names: tuple[str, ...] = ()) -> Tensor:
    """[3, count]: the bands named red, green and blue; else the first three of four; else the means of three groups."""
    colors = color_positions(names)
    if colors:
        return torch.eye(count)[colors]
    if count <= 4:
        return torch.eye(count)[[index % count for index in range(3)]]
    return torch.stack([group.mean(0) for group in torch.eye(count).tensor_split(3)])


class _Attention(nn.Module):
    """timm's attention, under the same keys. On a CPU in bfloat16, plain products beat the fused kernel."""

    def __init__(self, qkv: nn.Module, proj: nn.Module, heads: int) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = qkv, proj, heads

    def forward(self, x: Tensor, **_: object) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        if q.dtype == torch.bfloat16 and q.device.type == "cpu":
            scaled = q * q.shape[-1] ** -0.5
            heads = zip(scaled.unbind(1), k.unbind(1), v.unbind(1), strict=True)
            attended = [(query @ key.mT).softmax(-1) @ value for query, key, value in heads]
            return self.proj(torch.cat(attended, 2))
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class TokenEncoder(nn.Module):
    """Normalised pixels [batch, bands, height, width] to tokens [batch, rows, columns, width] from three depths."""

    mix: Tensor

    def __init__(self, spec: ModelSpec, shape: VitShape, mix: Tensor, weights: Path | None) -> None:
        """`mix` is from `band_mix`. `weights` is a file of DINOv2's, as transformers saves it."""
        super().__init__()
        self.spec = spec
        self.shape = shape
        self.width = shape.token_width
        self.register_buffer("mix", mix)
        self.vit = VisionTransformer(
            img_size=518,
            patch_size=PATCH,
            embed_dim=shape.width,
            depth=shape.depth,
            num_heads=shape.heads,
            mlp_ratio=_MLP_RATIO,
            init_values=0.1,
            num_classes=0,
            dynamic_img_size=True,
            weight_init="skip" if weights else "",
        )
        for block in self.vit.blocks:
            block.attn = _Attention(block.attn.qkv, block.attn.proj, shape.heads)  # type: ignore[union-attr,arg-type]
        if weights:
            self.vit.load_state_dict(_timm_keys(load_file(weights), shape.depth))
        if spec.precision == "int8":
            self.byte_grids = ByteGrids(shape.depth, shape.width, _MLP_RATIO * shape.width)

    @property
    def antialias(self) -> bool:
        return self.spec.scale < 0.9

    def positions(self, rows: int, columns: int) -> Tensor:
        """The position embeddings of the class token, and of a grid of this size."""
        assert self.vit.pos_embed is not None
        return resample_abs_pos_embed(self.vit.pos_embed, [rows, columns], list(self.vit.patch_embed.grid_size))

    def resized(self, pixels: Tensor) -> Tensor:
        """Three bands, at the size of a whole number of patches."""
        rows, columns = self.spec.grid(*pixels.shape[2:])
        with torch.autocast(pixels.device.type, enabled=False):
            rgb = torch.einsum("kc,bchw->bkhw", self.mix, pixels)
            return F.interpolate(rgb, (rows * PATCH, columns * PATCH), mode="bilinear", antialias=self.antialias)

    def forward(self, pixels: Tensor) -> Tensor:
        rows, columns = self.spec.grid(*pixels.shape[2:])
        maps = self.vit.forward_intermediates(
            self.resized(pixels), list(self.shape.taps), norm=True, output_fmt="NLC", intermediates_only=True
        )
        return torch.cat(list(maps), 2).unflatten(1, (rows, columns))  # type: ignore[arg-type]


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
