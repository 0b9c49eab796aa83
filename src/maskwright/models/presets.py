"""The names that `--model` takes, and their weights. Importing this loads no torch."""

import time

from maskwright.errors import MaskwrightError
from maskwright.models import hub
from maskwright.models.families import FAMILIES, family_of
from maskwright.schema.plan import ModelSpec

PRESETS = {name: spec for family in FAMILIES for name, spec in family.presets.items()}
DEFAULT = PRESETS["dinov2-small"]
"""The default recipe: cached features of a frozen encoder, a head and a detail network."""


def find_preset(name: str) -> ModelSpec:
    """A preset, or `DECODER:ENCODER` for a decoder on a timm encoder."""
    preset, _, encoder = name.lower().partition(":")
    preset = preset.replace("++", "plusplus").replace("+", "plus").replace("u-net", "unet")
    spec = PRESETS.get(preset)
    if spec is None or (encoder and not family_of(spec).takes_timm_encoder):
        raise MaskwrightError(
            f"Unknown --model {name!r}. Choose auto, {', '.join(PRESETS)}; "
            "or a decoder with a timm encoder, such as unet:resnet50."
        )
    return spec.replace(encoder=encoder.removeprefix("tu-")) if encoder else spec


def with_encoder(name: str) -> ModelSpec:
    """The default recipe on the encoder that `--encoder` names, as timm or as the Hub does."""
    return DEFAULT.replace(encoder=name.removeprefix("timm/"))


def download(spec: ModelSpec) -> float:
    """Make sure that the pretrained weights are in the cache. Gives the seconds that a download took."""
    repository = family_of(spec).repository() if spec.pretrained else None
    if repository is None:
        return 0.0
    started, was_cached = time.monotonic(), hub.cached_weights(repository)
    hub.weights_file(repository)
    return 0.0 if was_cached else time.monotonic() - started
