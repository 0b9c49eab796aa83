"""The interface of an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.models.backends import takes_channels_last
from maskwright.models.encoders import encoder_of
from maskwright.models.networks.resizing import resize
from maskwright.schema.plan import IMAGENET_MEAN, IMAGENET_STD, EncoderInfo, ModelSpec
from maskwright.schema.spec import color_positions

_ANTIALIASED_BELOW_SCALE = 0.9


def band_mix(count: int, names: tuple[str, ...] = ()) -> Tensor:
    """[3, count]: the bands named red, green and blue; else the first three of four; else the means of three groups."""
    colors = color_positions(names)
    if colors:
        return torch.eye(count)[colors]
    if count <= 4:
        return torch.eye(count)[[index % count for index in range(3)]]
    return torch.stack([group.mean(0) for group in torch.eye(count).tensor_split(3)])


class Encoder(nn.Module, ABC):
    """A network from standardised pixels [batch, bands, height, width] to tokens [batch, rows, columns, width].

    A subclass writes `describe`, `build`, `encode` and `network`. This class mixes the bands into three, and resizes and
    normalises them as its `info` says.
    """

    mix: Tensor
    shrinks_by_products = False
    """ONNX has no antialiasing like torch's."""

    def __init__(self, spec: ModelSpec, mix: Tensor, weights: Path | None) -> None:
        """`mix` is from `band_mix`. `weights` is the safetensors file of the encoder's repository."""
        super().__init__()
        self.info = encoder_of(spec)
        self.scale = spec.scale
        self.register_buffer("mix", mix)
        self.build(spec, weights)

    @classmethod
    @abstractmethod
    def describe(cls, name: str) -> EncoderInfo:
        """The facts of the encoder of this name, without a download. Raises if it is unknown or cannot be used."""

    @abstractmethod
    def build(self, spec: ModelSpec, weights: Path | None) -> None:
        """Make the layers, and load the weights if there are any."""

    @abstractmethod
    def encode(self, rgb: Tensor, rows: int, columns: int) -> Tensor:
        """Tokens, from normalised RGB [batch, 3, rows * stride, columns * stride]."""

    @property
    @abstractmethod
    def network(self) -> nn.Module:
        """The layers, under the keys that someone else's state dict would have."""

    def forward(self, pixels: Tensor) -> Tensor:
        return self.encode(self.as_rgb(pixels), *self.grid(pixels))

    def grid(self, pixels: Tensor) -> tuple[int, int]:
        return self.info.grid(pixels.shape[2], pixels.shape[3], self.scale)

    def as_rgb(self, pixels: Tensor) -> Tensor:
        """Three bands, normalised as in pretraining, at the size of a whole number of tokens."""
        height, width = (tokens * self.info.stride for tokens in self.grid(pixels))
        antialias = self.scale < _ANTIALIASED_BELOW_SCALE
        with torch.autocast(pixels.device.type, enabled=False):
            rgb = self._renormalised(pixels.permute(0, 2, 3, 1) @ self.mix.T).permute(0, 3, 1, 2)
            rgb = rgb if takes_channels_last(rgb.device) else rgb.contiguous()
            if antialias and self.shrinks_by_products:
                return resize(rgb, height, width)
            return F.interpolate(rgb, (height, width), mode="bilinear", antialias=antialias)

    def _renormalised(self, rgb: Tensor) -> Tensor:
        """A model standardises photos by ImageNet's statistics, and other images so that they look like such photos."""
        if (self.info.mean, self.info.std) == (IMAGENET_MEAN, IMAGENET_STD):
            return rgb
        usual_mean, usual_std, mean, std = rgb.new_tensor([IMAGENET_MEAN, IMAGENET_STD, self.info.mean, self.info.std])
        return (rgb * usual_std + usual_mean - mean) / std

    # Fine-tuning.

    def lr_scales(self) -> dict[nn.Parameter, float]:
        """Each weight's learning rate, as a fraction of the encoder's."""
        return dict.fromkeys(self.parameters(), 1.0)

    def fixed_weights(self) -> list[nn.Parameter]:
        """Those that fine-tuning leaves as they are."""
        return []

    # Running with fixed weights.

    def frozen(self, dtype: torch.dtype) -> "FrozenEncoder":
        """Its fastest form, for the weights as they are now."""
        return FrozenEncoder(self, dtype)


class FrozenEncoder(nn.Module):
    """An encoder without gradients. It computes in `dtype`, and gives tokens in float32."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder = encoder
        self._dtype = dtype

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self.encoder(pixels).float()

    def at_depths(self, pixels: Tensor, depths: Sequence[int]) -> list[Tensor]:
        """The tokens with `model.blocks` set to each of these. They are the same if it has no blocks to leave out."""
        return [self(pixels)] * len(depths)
