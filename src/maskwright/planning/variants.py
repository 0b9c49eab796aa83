"""Plans made from other plans."""

from maskwright.errors import count
from maskwright.schema.plan import Plan


def with_steps(plan: Plan, steps: int) -> Plan:
    """The plan with its stages scaled to exactly `steps` in all."""
    stages = (
        plan.stages
        if steps >= 4 * len(plan.stages)
        else tuple(s.replace(end_rate=0) for s in plan.stages if not s.refit)[:steps]
    )
    total = sum(stage.steps for stage in stages)
    spare = steps - len(stages)
    ends = [round(spare * sum(stage.steps for stage in stages[:done]) / total) for done in range(len(stages) + 1)]
    stages = tuple(stage.replace(steps=1 + ends[at + 1] - ends[at]) for at, stage in enumerate(stages))
    reasons = {key: text for key, text in plan.reasons.items() if key != "refit" or stages[-1].refit}
    for name in {stage.name for stage in plan.stages} & reasons.keys():
        own = sum(stage.steps for stage in stages if stage.name.removesuffix("-refit") == name)
        reasons[name] = f"{own:,} of the {count(steps, 'step')}:{reasons[name].partition(':')[2]}"
    return plan.replace(stages=stages, reasons=reasons)


def for_review(plan: Plan) -> Plan:
    """A quick form of a run's plan, for models that only have to contradict gross errors, and that know no label yet."""
    stage, model = plan.stages[0], plan.model
    if stage.kind == "head":
        model, steps = model.replace(detail=()), 700
    else:
        steps = 400
    stage = stage.replace(steps=min(plan.steps, steps), end_rate=0)
    # Plain views are those that prediction needs, so the encoder sees each tile once for all folds.
    augment = plan.augment.replace(mirror=False, turn=False) if stage.kind == "head" else plan.augment
    return Plan(
        model=model,
        stages=(stage,),
        augment=augment,
        cached_views=min(plan.cached_views, 300),
        validations=0,
        precision=plan.precision,
        seed=plan.seed,
        checkpoint_every=10**6,
    )
