"""The planner, from top to bottom. Each rule notes its reason, and docs/benchmarks.md has the evidence."""

import math
from dataclasses import replace

from maskwright.models.families import family_of
from maskwright.planning.augmentation import choose_augment
from maskwright.planning.budget import budget_seconds
from maskwright.planning.draft import Draft, Given, Overhead
from maskwright.planning.encoder_choice import choose_encoder
from maskwright.planning.frame_rate import meet_frame_rate
from maskwright.planning.machine import Machine, Speed, model_precision
from maskwright.planning.memory import memory_reasons
from maskwright.planning.model_choice import ModelChoice
from maskwright.planning.on_patches import plan_on_patches
from maskwright.planning.on_pixels import plan_on_pixels
from maskwright.planning.on_tokens import plan_on_tokens
from maskwright.planning.refit import refit_reason
from maskwright.planning.validation import choose_validations
from maskwright.planning.variants import with_steps
from maskwright.schema.plan import ModelSpec, Plan, Stage, StageTimes, Timing
from maskwright.schema.profile import Profile, Size
from maskwright.schema.request import Request
from maskwright.support.console import duration

_TRAINED_LR_FRACTION = 1 / 3
"""Weights that have trained already would be unsettled by the usual learning rates."""
_PSEUDO_LABEL_REASON = (
    "the labels are sparse. So a quick classifier learns from them and labels the rest of each training tile, with edges "
    "that follow the image, and the model learns its edges from that. Scores use your own labels alone."
)
_CHECKPOINT_SECONDS = 60
"""About the most work that a crash can cost."""


def make_plan(profile: Profile, model: ModelChoice, request: Request, machine: Machine) -> Plan:
    """A plan that fills the request's budget. The caller applies the request's changes to it."""
    model = _fitted_model(profile, model, request, machine)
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

    given = _given(profile, model, machine)
    if profile.volume and model.spec.is_3d:
        draft = plan_on_patches(given, model.spec, profile.volume)
    elif family_of(model.spec).trains_on_tokens:
        draft = plan_on_tokens(given, model.spec)
    else:
        draft = plan_on_pixels(given, model.spec)
    reasons |= memory_reasons(profile, draft.spec) | draft.reasons
    if any(stage.refit for stage in draft.stages):
        reasons["refit"] = refit_reason(profile)

    stages = [_shared_between(machine.processes, draft.spec, stage) for stage in draft.stages]
    if model.has_trained:
        stages = [stage.with_lr_times(_TRAINED_LR_FRACTION) for stage in stages]
    plan = Plan(
        model=draft.spec,
        stages=tuple(stages),
        augment=draft.augment or given.augment,
        cached_views=draft.cached_views,
        detail_views=draft.detail_views,
        fill=fill,
        validation_tiles=draft.validation_tiles,
        validations=given.validations,
        checkpoint_every=_checkpoint_interval(machine.speed, draft.spec, draft.stages),
        precision=machine.precision,
        seconds=seconds,
        timing=None if seconds is None else _timing(machine.speed, draft),
        reasons=reasons,
    )
    return plan if request.steps is None else with_steps(plan, request.steps)


def _fitted_model(profile: Profile, model: ModelChoice, request: Request, machine: Machine) -> ModelChoice:
    """The choice of a kind of model, narrowed down by this machine, by trials and by `--fps`."""
    if "precision" not in model.fixed:
        model = replace(model, spec=model.spec.replace(precision=model_precision(model.spec, machine)))
    if machine.trial:
        model = choose_encoder(_given(profile, model, machine), model, machine.trial, for_speed=bool(request.fps))
    if not request.fps:
        return model

    def predict_as_trained(spec: ModelSpec, size: Size) -> float:
        return machine.predict(_for_labels(profile, model, request, spec), size)

    return meet_frame_rate(profile, model, request.fps, replace(machine, predict=predict_as_trained))


def _for_labels(profile: Profile, model: ModelChoice, request: Request, spec: ModelSpec) -> ModelSpec:
    """With the parts that objects and sparse labels call for."""
    if _decides_objects(profile, model):
        learns, _ = _learns_objects(spec, request)
        spec = spec.replace(objects=learns)
    return spec.replace(guided=True) if _uses_pseudo_labels(profile, model, spec) else spec


def _decides_objects(profile: Profile, model: ModelChoice) -> bool:
    return profile.has_objects and "objects" not in model.fixed


def _uses_pseudo_labels(profile: Profile, model: ModelChoice, spec: ModelSpec) -> bool:
    return profile.is_sparse and family_of(spec).trains_on_tokens and not model.has_trained


def _learns_objects(spec: ModelSpec, request: Request) -> tuple[bool, str]:
    counted_as_one = "so objects that touch are counted as one."
    if not family_of(spec).can_learn_objects():
        return False, f"this model can only learn classes, {counted_as_one}"
    if request.custom_augment:
        return False, f"your augment function moves only the classes, {counted_as_one}"
    return True, "it also learns how deep each pixel lies in its object, to tell apart those that touch."


def _given(profile: Profile, model: ModelChoice, machine: Machine) -> Given:
    augment, _ = choose_augment(profile, model.spec)
    validations = choose_validations(machine.speed.left())
    return Given(
        profile, machine.speed, machine.cache_bytes, model.fixed, augment, validations, model.most_scale, machine.gpus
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
