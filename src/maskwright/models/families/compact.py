"""`compact`: the first stages of a ResNet and a thin decoder, for much prediction."""

from __future__ import annotations

from typing import TYPE_CHECKING

from maskwright.errors import MaskwrightError
from maskwright.models.families.base import MIN_PADDED_SIDE, WHOLE_STAGE, Parts, Recipe, hidden_matrices
from maskwright.models.families.network import NetworkFamily, Padding
from maskwright.models.hub import require_timm_encoder, timm_repository, weights_file
from maskwright.schema.card import Card
from maskwright.schema.plan import ModelSpec, Stage

if TYPE_CHECKING:
    from torch import nn

    from maskwright.models.segmenter import Segmenter

_TUNED_LAYERS = ("layer2", "layer3")
"""The earlier ones see edges and colours, which pretraining has settled. Fixing them saves a third of a step."""


class CompactFamily(NetworkFamily):
    heads = ("compact",)
    presets = {"compact": ModelSpec(encoder="resnet18", head="compact", pretrained=True)}
    takes_timm_encoder = True
    backbone_name = "network.encoder"

    def repository(self) -> str:
        return timm_repository(str(self.spec.encoder))

    def recipe(self) -> Recipe:
        """The encoder's learning rate is high: timm's ResNets have large weights, which a usual one hardly moves."""
        stage = WHOLE_STAGE.replace(crop=160, batch=6, rate=6e-3, encoder_rate=2e-3, optimizer="muon")
        return Recipe(stage, min_crop=MIN_PADDED_SIDE, is_small=True)

    def padding(self) -> Padding:
        return Padding(multiple=16)

    def build(self, card: Card, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.compact import Compact

        encoder = str(self.spec.encoder)
        require_timm_encoder(encoder)
        if not encoder.startswith("resnet"):
            raise MaskwrightError("The head compact needs a ResNet, such as resnet18.")
        weights = weights_file(self.repository()) if load and self.spec.pretrained else None
        return Parts(network=Compact(encoder, card.channels, outputs, weights))

    def frozen_parts(self, model: Segmenter, stage: Stage) -> list[nn.Module]:
        frozen = super().frozen_parts(model, stage)
        if self.spec.pretrained and model.card.bands.is_photo:
            layers = model.get_submodule(self.backbone_name).named_children()
            frozen += [layer for name, layer in layers if name not in _TUNED_LAYERS]
        return frozen

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        return hidden_matrices(model.get_submodule("network"), besides=("out.", "encoder."))

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("network.out.",)
