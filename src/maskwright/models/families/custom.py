"""A torch module of the user's, from normalised pixels to logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from maskwright.errors import MaskwrightError
from maskwright.models.families.base import PATCHES_IN_A_BATCH, WHOLE_STAGE, NetworkFamily, Parts, Recipe
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import CUSTOM, Stage

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.models.segmenter import Segmenter


class CustomFamily(NetworkFamily):
    heads = (CUSTOM,)
    needs = ()
    dimensions = (2, 3)
    needs_module = True
    channels_last = False  # The module may call `view` on what channels-last makes non-contiguous.

    def recipe(self) -> Recipe:
        return Recipe(WHOLE_STAGE.replace(batch=PATCHES_IN_A_BATCH)) if self.spec.is_3d else super().recipe()

    def can_learn_objects(self) -> bool:
        return False

    def build(self, config: ModelConfig, outputs: int, *, load: bool, custom: nn.Module | None) -> Parts:
        from torch import nn

        if custom is not None and not isinstance(custom, nn.Module):
            raise MaskwrightError(f"Your own model must be an instance of torch.nn.Module, and is {custom!r:.60}.")
        if custom is None:
            raise MaskwrightError(
                "This model is a torch module of your own, and its code is not stored. "
                "Use it from Python, and pass a fresh one as `module=`."
            )
        return Parts(network=custom)

    def padded_logits(self, model: Segmenter, padded: Tensor) -> Tensor:
        """The module may answer with a dict or with `logits`, at another size, and for two classes with one channel."""
        import torch
        import torch.nn.functional as F

        output = super().padded_logits(model, padded)
        logits = _main_output(output)
        classes = len(model.config.classes)
        if _may_be_binary(model) and isinstance(logits, torch.Tensor) and logits.shape[1:2] == (1,):
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if not isinstance(logits, torch.Tensor) or logits.ndim != padded.ndim or logits.shape[1] != classes:
            sides = "slices, height, width" if self.spec.is_3d else "height, width"
            raise MaskwrightError(
                f"The model must return logits [batch, {classes}, {sides}], one channel for each "
                f"class, or hold them as 'out' or 'logits'. It returned {getattr(logits, 'shape', type(output).__name__)}."
            )
        if logits.shape[2:] == padded.shape[2:]:
            return logits
        return F.interpolate(logits.float(), padded.shape[2:], mode="trilinear" if self.spec.is_3d else "bilinear")

    def feature_maps(self, model: Segmenter, pixels: Tensor) -> list[Tensor]:
        raise MaskwrightError("The encoder of your own module is not known. Use kit.collect_features on it.")

    def freeze(self, model: Segmenter, stage: Stage) -> None:
        """What the user froze stays frozen, and nothing else is."""

    def class_layers(self, model: Segmenter) -> tuple[str, ...]:
        """The last layer with an output for each class."""
        classes = len(model.config.classes)
        matrices = {key: weight.shape[:2] for key, weight in model.named_parameters() if weight.ndim > 1}
        keys = [key for key, sides in matrices.items() if classes in sides]
        if _may_be_binary(model):
            keys = [key for key, sides in matrices.items() if key in keys or sides[0] == 1]
        if not keys:
            return ()
        layer, _, _ = keys[-1].rpartition(".")
        return (f"{layer}.",)


def _may_be_binary(model: Segmenter) -> bool:
    return len(model.config.classes) == 2 and not model.target.is_multi_label


def _main_output(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("out", output.get("logits"))
    return getattr(output, "logits", output)
