"""A trained model on the fastest path that the device has."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskwright.models import kernels
from maskwright.models.backends import exact_float32
from maskwright.models.encoders.base import FrozenEncoder
from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import Precision, PredictionPrecision

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CONV_NORM_RELU = ([nn.Conv2d, nn.BatchNorm2d, nn.ReLU], [nn.Conv3d, nn.BatchNorm3d, nn.ReLU])


class ComputePrecision(NamedTuple):
    """The precision that a model computes in."""

    dtype: torch.dtype
    int8: bool = False
    """Whether the encoder's linear layers round to int8."""

    @classmethod
    def in_training(cls, model: Segmenter, precision: Precision) -> "ComputePrecision":
        """For a model's frozen parts, under a plan of this precision."""
        return cls(_DTYPES[precision], int8=model.config.model.precision == "int8")

    def __str__(self) -> str:
        floats = str(self.dtype).removeprefix("torch.")
        return f"int8 and {floats}" if self.int8 else floats

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        if self.dtype == torch.float32:
            with torch.autocast(device.type, enabled=False), exact_float32(device):
                yield
        else:
            with torch.autocast(device.type, self.dtype):
                yield


def choose_compute_precision(model: Segmenter, precision: PredictionPrecision) -> ComputePrecision:
    """`auto` is what the model was made for. bfloat16 only adds noise, so float32 stands in where that is faster."""
    if precision != "auto":
        if precision not in _DTYPES:
            raise ValueError(f"precision is {precision!r}; choose from auto, {', '.join(_DTYPES)}")
        return ComputePrecision(_DTYPES[precision])
    made_for = model.config.model.precision
    is_short = made_for != "fp32" and kernels.has_bfloat16(model.device)
    return ComputePrecision(torch.bfloat16 if is_short else torch.float32, int8=made_for == "int8")


def frozen_encoder(model: Segmenter, arithmetic: ComputePrecision) -> FrozenEncoder:
    return model.token_encoder.frozen(arithmetic.dtype, int8=arithmetic.int8)


class FastModel:
    """A Segmenter's outputs, with all channels, from its weights as they are now."""

    def __init__(self, model: Segmenter, arithmetic: ComputePrecision) -> None:
        self.arithmetic = arithmetic
        self._model = model.eval()
        if model.family.needs_module:  # The user's code is run as it is.
            return
        weights = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._model = copy.deepcopy(model, memo=weights)  # New modules around the same weights.
        if kernels.is_native(arithmetic.dtype, model.device):
            _fuse_convolutions(self._model, arithmetic.dtype)
        if model.family.has_tokens:
            self._model.encoder = frozen_encoder(model, arithmetic)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, context: Tensor | None = None) -> Tensor:
        device = self._model.device
        with self.arithmetic.applied(device):
            return self._model(pixels.to(device), context, all_channels=True)


def _fuse_convolutions(model: Segmenter, dtype: torch.dtype) -> None:
    """A backbone from timm is left alone, since it may hook its layers by name."""
    backbone = model.family.backbone(model)
    foreign = set(backbone.modules()) if backbone else set()
    for name, part in list(model.named_modules()):
        if part not in foreign and _is_conv_norm_relu(part):
            conv, norm, _ = part.children()
            model.set_submodule(name, kernels.FusedConv(conv, norm, dtype))


def _is_conv_norm_relu(part: nn.Module) -> bool:
    kinds = [type(layer) for layer in part.children()]
    return type(part).forward is nn.Sequential.forward and kinds in _CONV_NORM_RELU
