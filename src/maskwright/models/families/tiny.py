"""`tiny`: the detail network alone. It needs no download."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from maskwright.models.families.base import DETAIL_CROP, DETAIL_STAGE, Family, Parts, Recipe, hidden_matrices
from maskwright.schema.card import Card
from maskwright.schema.plan import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.networks.detail import Detail
    from maskwright.models.segmenter import Segmenter


class TinyFamily(Family):
    heads = (None,)
    presets = {"tiny": ModelSpec(detail=(16, 32, 64, 96))}
    needs = ("detail",)

    def recipe(self) -> Recipe:
        """It trains alone on thin structures, which cross-entropy hardly feels. So Dice counts double."""
        return Recipe(DETAIL_STAGE.replace(crop=DETAIL_CROP, dice=2.0), is_small=True, grows=True)

    def build(self, card: Card, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.detail import Detail

        return Parts(detail=Detail(card.channels, outputs, self.spec.detail))

    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        return _detail(model)(pixels)

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        from maskwright.models.networks.sizes import stretch_to_multiple

        detail = _detail(model)
        return detail.levels(detail.stem(stretch_to_multiple(pixels)))

    def deepest_layer(self, model: Segmenter) -> nn.Module:
        detail = _detail(model)
        return detail.down[-1] if detail.down else detail.first

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        return hidden_matrices(_detail(model), besides=("out.",))

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("detail.out.",)

    def namings(self, model: Segmenter) -> list[nn.Module]:
        return [_detail(model)]


def _detail(model: Segmenter) -> Detail:
    return cast("Detail", model.detail)
