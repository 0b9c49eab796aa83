"""A vision transformer as a grid of tokens."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from maskwright.models.backends import takes_channels_last
from maskwright.models.families.transformer import VitShape
from maskwright.models.networks.byte_grids import ByteGrids
from maskwright.models.networks.resizing import resize
from maskwright.models.networks.vit_layers import MLP_RATIO, POSITION_GRID, VitLayers
from maskwright.schema.bands import color_positions
from maskwright.schema.plan import PATCH, ModelSpec

_ANTIALIASED_BELOW_SCALE = 0.9


def band_mix(count: int, names: tuple[str, ...] = ()) -> Tensor:
    """[3, count]: the bands named red, green and blue; else the first three of four; else the means of three groups."""
    colors = color_positions(names)
    if colors:
        return torch.eye(count)[colors]
    if count <= 4:
        return torch.eye(count)[[index % count for index in range(3)]]
    return torch.stack([group.mean(0) for group in torch.eye(count).tensor_split(3)])


class TokenEncoder(nn.Module):
    """Normalised pixels [batch, bands, height, width] to tokens [batch, rows, columns, width] from three depths."""

    mix: Tensor
    shrinks_by_products = False
    """ONNX has no antialiasing like torch's."""

    def __init__(self, spec: ModelSpec, shape: VitShape, mix: Tensor, weights: Path | None) -> None:
        """`mix` is from `band_mix`. `weights` is a file of DINOv2's, as transformers saves it."""
        super().__init__()
        self.spec = spec
        self.shape = shape
        self.width = shape.token_width
        self.register_buffer("mix", mix)
        self.vit = VitLayers(shape.width, shape.depth, shape.heads)
        if weights:
            self.vit.load_state_dict(_timm_keys(load_file(weights), shape.depth))
        elif not spec.pretrained:
            self.vit.draw_weights()
        if spec.precision == "int8":
            self.byte_grids = ByteGrids(shape.depth, shape.width, MLP_RATIO * shape.width)

    def positions(self, rows: int, columns: int) -> Tensor:
        """The position embeddings of the class token, and of a grid of this size."""
        stored = self.vit.pos_embed
        grid = stored[:, 1:].unflatten(1, (POSITION_GRID, POSITION_GRID)).permute(0, 3, 1, 2)
        with torch.autocast(stored.device.type, enabled=False):
            grid = resize(grid, rows, columns, cubic=True)
        return torch.cat([stored[:, :1], grid.flatten(2).transpose(1, 2)], 1)

    def resized(self, pixels: Tensor) -> Tensor:
        """Three bands, at the size of a whole number of patches."""
        rows, columns = self.spec.grid(*pixels.shape[2:])
        size = rows * PATCH, columns * PATCH
        antialias = self.spec.scale < _ANTIALIASED_BELOW_SCALE
        with torch.autocast(pixels.device.type, enabled=False):
            rgb = (pixels.permute(0, 2, 3, 1) @ self.mix.T).permute(0, 3, 1, 2)
            rgb = rgb if takes_channels_last(rgb.device) else rgb.contiguous()
            if antialias and self.shrinks_by_products:
                return resize(rgb, *size)
            return F.interpolate(rgb, size, mode="bilinear", antialias=antialias)

    def forward(self, pixels: Tensor) -> Tensor:
        vit = self.vit
        rows, columns = self.spec.grid(*pixels.shape[2:])
        patches = vit.patch_embed(self.resized(pixels)).flatten(2).transpose(1, 2)
        x = torch.cat([vit.cls_token.expand(patches.shape[0], -1, -1), patches], 1) + self.positions(rows, columns)
        taps = []
        for depth, block in enumerate(vit.blocks):
            x = block(x)
            if depth in self.shape.taps:
                taps.append(vit.norm(x)[:, 1:])
        return torch.cat(taps, 2).reshape(-1, rows, columns, self.width)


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
