"""`unet`, `fpn` and the other decoders of segmentation-models-pytorch, on any timm encoder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from maskwright.models.families.base import Parts
from maskwright.models.families.network import NetworkFamily, Padding
from maskwright.models.hub import require_timm_encoder, timm_repository, weights_file
from maskwright.schema.card import Card
from maskwright.schema.plan import ModelSpec, Stage

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter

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

    def build(self, card: Card, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.smp import SmpNetwork

        decoder, encoder = str(self.spec.head), str(self.spec.encoder)
        require_timm_encoder(encoder)
        weights = weights_file(self.repository()) if load and self.spec.pretrained else None
        return Parts(network=SmpNetwork(decoder, encoder, card.channels, outputs, weights))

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
