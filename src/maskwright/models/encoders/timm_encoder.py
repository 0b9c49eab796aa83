"""Any model of timm as an encoder, convolutional or transformer."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.errors import MaskwrightError, some
from maskwright.models.encoders import at_thirds
from maskwright.models.encoders.base import Encoder, band_mix
from maskwright.models.hub import require_timm_encoder
from maskwright.models.networks.resizing import pad_to_multiple
from maskwright.schema.plan import EncoderInfo, ModelSpec
from maskwright.support.files import reachable

_STAGES = 3
"""Of a network that shrinks its maps, this many of the deepest stages are read."""
_WANTED_STRIDE = 16
_MIN_SIDE = 96
"""Networks whose convolutions do not pad, such as Inception, shrink a smaller image to nothing."""
_TRIED_GRID = (7, 10)
_MAX_CAUSE_CHARACTERS = 200


class TimmEncoder(Encoder):
    """Three of the model's feature maps, each layer-normalised and resized to one grid.

    A model that takes only one input size, such as Swin or a ViT with learned positions, sees the image in windows of
    that size.
    """

    @classmethod
    def describe(cls, name: str) -> EncoderInfo:
        return _describe(name)

    def build(self, spec: ModelSpec, weights: Path | None) -> None:
        self.model = _feature_extractor(self.info.name, out_indices=self.info.levels, weights=weights).eval()
        self._deepest_stride = max(self.model.feature_info.reduction())

    @property
    def network(self) -> nn.Module:
        return self.model

    def train(self, mode: bool = True) -> Self:
        """Always in evaluation mode: a few crops would spoil BatchNorm's statistics, and tokens must not depend on a batch."""
        return super().train(False)

    def encode(self, rgb: Tensor, rows: int, columns: int) -> Tensor:
        if self.info.input_size:
            maps = self._features_in_windows(rgb, self.info.input_size)
        else:
            padded = pad_to_multiple(rgb, self._deepest_stride, _MIN_SIDE)
            maps = self._features(padded, [side // self.info.stride for side in padded.shape[2:]])
        return maps[:, :, :rows, :columns].permute(0, 2, 3, 1)

    def _features(self, rgb: Tensor, grid: Sequence[int]) -> Tensor:
        """[batch, width, *grid]. Unnormalised, the maps of some networks would overflow the cache's float16."""
        is_channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        maps = []
        for level in self.model(rgb):
            tokens = (level if is_channels_last else level.permute(0, 2, 3, 1)).float()
            normalised = F.layer_norm(tokens, tokens.shape[-1:]).permute(0, 3, 1, 2)
            maps.append(F.interpolate(normalised, grid, mode="bilinear"))
        return torch.cat(maps, 1)

    def _features_in_windows(self, rgb: Tensor, input_size: int) -> Tensor:
        tokens = input_size // self.info.stride
        side = tokens * self.info.stride
        padded = pad_to_multiple(rgb, side)
        batch, down, across = padded.shape[0], padded.shape[2] // side, padded.shape[3] // side
        windows = padded.reshape(batch, 3, down, side, across, side).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        maps = self._features(F.interpolate(windows, input_size, mode="bilinear"), (tokens, tokens))
        in_place = maps.unflatten(0, (batch, down, across)).permute(0, 3, 1, 4, 2, 5)
        return in_place.reshape(batch, self.info.width, down * tokens, across * tokens)


def _feature_extractor(name: str, *, weights: Path | None = None, **options: Any) -> Any:
    require_timm_encoder(name)
    overlay = {"file": str(reachable(weights)), "custom_load": False} if weights else None
    return timm.create_model(
        name, pretrained=bool(weights), pretrained_cfg_overlay=overlay, features_only=True, **options
    )


@cache
def _describe(name: str) -> EncoderInfo:
    """From an untrained model, which is run once, so that one that cannot be used is refused before a run starts."""
    require_timm_encoder(name)
    architecture, _, tag = name.partition(".")
    tagged = timm.list_models(f"{architecture}.*", pretrained=True)
    if tag and name not in timm.list_models(f"{architecture}.*", include_tags=True):
        raise MaskwrightError(f"timm has no weights {tag!r} for {architecture}. Choose {some(tagged) or architecture}.")
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            info = _info_of(name, _feature_extractor(name))
            encoder = TimmEncoder(ModelSpec(encoder=name, head="tokens", encoder_info=info), band_mix(3), None)
            tokens = encoder(torch.zeros(1, 3, *(side * info.stride for side in _TRIED_GRID)))
            return info.replace(width=tokens.shape[-1])
    except Exception as error:  # Each of timm's models fails in its own way.
        cause = str(error).strip().partition("\n")[0][:_MAX_CAUSE_CHARACTERS] or type(error).__name__
        raise MaskwrightError(
            f"timm's {name} gives no feature maps that can be used ({cause}). Choose another --encoder."
        ) from error


def _info_of(name: str, model: Any) -> EncoderInfo:
    config, stages = model.pretrained_cfg, model.feature_info.info
    last_of_stride = {stage["reduction"]: index for index, stage in enumerate(stages)}
    is_flat = len(last_of_stride) == 1
    levels = at_thirds(len(stages)) if is_flat else tuple(sorted(last_of_stride.values())[-_STAGES:])
    takes_any_size = any(getattr(part, "dynamic_img_size", False) for part in model.modules())
    return EncoderInfo(
        name=name,
        stride=min((stages[level]["reduction"] for level in levels), key=lambda stride: abs(stride - _WANTED_STRIDE)),
        width=sum(stages[level]["num_chs"] for level in levels),
        levels=levels,
        mean=config["mean"],
        std=config["std"],
        input_size=config["input_size"][-1] if config.get("fixed_input_size") and not takes_any_size else None,
        repository=config.get("hf_hub_id"),
    )
