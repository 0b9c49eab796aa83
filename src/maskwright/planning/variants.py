"""Plans made from other plans."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from maskwright.errors import count
from maskwright.planning.refit import SUFFIX, drop_refits
from maskwright.schema.plan import Plan, Stage

_STEPS_PER_STAGE_FOR_REFITS = 4
"""With fewer steps than this for each stage, the refits are left out."""
_REVIEW_HEAD_STEPS = 400
_REVIEW_CROP_STEPS = 400
_REVIEW_VIEWS = 300
_NEVER = 10**6


def with_steps(plan: Plan, steps: int) -> Plan:
    """The plan with its stages scaled to exactly `steps` in all."""
    stages: Sequence[Stage] = plan.stages
    if steps < _STEPS_PER_STAGE_FOR_REFITS * len(stages):
        stages = drop_refits(stages)[:steps]
    stages = _share_out(stages, steps)

    reasons = dict(plan.reasons)
    if not stages[-1].refit:
        reasons.pop("refit", None)
    for name in {stage.name for stage in plan.stages} & reasons.keys():
        with_its_refit = sum(stage.steps for stage in stages if stage.name.removesuffix(SUFFIX) == name)
        _, _, why = reasons[name].partition(":")
        reasons[name] = f"{with_its_refit:,} of the {count(steps, 'step')}:{why}"
    return plan.replace(stages=tuple(stages), reasons=reasons)


def _share_out(stages: Sequence[Stage], steps: int) -> list[Stage]:
    """Each stage gets one step, and of the others a share in proportion to the steps that it has."""
    total = sum(stage.steps for stage in stages)
    spare = steps - len(stages)
    edges = [round(spare * done / total) for done in accumulate((stage.steps for stage in stages), initial=0)]
    return [stage.replace(steps=1 + end - start) for stage, (start, end) in zip(stages, pairwise(edges), strict=True)]


def for_fold(plan: Plan) -> Plan:
    """A fold has no validation images to refit on."""
    return plan.replace(stages=tuple(stage for stage in plan.stages if not stage.refit))


def for_review(plan: Plan) -> Plan:
    """A quick form of a run's plan, for models that only have to contradict gross errors, and that know no label yet."""
    stage, model, augment = plan.stages[0], plan.model.replace(objects=False), plan.augment
    steps = _REVIEW_CROP_STEPS
    if stage.is_on_tokens:
        steps = _REVIEW_HEAD_STEPS
        model = model.replace(detail=())
        # Plain views are those that prediction needs, so the encoder sees each tile once for all folds.
        augment = augment.replace(mirror=False, turn=False)
    return Plan(
        model=model,
        stages=(stage.replace(steps=min(plan.steps, steps), end_rate=0),),
        augment=augment,
        cached_views=min(plan.cached_views, _REVIEW_VIEWS),
        detail_views=plan.detail_views,
        validations=0,
        precision=plan.precision,
        seed=plan.seed,
        checkpoint_every=_NEVER,
    )
