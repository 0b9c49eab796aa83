"""DINOv2 with fixed weights, rearranged to run fast, also in int8. The residual stream stays in float32.

The quantisation parameters are calibrated once, on training tiles, and saved with the weights. So a tile's tokens depend
on no other tile, and a machine without int8 kernels can round in just the same places.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.models import kernels
from maskwright.models.encoders import at_thirds
from maskwright.models.encoders.base import FrozenEncoder
from maskwright.models.kernels import MAX_BYTE

if TYPE_CHECKING:
    from maskwright.models.encoders.dinov2 import Dinov2

_LAYERS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
_MARGIN = 1.1
"""Other tiles reach a little further than the measured ones."""
_INPUT_PRIORITY = 0.6
"""A step for each channel is best for the inputs, and worst for the weights that must undo it. 1 is all for the inputs."""
_GELU_FLOOR = 0.17
"""A GELU gives nothing below minus this."""
_MIN_SPAN = 1e-3
_KEPT_POSITION_GRIDS = 8
Layer = Callable[[Tensor], Tensor]


class Quantisation(NamedTuple):
    """For each channel, the values `start + step * byte`."""

    step: Tensor
    start: Tensor

    def uniform(self) -> tuple[float, int]:
        """The step and the byte of zero, if all channels have the same."""
        return float(self.step[0]), round(float(-self.start[0] / self.step[0]))


class BlockQuantisation(NamedTuple):
    """Of the input of each layer."""

    qkv: Quantisation
    proj: Quantisation
    fc1: Quantisation
    fc2: Quantisation


class QuantParams(nn.Module):
    """Of all blocks."""

    narrow: Tensor
    """[block, layer, step or start, channel], for the first three layers."""
    wide: Tensor
    """[block, step or start, channel], for the last."""

    def __init__(self, depth: int, width: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("narrow", torch.zeros(depth, len(_LAYERS) - 1, 2, width))
        self.register_buffer("wide", torch.zeros(depth, 2, hidden))

    @property
    def are_calibrated(self) -> bool:
        return bool(self.wide.any())

    def of_block(self, index: int) -> BlockQuantisation:
        return BlockQuantisation(*(Quantisation(*grid) for grid in (*self.narrow[index], self.wide[index])))

    @torch.no_grad()
    def calibrate(self, blocks: Any, run: Callable[[], object]) -> None:
        """Fit them to what the `blocks` are given during `run`."""
        lows: dict[nn.Module, Tensor] = {}
        highs: dict[nn.Module, Tensor] = {}

        def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            rows = inputs[0].flatten(0, -2)
            low, high = rows.amin(0).float(), rows.amax(0).float()
            lows[layer] = torch.minimum(lows.get(layer, low), low)
            highs[layer] = torch.maximum(highs.get(layer, high), high)

        layers = [[block.get_submodule(name) for name in _LAYERS] for block in blocks]
        with ExitStack() as hooks:
            for of_block in layers:
                for layer in of_block:
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            run()
        for index, (*narrow, wide) in enumerate(layers):
            for place, layer in enumerate(narrow):
                self.narrow[index, place] = torch.stack(_by_channel(lows[layer], highs[layer], layer.weight))
            self.wide[index] = torch.stack(_after_gelu(highs[wide]))


def _by_channel(low: Tensor, high: Tensor, weight: Tensor) -> Quantisation:
    """As in SmoothQuant: a few channels are far wider than the rest, and the weights take on part of that."""
    span = (high - low).clamp(min=_MIN_SPAN)
    influence = weight.norm(dim=0).clamp(min=_MIN_SPAN)
    relative = span**_INPUT_PRIORITY / influence ** (1 - _INPUT_PRIORITY)
    step = relative * (span / relative).max() * _MARGIN / MAX_BYTE
    return Quantisation(step, start=(low + high - MAX_BYTE * step) / 2)


def _after_gelu(high: Tensor) -> Quantisation:
    """One grid for all channels, which holds 0, so that the kernel of the layer before can round to it."""
    step = (high.max().clamp(min=0) + _GELU_FLOOR) / MAX_BYTE
    start = -(_GELU_FLOOR / step).round() * step
    return Quantisation(step.expand_as(high), start.expand_as(high))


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

    def onto(self, grid: Quantisation) -> "_Affine":
        """With outputs that count the grid's steps, and half a step more, so that rounding down rounds."""
        weight, bias = self.times(1 / grid.step)
        return _Affine(weight, bias - grid.start / grid.step + 0.5)

    def reading(self, grid: Quantisation) -> "_Affine":
        """For inputs that count the grid's steps. Rounding the weights will not move the output for a 0."""
        whole, steps = kernels.rounded_rows(self.weight * grid.step)
        rounded = whole * steps[:, None]
        return _Affine(rounded, self.bias + rounded @ (grid.start / grid.step))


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
    before_proj: Layer
    proj: Layer
    before_fc1: Layer
    fc1: Layer
    fc2: Layer


