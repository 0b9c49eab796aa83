"""The rates, batches and crops that training starts from. Steps are filled in later."""

import math

from maskwright.planning.measures import typical_side
from maskwright.schema.plan import PATCH, Stage
from maskwright.schema.profile import Profile

_CROP_MULTIPLE = 32
"""Networks pad to this, so any other size would waste work."""
_CROP_SLACK = 0.01
"""A side that is barely over a multiple is not rounded up."""
_LEAST_PADDED_CROP = 64
"""A timm encoder's input is padded to this anyway."""
_TUNING_CROP_TOKENS = 20
"""The side of a crop when a pretrained transformer is fine-tuned."""

HEAD_STAGE = Stage(name="head", kind="head", steps=1, batch=1024, rate=7e-3, weight_decay=0.5, balance=0.15)
"""Strong weight decay keeps a head on few images from learning them by heart."""
_BALANCE_OF_SPARSE_LABELS = 0.5
"""How many pixels a class has then says more about the brush than about the images."""
_TUNING_STAGE = Stage(name="whole", kind="whole", steps=1, batch=4, rate=3e-4, encoder_rate=3e-5)
"""A pretrained transformer keeps what it knows only at a tenth of the head's rate."""
_DETAIL_STAGE = Stage(name="detail", kind="detail", steps=1, batch=12, rate=1.5e-2, optimizer="muon")
_WHOLE_STAGE = Stage(name="whole", kind="whole", steps=1, batch=4, rate=1e-3, encoder_rate=1e-3, balance=0.15)


PATCH_STAGE = _DETAIL_STAGE.replace(batch=2)
OWN_PATCH_STAGE = _WHOLE_STAGE.replace(batch=2)
"""For a user's own 3-D module."""


def fit_crop(profile: Profile, wanted: float) -> int:
    """`wanted`, or the images' side if that is less, rounded up: 96 for 160 on images of 70 pixels."""
    side = min(wanted, typical_side(profile))
    return _CROP_MULTIPLE * max(1, math.ceil(side / _CROP_MULTIPLE - _CROP_SLACK))


def head_stage(profile: Profile) -> Stage:
    if profile.is_sparse and not profile.is_cut:
        return HEAD_STAGE.replace(balance=_BALANCE_OF_SPARSE_LABELS)
    return HEAD_STAGE


def detail_stage(profile: Profile) -> Stage:
    return _DETAIL_STAGE.replace(crop=fit_crop(profile, 96))


def with_wide_crops(profile: Profile, detail: Stage) -> Stage:
    """Many steps settle better at a lower rate, and can afford more context."""
    return detail.replace(crop=fit_crop(profile, 128), batch=8, rate=1e-2)


def lone_detail_stage(profile: Profile) -> Stage:
    """A detail network trains alone on thin structures, which cross-entropy hardly feels. So Dice counts double."""
    return detail_stage(profile).replace(dice=2.0)


def compact_stage(profile: Profile) -> Stage:
    """The encoder's rate is high: timm's ResNets have large weights, which a usual rate hardly moves."""
    crop = max(_LEAST_PADDED_CROP, fit_crop(profile, 160))
    return _WHOLE_STAGE.replace(crop=crop, batch=6, rate=6e-3, encoder_rate=2e-3, optimizer="muon")


def standard_stage(profile: Profile) -> Stage:
    return _WHOLE_STAGE.replace(crop=max(_LEAST_PADDED_CROP, fit_crop(profile, 256)))


def transformer_stage(profile: Profile) -> Stage:
    """Crops are from 2 to 16 tokens wide."""
    crop = min(16 * PATCH, max(2 * PATCH, round(typical_side(profile))))
    return _WHOLE_STAGE.replace(crop=crop, rate=3e-4, encoder_rate=3e-4)


def tuning_stage(profile: Profile, scale: float) -> Stage:
    return _TUNING_STAGE.replace(crop=fit_crop(profile, _TUNING_CROP_TOKENS * PATCH / scale))
