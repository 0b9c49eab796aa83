"""The model families, and the names that `--model` takes. To add one, write a subclass of `Family` in a file here, and list it in `FAMILIES`."""

import time
from itertools import chain

from maskwright.errors import MaskwrightError
from maskwright.models import hub
from maskwright.models.families.base import Family
from maskwright.models.families.custom import CustomFamily
from maskwright.models.families.decoders import CompactFamily, SmpFamily
from maskwright.models.families.tiny import TinyFamily, VolumetricFamily
from maskwright.models.families.tokens import AnomalyFamily, AttentionFamily, ConvHeadFamily, MlpHeadFamily
from maskwright.schema.plan import ModelSpec, Plan

FAMILIES: tuple[type[Family], ...] = (
    ConvHeadFamily,
    MlpHeadFamily,
    AttentionFamily,
    AnomalyFamily,
    TinyFamily,
    VolumetricFamily,
    CompactFamily,
    SmpFamily,
    CustomFamily,
)
PRESETS = {name: spec for family in FAMILIES for name, spec in family.presets.items()}
DEFAULT = PRESETS["dinov2-small"]
"""The default recipe: cached features of a frozen encoder, a head, and a detail network if there is time."""


def family_of(spec: ModelSpec) -> Family:
    """The family that answers for this architecture."""
    for family in FAMILIES:
        if spec.head in family.heads:
            return family(spec)
    choices = [head for family in FAMILIES for head in family.heads if head and not family.needs_module]
    raise MaskwrightError(f"Unknown head {spec.head!r}. Choose {', '.join(choices)}.")


def completed(spec: ModelSpec) -> ModelSpec:
    """`spec` with the facts of its encoder, which may import torch. Raises if its family cannot be such a model."""
    spec = family_of(spec).described()
    _refuse(next(family_of(spec).faults(), None))
    return spec


def check_plan(plan: Plan) -> None:
    """Raise if the model's family cannot run this plan."""
    family = family_of(plan.model)
    _refuse(next(chain(family.faults(), family.plan_faults(plan)), None))
    if plan.teacher and plan.teacher.plan:
        check_plan(plan.teacher.plan)


def _refuse(fault: str | None) -> None:
    if fault:
        raise MaskwrightError(f"The plan is not valid: {fault}. Change that with --set, or in the plan's file.")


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
