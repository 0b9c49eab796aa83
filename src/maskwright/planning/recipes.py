"""The stages that planning starts from, with crops that fit the images. Steps are filled in later."""

import math

from maskwright.models.encoders import encoder_of
from maskwright.models.families.base import DETAIL_CROP, DETAIL_STAGE, Recipe
from maskwright.planning.measures import typical_side
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.profile import Profile

_CROP_MULTIPLE = 32
"""Networks pad to this, so any other size would waste work."""
_CROP_SLACK = 0.01
"""A side that is barely over a multiple is not rounded up."""
_TUNING_CROP_TOKENS = 20
"""The side of a crop when a pretrained encoder is fine-tuned."""

HEAD_STAGE = Stage(name="head", kind="head", steps=1, batch=1024, rate=7e-3, weight_decay=0.5, balance=0.15)
"""Strong weight decay keeps a head on few images from learning them by heart."""
_BALANCE_OF_SPARSE_LABELS = 0.5
"""How many pixels a class has then says more about the brush than about the images."""
_TUNING_STAGE = Stage(name="whole", kind="whole", steps=1, batch=4, rate=3e-4, encoder_rate=3e-5)
"""A pretrained encoder keeps what it knows only at a tenth of the head's learning rate."""


def fit_crop(profile: Profile, wanted: float) -> int:
    """`wanted`, or the images' side if that is less, rounded up: 96 for 160 on images of 70 pixels."""
    side = min(wanted, typical_side(profile))
    return _CROP_MULTIPLE * max(1, math.ceil(side / _CROP_MULTIPLE - _CROP_SLACK))


def head_stage(profile: Profile) -> Stage:
    if profile.is_sparse and not profile.is_cut:
        return HEAD_STAGE.replace(balance=_BALANCE_OF_SPARSE_LABELS)
    return HEAD_STAGE


def detail_stage(profile: Profile) -> Stage:
    return DETAIL_STAGE.replace(crop=fit_crop(profile, DETAIL_CROP))


def with_wide_crops(profile: Profile, detail: Stage) -> Stage:
    """Many steps settle better at a lower learning rate, and can afford more context."""
    return detail.replace(crop=fit_crop(profile, 128), batch=8, rate=1e-2)


def stage_of(profile: Profile, recipe: Recipe) -> Stage:
    wanted = recipe.stage.crop
    crop = fit_crop(profile, wanted) if recipe.pads else min(wanted, round(typical_side(profile)))
    return recipe.stage.replace(crop=max(crop, recipe.min_crop))


def tuning_stage(profile: Profile, spec: ModelSpec) -> Stage:
    return _TUNING_STAGE.replace(crop=fit_crop(profile, _TUNING_CROP_TOKENS * encoder_of(spec).stride / spec.scale))
