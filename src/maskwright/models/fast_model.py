"""A trained model on the fastest path that the device has."""

import copy
from itertools import pairwise

import torch
from torch import Tensor, nn

from maskwright.models import kernels
from maskwright.models.backends import DTYPES, computing_in
from maskwright.models.encoders.base import FrozenEncoder
from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import Precision
from maskwright.support.arrays import to_device

CPU_BATCH_TOKENS = 1800
"""On a CPU, an encoder takes small tiles a tenth faster in batches of about so many tokens."""
_CONV_NORM_RELU = ([nn.Conv2d, nn.BatchNorm2d, nn.ReLU], [nn.Conv3d, nn.BatchNorm3d, nn.ReLU])


def frozen_encoder(model: Segmenter, precision: Precision) -> FrozenEncoder:
    return model.token_encoder.frozen(DTYPES[precision])


class FastModel:
    """A Segmenter's outputs, with all channels, from its weights as they are now."""

    def __init__(self, model: Segmenter, precision: Precision = "fp32") -> None:
        self.precision = precision
        self._model = model.eval()
        if model.family.needs_module:  # The user's code is run as it is.
            return
        weights = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._model = copy.deepcopy(model, memo=weights)  # New modules around the same weights.
        if kernels.is_native(DTYPES[precision], model.device):
            _fuse_convolutions(self._model, DTYPES[precision])
        if model.family.has_tokens:
            self._model.encoder = frozen_encoder(model, precision)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, context: Tensor | None = None) -> Tensor:
        device = self._model.device
        with computing_in(self.precision, device):
            return self._model(to_device(pixels, device), context, all_channels=True)


def _fuse_convolutions(model: Segmenter, dtype: torch.dtype) -> None:
    """Most backbones from timm are left alone, since they may hook their layers by name."""
    backbone = model.family.backbone(model)
    if backbone and model.family.has_plain_backbone:
        _fold_norms(backbone, dtype)
    foreign = set(backbone.modules()) if backbone else set()
    for name, part in list(model.named_modules()):
        if part not in foreign and _is_conv_norm_relu(part):
            conv, norm, _ = part.children()
            model.set_submodule(name, kernels.FusedConv(conv, norm, dtype))


def _fold_norms(network: nn.Module, dtype: torch.dtype) -> None:
    for part in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(part.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                part.set_submodule(conv_name, kernels.FusedConv(conv, norm, dtype, relu=False))
                part.set_submodule(norm_name, nn.Identity())


def _is_conv_norm_relu(part: nn.Module) -> bool:
    kinds = [type(layer) for layer in part.children()]
    return type(part).forward is nn.Sequential.forward and kinds in _CONV_NORM_RELU
