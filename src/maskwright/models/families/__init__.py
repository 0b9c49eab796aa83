"""The model families. To add one, write a subclass of `Family` in a file here, and list it in `FAMILIES`."""

from maskwright.errors import MaskwrightError
from maskwright.models.families.base import Family
from maskwright.models.families.compact import CompactFamily
from maskwright.models.families.custom import CustomFamily
from maskwright.models.families.smp import SmpFamily
from maskwright.models.families.tiny import TinyFamily
from maskwright.models.families.transformer import AttentionFamily, TokenFamily
from maskwright.models.families.volumetric import VolumetricFamily
from maskwright.schema.plan import ModelSpec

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