def _norm(affine: _Affine, eps: float) -> Layer:
    return lambda x: F.layer_norm(x, x.shape[-1:], affine.weight, affine.bias, eps)


def _float_block(weights: _Weights, eps: float, dtype: torch.dtype) -> _Block:
    packed = _packs(weights.qkv.weight.device, dtype)
    return _Block(
        before_qkv=_norm(weights.norm1, eps),
        qkv=kernels.Linear(*weights.qkv, dtype, packed=packed),
        before_proj=lambda x: x,
        proj=kernels.Linear(*weights.proj, dtype, packed=packed),
        before_fc1=_norm(weights.norm2, eps),
        fc1=kernels.Linear(*weights.fc1, dtype, packed=packed, gelu=True),
        fc2=kernels.Linear(*weights.fc2, dtype, packed=packed),
    )


def _int8_block(weights: _Weights, grids: BlockQuantisation, eps: float, dtype: torch.dtype) -> _Block:
    """Each linear layer reads bytes. `dtype` is that of attention."""
    packed = kernels.has_int8(weights.qkv.weight.device)
    norm1, norm2 = _norm(weights.norm1.onto(grids.qkv), eps), _norm(weights.norm2.onto(grids.fc1), eps)
    ones = torch.ones_like(grids.proj.step)
    attended = _Affine(ones, 0 * ones).onto(grids.proj)
    return _Block(
        before_qkv=lambda x: kernels.to_bytes(norm1(x)),
        qkv=kernels.ByteLinear(*weights.qkv.reading(grids.qkv), dtype, packed=packed),
        before_proj=lambda x: kernels.to_bytes(torch.addcmul(attended.bias, x.float(), attended.weight)),
        proj=kernels.ByteLinear(*weights.proj.reading(grids.proj), torch.float32, packed=packed),
        before_fc1=lambda x: kernels.to_bytes(norm2(x)),
        fc1=kernels.ByteLinear(*weights.fc1.reading(grids.fc1), dtype, packed=packed, gelu_grid=grids.fc2.uniform()),
        fc2=kernels.ByteLinear(*weights.fc2.reading(grids.fc2), torch.float32, packed=packed),
    )


def _packs(device: torch.device, dtype: torch.dtype) -> bool:
    return kernels.is_native(dtype, device) and kernels.has_packed_floats(device)


def _attend_fused(qkv: Tensor) -> Tensor:
    """[batch, tokens, 3, heads, width] to [batch, tokens, heads * width]."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, values, scale=1.0).transpose(1, 2).flatten(2)


def _attend_by_head(qkv: Tensor) -> Tensor:
    """The same through oneDNN. One head's scores stay in the processor's cache."""
    attended = torch.empty_like(qkv[:, :, 0], memory_format=torch.contiguous_format)
    for item, heads in enumerate(qkv.permute(0, 3, 2, 1, 4).contiguous()):
        for head, (queries, keys, values) in enumerate(heads):
            scores = kernels.product(queries, keys.T.contiguous().T)
            shares = torch.softmax(scores, -1, out=scores)
            attended[item, :, head] = kernels.product(shares, values.T)
    return attended.flatten(2)


class FrozenDinov2(FrozenEncoder):
    """With `int8`, its linear layers use the encoder's quantisation parameters."""

    encoder: "Dinov2"

    def __init__(self, encoder: "Dinov2", dtype: torch.dtype, *, int8: bool) -> None:
        super().__init__(encoder, dtype)
        self._int8 = int8
        packed = _packs(encoder.mix.device, dtype)
        patches = _Affine.of(encoder.vit.patch_embed.proj)
        self._embed = kernels.Linear(patches.weight.flatten(1), patches.bias, dtype, packed=packed)
        self._attend = _attend_by_head if packed else _attend_fused
        self._positions = lru_cache(_KEPT_POSITION_GRIDS)(encoder.positions)

    @cached_property
    def _blocks(self) -> list[_Block]:
        """Not made until a tile needs them, since its tokens may be in the cache."""
        vit: Any = self.encoder.vit
        blocks = []
        for index, block in enumerate(vit.blocks):
            weights, eps = _Weights.of(block), block.norm1.eps
            if self._int8:
                blocks.append(_int8_block(weights, self.encoder.byte_grids.of_block(index), eps, self._dtype))
            else:
                blocks.append(_float_block(weights, eps, self._dtype))
        return blocks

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
            x += block.proj(block.before_proj(self._attend(qkv)))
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
