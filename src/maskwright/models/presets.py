"""The names that `--model` takes. Importing this loads no torch."""

from dataclasses import dataclass

from maskwright.errors import MaskwrightError
from maskwright.schema.plan import ModelSpec


@dataclass(frozen=True)
class Transformer:
    width: int
    depth: int
    heads: int
    repository: str | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        """The blocks whose tokens are kept: after a third, two thirds and all of the depth."""
        return tuple(self.depth * third // 3 - 1 for third in (1, 2, 3))


TRANSFORMERS = {
    "dinov2-small": Transformer(384, 12, 6, "facebook/dinov2-small"),
    "dinov2-base": Transformer(768, 12, 12, "facebook/dinov2-base"),
    "dinov2-large": Transformer(1024, 24, 16, "facebook/dinov2-large"),
    "vit-256": Transformer(256, 12, 8),
}
DECODERS = (
    "unet",
    "unetplusplus",
    "linknet",
    "fpn",
    "pspnet",
    "pan",
    "manet",
    "deeplabv3",
    "deeplabv3plus",
    "upernet",
    "segformer",
)
_DETAIL = (32, 64, 96)

PRESETS = {
    "dinov2-small": ModelSpec(encoder="dinov2-small", head="tokens", pretrained=True, detail=_DETAIL),
    "dinov2-base": ModelSpec(encoder="dinov2-base", head="tokens", pretrained=True, detail=_DETAIL),
    "dinov2-large": ModelSpec(encoder="dinov2-large", head="tokens", pretrained=True, detail=_DETAIL),
    "vit-256": ModelSpec(encoder="vit-256", head="attention"),
    "tiny": ModelSpec(detail=(16, 32, 64, 96)),
    "compact": ModelSpec(encoder="resnet18", head="compact", pretrained=True),
    **{name: ModelSpec(encoder="resnet18", head=name, pretrained=True) for name in DECODERS},
}


def find_preset(name: str) -> ModelSpec:
    """A preset, or `DECODER:ENCODER` for any smp decoder on a timm encoder."""
    preset, _, encoder = name.lower().partition(":")
    preset = preset.replace("++", "plusplus").replace("+", "plus").replace("u-net", "unet")
    if preset not in PRESETS or (encoder and preset not in (*DECODERS, "compact")):
        raise MaskwrightError(
            f"Unknown --model {name!r}. Choose auto, {', '.join(PRESETS)}; "
            "or a decoder with a timm encoder, such as unet:resnet50."
        )
    return PRESETS[preset].replace(encoder=encoder.removeprefix("tu-")) if encoder else PRESETS[preset]
