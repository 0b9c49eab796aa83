"""The planner, and plans made from other plans. Each rule notes its reason, and docs/benchmarks.md has the evidence."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from maskwright.models.families import DEFAULT, family_of
from maskwright.models.families.tokens import MlpHeadFamily
from maskwright.planning import distillation, unlabelled
from maskwright.planning.anomaly import plan_anomaly
from maskwright.planning.augmentation import choose_augment
from maskwright.planning.frozen_encoder import plan_on_tokens
from maskwright.planning.inputs import Draft, Machine, Overhead, PlannerInput, Speed, budget_seconds
from maskwright.planning.model_choice import ModelChoice, choose_encoder, meet_frame_rate
from maskwright.planning.stages import (
    choose_validations,
    drop_refits,
    memory_reasons,
    plan_on_pixels,
    refit_reason,
)
from maskwright.planning.volumes import plan_on_patches
from maskwright.schema.plan import ModelSpec, Plan, Stage, StageTimes, Timing
from maskwright.schema.profile import Profile, Size
from maskwright.schema.request import Request
from maskwright.support.console import duration

_STEPS_PER_STAGE_FOR_REFITS = 4
"""With fewer steps than this for each stage, the refits are left out."""
_REVIEW_HEAD_STEPS = 400
_REVIEW_CROP_STEPS = 400
_REVIEW_VIEWS = 300
_NEVER = 10**6
_TRAINED_LR_FRACTION = 1 / 3
"""Weights that have trained already would be unsettled by the usual learning rates."""
_PSEUDO_LABEL_REASON = (
    "the labels are sparse, so a classifier fitted to them gives edge-aware pseudo-labels to the rest of each "
    "training tile. Scores use only your own labels."
)
_CHECKPOINT_SECONDS = 60
"""About the most work that a crash can cost."""


def with_steps(plan: Plan, steps: int) -> Plan:
    """The plan with its stages scaled to exactly `steps` in all."""
    stages: Sequence[Stage] = plan.stages
    if steps < _STEPS_PER_STAGE_FOR_REFITS * len(stages):
        stages = drop_refits(stages)[:steps]
    stages = _apportion(stages, steps)

    dropped = {stage.name for stage in plan.stages} - {stage.name for stage in stages}
    reasons = {topic: reason for topic, reason in plan.reasons.items() if topic not in dropped}
    if not stages[-1].refit:
        reasons.pop("refit", None)
    return plan.replace(stages=tuple(stages), reasons=reasons)


def _apportion(stages: Sequence[Stage], steps: int) -> list[Stage]:
    """Each stage gets one step, and of the others a fraction in proportion to the steps that it has."""
    total = sum(stage.steps for stage in stages)
    spare = steps - len(stages)
    edges = [round(spare * done / total) for done in accumulate((stage.steps for stage in stages), initial=0)]
    return [stage.replace(steps=1 + end - start) for stage, (start, end) in zip(stages, pairwise(edges), strict=True)]


def without_refits(plan: Plan) -> Plan:
    """The other stages stay as they are. A fold has no validation images to refit on."""
    return plan.replace(stages=tuple(stage for stage in plan.stages if not stage.refit))


def for_review(plan: Plan) -> Plan:
    """A quick form of a run's plan, for models that only have to contradict gross errors, and that know no label yet."""
    stage, model = plan.stages[0], plan.model.replace(objects=False)
    steps = _REVIEW_CROP_STEPS
    if stage.is_on_tokens:
        steps = _REVIEW_HEAD_STEPS
        model = model.replace(detail=())
    return Plan(
        model=model,
        stages=(stage.replace(steps=min(plan.steps, steps), end_rate=0),),
        augment=plan.augment,
        cached_views=min(plan.cached_views, _REVIEW_VIEWS),
        view=plan.view,
        detail_views=plan.detail_views,
        validations=0,
        precision=plan.precision,
        seed=plan.seed,
        checkpoint_every=_NEVER,
    )


def make_plan(profile: Profile, model: ModelChoice, request: Request, machine: Machine) -> Plan:
    """A plan that fills the request's budget. The caller applies the request's changes to it."""
    if not family_of(model.spec).learns_by_gradient:
        return plan_anomaly(profile, model, request, machine)
    task = distillation.Task(profile, _fitted_model(profile, model, request, machine), request, machine)
    inputs = _inputs(profile, task.model, machine)
    if not distillation.wants_teacher(inputs, task.model, request):
        return _plan_one_model(*task)
    teacher = _plan_one_model(*distillation.teachers_task(task))
    predicting = distillation.plan_predicting(inputs, teacher)
    student = _plan_one_model(*distillation.students_task(task, predicting))
    return distillation.with_own_teacher(student, teacher, predicting, profile)


