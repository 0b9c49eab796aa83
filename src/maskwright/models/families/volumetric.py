"""`tiny-3d`: a small 3-D network for volumes. It needs no download."""

from __future__ import annotations

from typing import TYPE_CHECKING

from maskwright.errors import MaskwrightError
from maskwright.models.families.base import DETAIL_STAGE, PATCHES_IN_A_BATCH, Family, Parts, Recipe, hidden_matrices
from maskwright.models.strides import levels_of, multiple_of
from maskwright.schema.card import Card
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.volume import UNIT, Shape3

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter

VOLUMETRIC = "3d"


class VolumetricFamily(Family):
    heads = (VOLUMETRIC,)
    presets = {"tiny-3d": ModelSpec(head=VOLUMETRIC, detail=(32, 48, 64))}
    needs = ("detail",)
    dimensions = (3,)

    def recipe(self) -> Recipe:
        return Recipe(DETAIL_STAGE.replace(batch=PATCHES_IN_A_BATCH), is_small=True, grows=True)

    def patch_multiple(self) -> Shape3:
        return multiple_of(levels_of(self.spec.volume.spacing if self.spec.volume else UNIT, len(self.spec.detail)))

    def least_batch(self, stage: Stage) -> int:
        deepest_is_one_cell = all(
            side <= unit for side, unit in zip(stage.crop_shape, self.patch_multiple(), strict=True)
        )
        return 2 if deepest_is_one_cell else 1

    def build(self, card: Card, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.volumetric import Volumetric

        if self.spec.volume is None:
            raise MaskwrightError("tiny-3d needs volumes. For pictures, use --model tiny.")
        levels = levels_of(self.spec.volume.spacing, len(self.spec.detail))
        return Parts(detail=Volumetric(card.channels, outputs, self.spec.detail, levels))

    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        return model.get_submodule("detail")(pixels)

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        raise MaskwrightError("A 3-D network has no flat feature maps. Use kit.collect_features on it.")

    def deepest_layer(self, model: Segmenter) -> nn.Module:
        return model.get_submodule(
            "detail.first" if len(self.spec.detail) == 1 else f"detail.down.{len(self.spec.detail) - 2}"
        )

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        return hidden_matrices(model.get_submodule("detail"), besides=("out.",))

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("detail.out.",)

    def namings(self, model: Segmenter) -> list[nn.Module]:
        return [model.get_submodule("detail")]
