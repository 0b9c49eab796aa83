"""A decoder on a timm encoder: our thin `compact`, and `unet`, `fpn` and the others of segmentation-models-pytorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from maskwright.errors import MaskwrightError
from maskwright.models.families.base import (
    MIN_PADDED_SIDE,
    WHOLE_STAGE,
    NetworkFamily,
    Padding,
    Parts,
    Recipe,
    hidden_matrices,
)
from maskwright.models.hub import require_timm_encoder, timm_repository, weights_file
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import ModelSpec, Stage, strides_in

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter

_TUNED_LAYERS = ("layer2", "layer3")
"""The earlier ones see edges and colours, which pretraining has settled. Fixing them saves a third of a step."""
_COMPACT_STRIDE = 16
_COMPACT_CROP = 160
"""As the network sees it."""
_MAX_CROP = 640
_DECODERS = (
    "unet",
    "unetplusplus",
    "linknet",
    "fpn",
    "pspnet",
    "pan",
    "manet",
    "deeplabv3",
    "deeplabv3plus",
    "upernet",
    "segformer",
)
_POOLING_DECODERS = ("deeplabv3", "deeplabv3plus", "pan", "pspnet", "upernet")
"""These pool to a single pixel before a BatchNorm."""
_PADDINGS = {"pan": Padding(least=128)}
"""PAN halves its deepest features three more times."""


class CompactFamily(NetworkFamily):
    heads = ("compact",)
    presets = {"compact": ModelSpec(encoder="resnet18", head="compact", pretrained=True)}
    takes_timm_encoder = True
    takes_scale = True
    has_plain_backbone = True
    backbone_name = "network.encoder"

    def repository(self) -> str:
        return timm_repository(str(self.spec.encoder))

    def recipe(self) -> Recipe:
        """The encoder's learning rate is high: timm's ResNets have large weights, which a usual one hardly moves."""
        crop = min(round(_COMPACT_CROP / self.spec.scale), _MAX_CROP)
        stage = WHOLE_STAGE.replace(crop=crop, batch=6, rate=6e-3, encoder_rate=2e-3, optimizer="muon")
        return Recipe(stage, min_crop=MIN_PADDED_SIDE, is_small=True)

    def padding(self) -> Padding:
        return Padding(multiple=_COMPACT_STRIDE)

    def padded_logits(self, model: Segmenter, padded: Tensor) -> Tensor:
        return self._logits(model, padded, padded.shape[2:])

    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        if self.spec.scale == 1:
            return super().forward(model, pixels, context)
        return self._logits(model, self._rescaled(pixels), pixels.shape[2:])

    def training_shape(self, crop: Sequence[int]) -> Sequence[int]:
        """Twice as fine as the network's logits. On every pixel, the loss would cost as much as the network."""
        return [min(side, scaled // 2) for side, scaled in zip(crop, self._scaled_sides(crop), strict=True)]

    def training_outputs(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        return self._logits(model, self._rescaled(model.normalise(pixels)), self.training_shape(pixels.shape[2:]))

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        return super().feature_maps(model, pixels if self.spec.scale == 1 else self._rescaled(pixels))

    def _scaled_sides(self, size: Sequence[int]) -> list[int]:
        stride = _COMPACT_STRIDE
        return [stride * max(strides_in(side, self.spec.scale, stride), MIN_PADDED_SIDE // stride) for side in size]

    def _rescaled(self, pixels: Tensor) -> Tensor:
        from maskwright.models.networks.resizing import rescale

        return rescale(pixels, self.spec.scale, self._scaled_sides(pixels.shape[2:]))

    def _logits(self, model: Segmenter, pixels: Tensor, size: Sequence[int]) -> Tensor:
        import torch.nn.functional as F

        return F.interpolate(model.get_submodule("network")(pixels), size, mode="bilinear")

    def build(self, config: ModelConfig, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.compact import Compact

        encoder = str(self.spec.encoder)
        require_timm_encoder(encoder)
        if not encoder.startswith("resnet"):
            raise MaskwrightError("The head compact needs a ResNet, such as resnet18.")
        weights = weights_file(self.repository()) if load and self.spec.pretrained else None
        return Parts(network=Compact(encoder, config.channels, outputs, weights))

    def frozen_parts(self, model: Segmenter, stage: Stage) -> list[nn.Module]:
        frozen = super().frozen_parts(model, stage)
        if self.spec.pretrained and model.config.bands.is_photo:
            layers = model.get_submodule(self.backbone_name).named_children()
            frozen += [layer for name, layer in layers if name not in _TUNED_LAYERS]
        return frozen

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        return hidden_matrices(model.get_submodule("network"), besides=("out.", "encoder."))

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("network.out.",)


class SmpFamily(NetworkFamily):
    heads = _DECODERS
    presets = {name: ModelSpec(encoder="resnet18", head=name, pretrained=True) for name in _DECODERS}
    takes_timm_encoder = True
    backbone_name = "network.net.encoder"

    def repository(self) -> str:
        return timm_repository(str(self.spec.encoder))

    def least_batch(self, stage: Stage) -> int:
        return 2 if self.spec.head in _POOLING_DECODERS else 1

    def padding(self) -> Padding:
        return _PADDINGS.get(str(self.spec.head), Padding())

    def build(self, config: ModelConfig, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.smp import SmpNetwork

        decoder, encoder = str(self.spec.head), str(self.spec.encoder)
        require_timm_encoder(encoder)
        weights = weights_file(self.repository()) if load and self.spec.pretrained else None
        return Parts(network=SmpNetwork(decoder, encoder, config.channels, outputs, weights))

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        _image, _half_size, *deeper = super().feature_maps(model, pixels)
        return deeper

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("network.net.segmentation_head.",)

    def namings(self, model: Segmenter) -> list[nn.Module]:
        from torch import nn

        smp_model = model.get_submodule("network.net")
        timm_encoder = smp_model.get_submodule("encoder.model")
        # smp's own encoders have timm's keys, without the `model` that wraps timm's.
        with_smp_encoder = nn.ModuleDict({**dict(smp_model.named_children()), "encoder": timm_encoder})
        return [*super().namings(model), smp_model, timm_encoder, with_smp_encoder]
