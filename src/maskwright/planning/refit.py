"""The refit: with few images, the last steps train on the validation images too."""

from collections.abc import Iterable

from maskwright.errors import count
from maskwright.schema.plan import Plan, Stage
from maskwright.schema.profile import Profile

_FEW_IMAGES = 200
"""With more, the validation images add too little to be worth a second model."""
REFIT_SHARE = 0.35
"""Of a stage's steps."""
_END_LR_FRACTION = 0.3
"""The learning rate decays only this far before a refit, so that the weights can still move in it."""
_REFIT_LR_FRACTION = 0.4
SUFFIX = "-refit"


def wants_refit(profile: Profile) -> bool:
    is_worth_it = profile.needs_refit or profile.cases < _FEW_IMAGES
    return profile.may_refit and len(profile.validation_sizes) > 0 and is_worth_it


def refit_reason(profile: Profile) -> str:
    if profile.needs_refit:
        return (
            "the last steps also learn from what is held out, so that the model has seen all labels. "
            "So that the scores stay honest, they come from the model from before these steps."
        )
    return (
        f"with only {count(profile.cases, 'training image')}, the last steps also learn from the validation "
        "images. So that the scores stay honest, those images are scored by the model from before these steps."
    )


def split_for_refit(stage: Stage) -> list[Stage]:
    """100 steps become 65 on the training images, and 35 at a lower learning rate on all."""
    refit_steps = max(1, round(stage.steps * REFIT_SHARE))
    held_out = stage.replace(steps=stage.steps - refit_steps, end_rate=_END_LR_FRACTION)
    refit = stage.replace(name=stage.name + SUFFIX, steps=refit_steps, refit=True)
    return [held_out, refit.with_lr_times(_REFIT_LR_FRACTION)]


def drop_refits(stages: Iterable[Stage]) -> list[Stage]:
    """The other stages, with learning rates that decay all the way."""
    return [stage.replace(end_rate=0) for stage in stages if not stage.refit]


def never_on_validation(plan: Plan) -> Plan:
    """A validation split that the data brought is never trained on, whatever data the plan was made for."""
    stages = tuple(stage.replace(refit=False) for stage in plan.stages)
    reasons = {topic: reason for topic, reason in plan.reasons.items() if topic != "refit"}
    return plan.replace(stages=stages, reasons=reasons)
