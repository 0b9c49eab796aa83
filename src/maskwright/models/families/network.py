"""What the families share that are one network from pixels to logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from maskwright.models.families.base import MIN_PADDED_SIDE, PATCH_MULTIPLE, Family

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter


class Padding(NamedTuple):
    """Skip connections need sides that halve evenly, and some poolings need a least size."""

    multiple: int = 32
    least: int = MIN_PADDED_SIDE


class NetworkFamily(Family):
    """A subclass builds `Parts(network=...)`, and the network gets pixels that are padded to fit it."""

    needs_trial = True

    def padding(self) -> Padding:
        return Padding(PATCH_MULTIPLE, least=0) if self.spec.is_3d else Padding()

    def padded_logits(self, model: Segmenter, padded: Tensor) -> Tensor:
        """Logits at the size of the padded pixels."""
        return model.get_submodule("network")(padded)

    def forward(self, model: Segmenter, pixels: Tensor, context: Tensor | None) -> Tensor:
        from maskwright.models.networks.sizes import pad_to_multiple

        padding = self.padding()
        padded = pad_to_multiple(pixels, padding.multiple, padding.least)
        without_padding = [slice(None), slice(None), *(slice(side) for side in pixels.shape[2:])]
        return self.padded_logits(model, padded)[tuple(without_padding)]

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        from maskwright.models.networks.sizes import stretch_to_multiple

        return self.deepest_layer(model)(stretch_to_multiple(pixels))

    def deepest_layer(self, model: Segmenter) -> nn.Module:
        return model.get_submodule(self.backbone_name or "network")

    def namings(self, model: Segmenter) -> list[nn.Module]:
        return [model.get_submodule("network")]
