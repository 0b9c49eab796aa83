"""Any decoder of segmentation-models-pytorch on any timm encoder."""

from pathlib import Path

import segmentation_models_pytorch as smp
from torch import Tensor, nn

from maskwright.errors import MaskwrightError


class SmpNetwork(nn.Module):
    """Takes normalised pixels whose sides are multiples of 32. `weights` is a file of the encoder's."""

    def __init__(self, decoder: str, encoder: str, bands: int, classes: int, weights: Path | None) -> None:
        super().__init__()
        loading: dict[str, object] = {"encoder_weights": None}
        if weights:
            loading = {"encoder_weights": True, "pretrained_cfg_overlay": {"file": str(weights)}}
        try:
            self.net = smp.create_model(decoder, f"tu-{encoder}", in_channels=bands, classes=classes, **loading)
        except (ValueError, RuntimeError, TypeError, AssertionError) as error:
            raise MaskwrightError(f"{decoder} does not fit {encoder} ({error}). Choose another --model.") from None

    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixels)
