"""Quantisation parameters: the scale and offset of each input of a transformer's linear layers, when it computes in int8.

They are calibrated once, on training tiles, and saved with the weights. So a tile's tokens depend on no other tile,
and a machine without int8 kernels can round in just the same places.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskwright.models.kernels import MOST_BYTE

_LAYERS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
_MARGIN = 1.1
"""Other tiles reach a little further than the measured ones."""
_INPUT_PRIORITY = 0.6
"""A step for each channel is best for the inputs, and worst for the weights that must undo it. 1 is all for the inputs."""
_GELU_FLOOR = 0.17
"""A GELU gives nothing below minus this."""
_LEAST_SPAN = 1e-3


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
    span = (high - low).clamp(min=_LEAST_SPAN)
    influence = weight.norm(dim=0).clamp(min=_LEAST_SPAN)
    relative = span**_INPUT_PRIORITY / influence ** (1 - _INPUT_PRIORITY)
    step = relative * (span / relative).max() * _MARGIN / MOST_BYTE
    return Quantisation(step, start=(low + high - MOST_BYTE * step) / 2)


def _after_gelu(high: Tensor) -> Quantisation:
    """One grid for all channels, which holds 0, so that the kernel of the layer before can round to it."""
    step = (high.max().clamp(min=0) + _GELU_FLOOR) / MOST_BYTE
    start = -(_GELU_FLOOR / step).round() * step
    return Quantisation(step.expand_as(high), start.expand_as(high))
