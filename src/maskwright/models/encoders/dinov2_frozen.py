"""DINOv2 with fixed weights, rearranged to run fast. The residual stream stays in float32."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.models import kernels
from maskwright.models.encoders import at_thirds
from maskwright.models.encoders.base import FrozenEncoder

if TYPE_CHECKING:
    from maskwright.models.encoders.dinov2 import Dinov2

_KEPT_POSITION_GRIDS = 8
_SCORES_AT_ONCE = 1 << 20
Layer = Callable[[Tensor], Tensor]


class _Affine(NamedTuple):
    """A linear layer, or the scale and shift of a norm."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, layer: Any) -> "_Affine":
        return cls(layer.weight.detach(), layer.bias.detach())

    def times(self, factors: Tensor) -> "_Affine":
        """With each output multiplied by its factor."""
        return _Affine((self.weight.movedim(0, -1) * factors).movedim(-1, 0), self.bias * factors)


class _Weights(NamedTuple):
    """Of one block, with its layer scales and attention's scale folded in."""

    norm1: _Affine
    qkv: _Affine
    proj: _Affine
    norm2: _Affine
    fc1: _Affine
    fc2: _Affine

    @classmethod
    def of(cls, block: Any) -> "_Weights":
        width = len(block.norm1.weight)
        query_scale = torch.ones_like(block.attn.qkv.bias)
        query_scale[:width] = (width // block.attn.heads) ** -0.5
        return cls(
            norm1=_Affine.of(block.norm1),
            qkv=_Affine.of(block.attn.qkv).times(query_scale),
            proj=_Affine.of(block.attn.proj).times(block.ls1.gamma.detach()),
            norm2=_Affine.of(block.norm2),
            fc1=_Affine.of(block.mlp.fc1),
            fc2=_Affine.of(block.mlp.fc2).times(block.ls2.gamma.detach()),
        )


class _Block(NamedTuple):
    """The steps of a transformer block. Each `before` makes the input of the layer that it names."""

    before_qkv: Layer
    qkv: Layer
    proj: Layer
    before_fc1: Layer
    fc1: Layer
    fc2: Layer


def _norm(affine: _Affine, eps: float) -> Layer:
    return lambda x: F.layer_norm(x, x.shape[-1:], affine.weight, affine.bias, eps)


def _block(weights: _Weights, eps: float, dtype: torch.dtype) -> _Block:
    packed = _packs(weights.qkv.weight.device, dtype)
    return _Block(
        before_qkv=_norm(weights.norm1, eps),
        qkv=kernels.Linear(*weights.qkv, dtype, packed=packed),
        proj=kernels.Linear(*weights.proj, dtype, packed=packed),
        before_fc1=_norm(weights.norm2, eps),
        fc1=kernels.Linear(*weights.fc1, dtype, packed=packed, gelu=True),
        fc2=kernels.Linear(*weights.fc2, dtype, packed=packed),
    )


def _packs(device: torch.device, dtype: torch.dtype) -> bool:
    return kernels.is_native(dtype, device) and kernels.has_packed_floats(device)


def _attend_fused(qkv: Tensor) -> Tensor:
    """[batch, tokens, 3, heads, width] to [batch, tokens, heads * width]."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, values, scale=1.0).transpose(1, 2).flatten(2)


def _attend_by_head(qkv: Tensor) -> Tensor:
    """The same through oneDNN, in float32. One head's scores stay in the processor's cache."""
    attended = torch.empty_like(qkv[:, :, 0], memory_format=torch.contiguous_format)
    for item, heads in enumerate(qkv.permute(0, 3, 2, 1, 4).contiguous()):
        for head, (queries, keys, values) in enumerate(heads):
            scores = kernels.product(queries, keys)
            attended[item, :, head] = kernels.product(torch.softmax(scores, -1, out=scores), values.T)
    return attended.flatten(2)


def _attend_in_groups(qkv: Tensor) -> Tensor:
    """The same in bfloat16, where torch hands batched products to oneDNN itself. oneDNN's softmax is the faster."""
    batch, tokens = qkv.shape[:2]
    by_head = qkv.permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2)
    groups = by_head.split(max(1, _SCORES_AT_ONCE // tokens**2), 1)
    attended = [(queries @ keys.mT).to_mkldnn().softmax(-1).to_dense() @ values for queries, keys, values in groups]
    return torch.cat(attended).unflatten(0, (batch, -1)).transpose(1, 2).flatten(2)


class FrozenDinov2(FrozenEncoder):
    encoder: "Dinov2"

    def __init__(self, encoder: "Dinov2", dtype: torch.dtype) -> None:
        super().__init__(encoder, dtype)
        packed = _packs(encoder.mix.device, dtype)
        patches = _Affine.of(encoder.vit.patch_embed.proj)
        self._embed = kernels.Linear(patches.weight.flatten(1), patches.bias, dtype, packed=packed)
        self._attend = _attend_fused
        if packed:
            self._attend = _attend_by_head if dtype == torch.float32 else _attend_in_groups
        self._positions = lru_cache(_KEPT_POSITION_GRIDS)(encoder.positions)

    @cached_property
    def _blocks(self) -> list[_Block]:
        """Not made until a tile needs them, since its tokens may be in the cache."""
        vit: Any = self.encoder.vit
        return [_block(_Weights.of(block), block.norm1.eps, self._dtype) for block in vit.blocks]

    def forward(self, pixels: Tensor) -> Tensor:
        (tokens,) = self.at_depths(pixels, [self.encoder.info.blocks])
        return tokens

    @torch.no_grad()
    def at_depths(self, pixels: Tensor, depths: Sequence[int]) -> list[Tensor]:
        """All in one pass."""
        levels = [at_thirds(depth) for depth in depths]
        blocks = tuple(sorted(set().union(*levels)))
        with torch.autocast(pixels.device.type, enabled=False):
            after = dict(zip(blocks, self.tokens_after(pixels, blocks), strict=True))
        grid = self.encoder.grid(pixels)
        return [torch.cat([after[block] for block in read], 2).unflatten(1, grid) for read in levels]

    def tokens_after(self, pixels: Tensor, blocks: tuple[int, ...]) -> list[Tensor]:
        """[batch, tokens, width] after each of these blocks."""
        x = self._embedded(pixels)
        taps = []
        for index, block in enumerate(self._blocks):
            qkv = block.qkv(block.before_qkv(x)).unflatten(2, (3, self.encoder.heads, -1))
            x += block.proj(self._attend(qkv))
            x += block.fc2(block.fc1(block.before_fc1(x)))
            if index in blocks:
                taps.append(self.encoder.vit.norm(x)[:, 1:])
        return taps

    def _embedded(self, pixels: Tensor) -> Tensor:
        """The class token, and then a token for each patch."""
        vit: Any = self.encoder.vit
        rows, columns = self.encoder.grid(pixels)
        rgb = self.encoder.as_rgb(pixels).unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
        patches = rgb.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        class_tokens = vit.cls_token.expand(len(pixels), -1, -1)
        return torch.cat([class_tokens, self._embed(patches).float()], 1) + self._positions(rows, columns)
