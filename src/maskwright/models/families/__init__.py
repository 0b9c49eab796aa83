"""The model families. To add one, write a subclass of `Family` in a file here, and list it in `FAMILIES`."""

from itertools import chain

from maskwright.errors import MaskwrightError
from maskwright.models.families.base import Family
from maskwright.models.families.compact import CompactFamily
from maskwright.models.families.custom import CustomFamily
from maskwright.models.families.smp import SmpFamily
from maskwright.models.families.tiny import TinyFamily
from maskwright.models.families.transformer import AttentionFamily, TokenFamily
from maskwright.models.families.volumetric import VolumetricFamily
from maskwright.schema.plan import ModelSpec, Plan

FAMILIES: tuple[type[Family], ...] = (
    TokenFamily,
    AttentionFamily,
    TinyFamily,
    VolumetricFamily,
    CompactFamily,
    SmpFamily,
    CustomFamily,
)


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


def _refuse(fault: str | None) -> None:
    if fault:
        raise MaskwrightError(f"The plan is not valid: {fault}. Change that with --set, or in the plan's file.")