def _plan_one_model(profile: Profile, model: ModelChoice, request: Request, machine: Machine) -> Plan:
    reasons = {"model": model.reason} | profile.reasons
    model = replace(model, spec=_for_labels(profile, model, request, model.spec))
    if _decides_objects(profile, model):
        _, reasons["objects"] = _learns_objects(model.spec, request)
    fill = _uses_pseudo_labels(profile, model, model.spec)
    if fill:
        reasons["fill"] = _PSEUDO_LABEL_REASON
    if model.speed_reason:
        reasons["speed"] = model.speed_reason
    seconds = budget_seconds(request, profile)
    if seconds is not None and request.seconds is None:
        reasons["time"] = f"{duration(seconds)}, chosen for this much data. --time sets another."
    _, reasons["augment"] = choose_augment(profile, model.spec)

    inputs = _inputs(profile, model, machine)
    if profile.volume and model.spec.is_3d:
        draft = plan_on_patches(inputs, model.spec, profile.volume)
    elif family_of(model.spec).trains_on_tokens:
        draft = plan_on_tokens(inputs, model.spec)
        if profile.unlabelled_pixels and not draft.unlabelled_views:  # Then they must cost nothing.
            draft = plan_on_tokens(replace(inputs, profile=replace(profile, unlabelled_pixels=0)), model.spec)
    else:
        draft = plan_on_pixels(inputs, model.spec)
    reasons |= memory_reasons(profile, draft.spec) | draft.reasons
    if profile.unlabelled_pixels and not draft.unlabelled_views:
        reasons[unlabelled.STAGE] = unlabelled.reason_without(profile, draft.spec)
    if any(stage.refit for stage in draft.stages):
        reasons["refit"] = refit_reason(profile)

    stages = [_shared_between(machine.processes, draft.spec, stage) for stage in draft.stages]
    if model.has_trained:
        stages = [stage.with_lr_times(_TRAINED_LR_FRACTION) for stage in stages]
    microns, downsample = profile.level or (None, None)
    plan = Plan(
        model=draft.spec.replace(microns=microns, downsample=downsample),
        stages=tuple(stages),
        augment=draft.augment or inputs.augment,
        cached_views=draft.cached_views,
        view=draft.view,
        unlabelled_views=draft.unlabelled_views,
        detail_views=draft.detail_views,
        fill=fill,
        validation_tiles=draft.validation_tiles,
        validations=inputs.validations,
        validates_objects=profile.has_objects,
        checkpoint_every=_checkpoint_interval(machine.speed, draft.spec, draft.stages),
        precision=machine.precision,
        seconds=seconds,
        timing=None if seconds is None else _timing(machine.speed, draft),
        reasons=reasons,
    )
    return plan if request.steps is None else with_steps(plan, request.steps)


def _fitted_model(profile: Profile, model: ModelChoice, request: Request, machine: Machine) -> ModelChoice:
    """The choice of a kind of model, narrowed down by this machine, by trials and by `--fps`."""
    if machine.trial:
        model = choose_encoder(_inputs(profile, model, machine), model, machine.trial, for_speed=bool(request.fps))
    if not request.fps:
        return model

    def predict_as_trained(spec: ModelSpec, size: Size) -> float:
        return machine.predict(_for_labels(profile, model, request, spec), size)

    return meet_frame_rate(profile, model, request.fps, replace(machine, predict=predict_as_trained))


def _for_labels(profile: Profile, model: ModelChoice, request: Request, spec: ModelSpec) -> ModelSpec:
    """With the parts that objects and sparse labels call for."""
    if _decides_objects(profile, model):
        if model.has_trained and family_of(spec).trains_on_tokens and not request.changes_under("model.detail"):
            spec = spec.replace(detail=spec.detail or DEFAULT.detail)  # A new one starts as no change.
        learns, _ = _learns_objects(spec, request)
        spec = spec.replace(objects=learns)
    if not _uses_pseudo_labels(profile, model, spec):
        return spec
    return spec.replace(guided=True, head=spec.head if "head" in model.fixed else MlpHeadFamily.heads[0])


def _decides_objects(profile: Profile, model: ModelChoice) -> bool:
    return profile.has_objects and "objects" not in model.fixed


def _uses_pseudo_labels(profile: Profile, model: ModelChoice, spec: ModelSpec) -> bool:
    return profile.is_sparse and family_of(spec).trains_on_tokens and not model.has_trained


def _learns_objects(spec: ModelSpec, request: Request) -> tuple[bool, str]:
    counted_as_one = "so touching objects are counted as one."
    if not family_of(spec).can_learn_objects():
        return False, f"this model does only semantic segmentation, {counted_as_one}"
    if request.custom_augment:
        return False, f"your augment function does not transform instance labels, {counted_as_one}"
    return True, "instance segmentation: it also predicts a distance map, and a watershed splits touching objects."


def _inputs(profile: Profile, model: ModelChoice, machine: Machine) -> PlannerInput:
    augment, _ = choose_augment(profile, model.spec)
    validations = choose_validations(machine.speed.left())
    return PlannerInput(
        profile, machine.speed, machine.cache_bytes, model.fixed, augment, validations, model.max_scale, machine.gpus
    )


def _timing(speed: Speed, draft: Draft) -> Timing:
    stages = {}
    for stage in draft.stages:
        before, after = draft.overheads.get(stage.name, Overhead())
        stages[stage.name] = StageTimes(before=before, steps=stage.steps * speed.step(draft.spec, stage), after=after)
    return Timing(stages=stages, encoding=draft.encoding_seconds, most_views=draft.most_views)


def _shared_between(processes: int, spec: ModelSpec, stage: Stage) -> Stage:
    """With a batch that gives every process the least that the model can train on."""
    least = family_of(spec).least_batch(stage) * processes
    return stage.replace(batch=max(stage.batch, least))


def _checkpoint_interval(speed: Speed, spec: ModelSpec, stages: list[Stage]) -> int:
    """In steps, rounded up to tens."""
    slowest = max(speed.step(spec, stage) for stage in stages)
    return 10 * math.ceil(_CHECKPOINT_SECONDS / 10 / slowest)
