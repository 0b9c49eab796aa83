"""The whole model, from raw pixels to logits, and its folder on disk."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save as serialise
from torch import Tensor, nn

from maskwright import kit
from maskwright.errors import FileError
from maskwright.models.backends import WithoutRandomWeights, keep_contiguous, takes_channels_last
from maskwright.models.families import family_of
from maskwright.models.hub import find_model
from maskwright.models.networks.resizing import pool_by_products
from maskwright.models.targets import Target, target_of
from maskwright.schema.model_config import CONFIG_FILE, WEIGHTS_FILE, ModelConfig
from maskwright.schema.plan import ModelSpec, Plan
from maskwright.support.codecs import checksum_metadata
from maskwright.support.files import atomic, reachable

if TYPE_CHECKING:
    from maskwright.models.encoders.base import Encoder
    from maskwright.models.networks.heads import TokenHead

_MAX_DEVIATIONS = 12.0
"""A normalised pixel is clipped here, so that one hot pixel cannot swamp its neighbours."""
_OBSOLETE_KEYS = ("encoder.byte_grids.", "byte_grids.")
"""Weights of format 2 may hold int8 quantisation parameters under these, which loading leaves out."""


def as_batch(pixels: np.ndarray) -> Tensor:
    """[height, width, bands], or a stack of such, as a channels-last batch."""
    return torch.tensor(pixels).reshape(-1, *pixels.shape[-3:]).permute(0, 3, 1, 2)


def normalised(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """A missing pixel gets the mean."""
    deviations = (pixels.float() - mean) / std
    return deviations.nan_to_num(0.0).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)


class Segmenter(nn.Module):
    """Raw pixels [batch, bands, height, width], of any dtype and size and NaN where missing, to logits of that size.

    A model of volumes takes them as `io/preprocessing.py` gives them, and a 3-D one has slices before the height.
    Its `family` builds the parts, runs them, and answers every question about them.
    With `load`, pretrained weights are loaded. A `custom` network takes normalised pixels.
    """

    mean: Tensor
    std: Tensor
    obsolete_keys = _OBSOLETE_KEYS

    def __init__(self, config: ModelConfig, *, load: bool = False, custom: nn.Module | None = None) -> None:
        super().__init__()
        self.config = config
        self.family = family_of(config.model)
        by_band = (1, -1, 1, 1, 1) if config.model.is_3d else (-1, 1, 1)
        self.register_buffer("mean", torch.tensor(config.mean).view(by_band), persistent=False)
        self.register_buffer("std", torch.tensor(config.std).view(by_band), persistent=False)
        parts = self.family.build(config, self.target.channels, load=load, custom=custom)
        self.network = parts.network
        self.encoder = parts.encoder
        self.head = parts.head
        self.detail = parts.detail

    @property
    def target(self) -> Target:
        return target_of(self.config)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def normalise(self, pixels: Tensor) -> Tensor:
        if not takes_channels_last(self.device):
            pixels = pixels.contiguous()
        if not self.training:
            return normalised(pixels, self.mean, self.std)
        row = torch.zeros_like(pixels[:1, ..., :1, :], dtype=torch.float32)  # torch crawls along a few bands alone.
        return normalised(pixels, row + self.mean, row + self.std)

    def forward(self, pixels: Tensor, context: Tensor | None = None, *, all_channels: bool = False) -> Tensor:
        """`context`, if it is known already, saves running the encoder and the head.

        With `all_channels`, the target's extra channels follow the logits of the classes.
        """
        if context is not None and not takes_channels_last(self.device):
            context = context.contiguous()
        outputs = self.family.forward(self, self.normalise(pixels), context)
        return outputs if all_channels else self.target.class_logits(outputs, dim=1)

    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """The encoder's features, [batch, width, y, x] for each level, each covering the whole of `pixels`."""
        return self.family.feature_maps(self, self.normalise(pixels))

    @property
    def token_encoder(self) -> "Encoder":
        """Only in a family that has tokens."""
        return cast("Encoder", self.encoder)

    @property
    def token_head(self) -> "TokenHead":
        """Only in a family that trains on cached tokens."""
        return cast("TokenHead", self.head)

    def context(self, tokens: Tensor, normalised: Tensor) -> Tensor:
        """The head's log-probabilities or multi-label logits, for each cell. Only in a family that has tokens."""
        logits = self.get_submodule("head")(tokens, normalised).float()
        return self.target.context(logits, bounded=bool(self.config.model.detail))

    def checkpointed_parts(self, plan: Plan) -> nn.Module:
        """The weights that a checkpoint of this plan contains."""
        return _CheckpointedParts(self.family.checkpointed_parts(self, plan))

    def respecify(self, spec: ModelSpec) -> None:
        """Take on another scale or tile. The weights must fit both."""
        self.config = self.config.replace(model=spec)
        self.family = family_of(spec)
        self.family.respecify(self)

    def save(self, folder: Path) -> None:
        """The config comes last, since a folder counts as a model once it has one."""
        weights = {
            key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in self.state_dict().items()
        }
        checksum = checksum_metadata(serialise(weights))
        with atomic(folder / WEIGHTS_FILE) as temporary:
            temporary.write_bytes(serialise(weights, checksum))
        self.config.save(folder / CONFIG_FILE)


class _CheckpointedParts(nn.ModuleDict):
    obsolete_keys = _OBSOLETE_KEYS


def place(model: Segmenter, device: torch.device) -> Segmenter:
    """Move the model to the device, in its family's memory layout."""
    is_channels_last = model.family.channels_last and takes_channels_last(device)
    channels_last = torch.channels_last_3d if model.config.model.is_3d else torch.channels_last
    layout = channels_last if is_channels_last else torch.contiguous_format
    if device.type == "mps":
        pool_by_products(model)
        keep_contiguous(model)
    return model.to(device, memory_format=layout)  # type: ignore[call-overload]


def load_segmenter(path: Path, custom: nn.Module | None = None) -> Segmenter:
    folder = find_model(path)
    config = ModelConfig.in_folder(folder)
    fault = next(family_of(config.model).faults(), None)
    if fault:
        raise FileError(folder / CONFIG_FILE, f"is not valid: {fault}. Fix it, or use another copy.")
    with torch.random.fork_rng([]), WithoutRandomWeights():
        model = Segmenter(config, custom=custom)
    kit.restore(folder / WEIGHTS_FILE, {"model": model}, strict=True)
    if not model.family.needs_module and not _has_checksum(folder / WEIGHTS_FILE) and _has_lost_statistics(model):
        raise FileError(folder / WEIGHTS_FILE, "is damaged: part of it holds only zeros. Use another copy.")
    return model.eval()


def _has_checksum(weights: Path) -> bool:
    with safe_open(reachable(weights), "pt") as stored:
        return bool(stored.metadata())


def _has_lost_statistics(model: Segmenter) -> bool:
    """Training never leaves all of a layer's variances or scales at zero."""
    spreads = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_var", "head.std"))]
    scales = [part.weight for part in model.modules() if isinstance(part, nn.LayerNorm)]
    return not all(values.any() for values in (*spreads, *scales))
