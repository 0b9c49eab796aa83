"""`tiny` and `tiny-3d`: the detail network alone, which needs no download."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, NamedTuple, cast

import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.models.families.base import (
    DETAIL_CROP,
    DETAIL_STAGE,
    PATCHES_IN_A_BATCH,
    Family,
    Parts,
    Recipe,
    hidden_matrices,
)
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.volume import UNIT, Shape3, Spacing

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.networks.detail import Detail
    from maskwright.models.segmenter import Segmenter

_ALIKE = 1.9
"""An axis takes part if its cells are less than this many times as long as the shortest."""
VOLUMETRIC = "3d"


class Level(NamedTuple):
    stride: Shape3
    """From the level above, or from the voxels."""
    kernel: Shape3


def levels_of(spacing: Spacing, number: int) -> list[Level]:
    cells = np.array(spacing)
    levels = []
    for _ in range(number):
        stride = np.where(cells < _ALIKE * cells.min(), 2, 1)
        cells = cells * stride
        kernel = np.where((cells < _ALIKE * cells.min()) | (stride > 1), 3, 1)
        levels.append(Level(tuple(stride.tolist()), tuple(kernel.tolist())))
    return levels


def multiple_of(levels: list[Level]) -> Shape3:
    """The sides of the deepest cell, in voxels."""
    slices, rows, columns = np.prod([level.stride for level in levels], axis=0).tolist()
    return slices, rows, columns


class TinyFamily(Family):
    heads: ClassVar[tuple[str | None, ...]] = (None,)
    presets = {"tiny": ModelSpec(detail=(16, 32, 64, 96))}
    needs = ("detail",)

    def recipe(self) -> Recipe:
        """It trains alone on thin structures, which cross-entropy hardly feels. So Dice counts double."""
        return Recipe(DETAIL_STAGE.replace(crop=DETAIL_CROP, dice=2.0), is_small=True, grows=True)

    def build(self, config: ModelConfig, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.detail import Detail

        return Parts(detail=Detail(config.channels, outputs, self.spec.detail))

    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        return _detail(model)(pixels)

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        from maskwright.models.networks.resizing import stretch_to_multiple

        detail = _detail(model)
        return detail.levels(detail.stem(stretch_to_multiple(pixels)))

    def muon_weights(self, model: Segmenter) -> set[nn.Parameter]:
        return hidden_matrices(_detail(model), besides=("out.",))

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        return ("detail.out.",)

    def namings(self, model: Segmenter) -> list[nn.Module]:
        return [_detail(model)]


def _detail(model: Segmenter) -> Detail:
    return cast("Detail", model.detail)


class VolumetricFamily(TinyFamily):
    heads = (VOLUMETRIC,)
    presets = {"tiny-3d": ModelSpec(head=VOLUMETRIC, detail=(32, 48, 64))}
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

    def build(self, config: ModelConfig, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from maskwright.models.networks.detail import Volumetric

        if self.spec.volume is None:
            raise MaskwrightError("tiny-3d needs volumes. For pictures, use --model tiny.")
        levels = levels_of(self.spec.volume.spacing, len(self.spec.detail))
        return Parts(detail=Volumetric(config.channels, outputs, self.spec.detail, levels))

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        raise MaskwrightError("A 3-D network has no flat feature maps. Use kit.collect_features on it.")
