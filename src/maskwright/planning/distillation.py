"""Plans of a student: for `distill`, whose teacher has trained already, and for `train`, which trains one first."""

import math
from dataclasses import replace
from typing import NamedTuple

from maskwright.errors import MaskwrightError, count
from maskwright.models.families import DEFAULT, family_of, find_preset
from maskwright.planning import unlabelled
from maskwright.planning.frozen_encoder import EncoderCost
from maskwright.planning.inputs import Machine, PlannerInput, Speed, budget_seconds
from maskwright.planning.model_choice import ModelChoice, pretrained_reason
from maskwright.planning.profile import total_pixels
from maskwright.planning.scale import SCALES, useful_scales
from maskwright.planning.stages import stage_of, with_bounded_batch
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import REFIT_SUFFIX, ModelSpec, Plan, Stage, StageTimes, Teacher
from maskwright.schema.profile import Profile
from maskwright.schema.request import AUTO, Request
from maskwright.schema.window import block_side
from maskwright.support.console import duration

DEFAULT_TIME = "10m"
_TEACHER_FRACTION = 0.12
"""Of the time, for the teacher's predictions. On labelled images they add only a little to the labels."""
_TEACHER_FRACTION_WITH_UNLABELLED = 0.35
_SLOWER_WITH_TEACHER = 1.1
"""A step takes this much longer with the teacher's target than the probe finds without it."""
_TRAINING_FRACTION = 0.15
_PREDICTING_FRACTION = 0.2
"""Of the time, the most for a teacher that `train` makes."""
_SLOWER_THAN_ENCODING = 2
"""At most, with overlapping tiles and the head."""
_SCALE_FRACTION = 0.6
"""Of the scale that the data calls for. A student cannot draw finer edges, and gains more from further images."""
_MIN_SECONDS = 20
"""A shorter budget cannot pay for two models."""
_MIN_EPOCHS = 40
"""That the time would allow over the labelled images. With fewer, the first stage would be too short to be a fair baseline."""
_UNLABELLED_FRACTION = 0.7
_MIN_VALIDATION_TILES = 8


class Coverage(NamedTuple):
    """How many blocks of images the teacher has predicted, of how many. Unlabelled ones come first."""

    predicted: int
    unlabelled: int
    labelled: int


def choose_student(model: str, teacher: ModelConfig) -> str:
    """The student's `--model`. A teacher that needed no download gets a student that needs none."""
    if model == AUTO:
        return "compact" if teacher.model.pretrained else "tiny"
    if not family_of(find_preset(model)).can_be_student():
        raise MaskwrightError(f"--model {model} is not a CNN. Choose compact, tiny or one such as fpn.")
    return model


def teacher_seconds(request: Request, *, has_unlabelled: bool) -> float:
    """How long the teacher may predict. With a budget in steps, that has no limit."""
    if request.seconds is None:
        return float("inf")
    return (_TEACHER_FRACTION_WITH_UNLABELLED if has_unlabelled else _TEACHER_FRACTION) * request.seconds


def student_request(request: Request, spent: float) -> Request:
    """What to plan the student's steps for, as if it had no teacher, when `spent` seconds are gone."""
    alone = Request(model=request.model, steps=request.steps, teacher=request.teacher)
    if request.seconds is None:
        return alone
    left = max(request.seconds - spent, 0)
    return alone.replace(seconds=spent + left / _SLOWER_WITH_TEACHER)


def with_teacher(plan: Plan, request: Request, teacher: ModelConfig, coverage: Coverage) -> Plan:
    """The plan of a student alone, made into that of the distillation which `request` asks for."""
    reasons = {topic: reason for topic, reason in plan.reasons.items() if topic != unlabelled.STAGE} | {
        "model": f"{request.model}, a small and fast CNN as the student.",
        "teacher": _coverage_reason(coverage),
    }
    plan = plan.replace(
        teacher=Teacher(model=str(request.teacher), blocks=coverage.predicted), seconds=request.seconds, reasons=reasons
    )
    if not teacher.mirror:
        plan = plan.override({"augment.mirror": False, "augment.turn": teacher.turn})
    seed = request.changes.get("seed")
    return plan.override({"seed": seed}) if seed else plan


def _coverage_reason(coverage: Coverage) -> str:
    new = min(coverage.predicted, coverage.unlabelled)
    labelled = coverage.predicted - new
    return (
        f"soft labels for {new:,} of {coverage.unlabelled:,} unlabelled and {labelled:,} of "
        f"{count(coverage.labelled, 'labelled image block')}, as time and memory allow."
    )


def wants_teacher(inputs: PlannerInput, model: ModelChoice, request: Request) -> bool:
    """Only for pixels that have no label. On the others, the time does more for the student itself."""
    profile, speed, family = inputs.profile, inputs.speed, family_of(model.spec)
    is_users_own = request.teacher or request.custom_augment or request.custom_loss or model.has_trained
    if is_users_own or not (family.can_be_student() and model.spec.pretrained) or speed.left() < _MIN_SECONDS:
        return False
    if profile.is_sparse:
        return model.is_automatic
    labelled = total_pixels(profile.sizes)
    if not profile.validation_sizes or profile.unlabelled_pixels < labelled:
        return False
    stage = with_bounded_batch(inputs, stage_of(profile, family.recipe()))
    return speed.left() / speed.step(model.spec, stage) * stage.batch_pixels >= _MIN_EPOCHS * labelled


class _Hurried:
    """A Speed that keeps some seconds of the budget for other work."""

    def __init__(self, speed: Speed, kept: float) -> None:
        self._speed, self._kept = speed, kept

    def encode(self, spec: ModelSpec, height: int, width: int) -> float:
        return self._speed.encode(spec, height, width)

    def step(self, spec: ModelSpec, stage: Stage) -> float:
        return self._speed.step(spec, stage)

    def left(self) -> float:
        return self._speed.left() - self._kept


class Task(NamedTuple):
    """All that a plan is made from."""

    profile: Profile
    model: ModelChoice
    request: Request
    machine: Machine


def teachers_task(student: Task) -> Task:
    """It learns the classes alone, and never from the validation images, so that those stay held out for the student."""
    profile, _, request, machine = student
    profile = replace(profile, may_refit=False, unlabelled_pixels=0, has_objects=False)
    low, _ = useful_scales(profile, DEFAULT)
    scale = math.inf if profile.is_sparse else min(scale for scale in SCALES if scale >= _SCALE_FRACTION * low)
    model = ModelChoice(DEFAULT, pretrained_reason("DINOv2-small"), max_scale=scale)
    for_student = (1 - _TRAINING_FRACTION) * machine.speed.left()
    seconds = budget_seconds(request, profile)
    request = Request(
        seconds=seconds and seconds - for_student, steps=request.steps and math.ceil(_TRAINING_FRACTION * request.steps)
    )
    return Task(profile, model, request, replace(machine, speed=_Hurried(machine.speed, for_student), trial=None))


class Predicting(NamedTuple):
    """What a teacher has time for."""

    seconds: float
    blocks: int


def plan_predicting(inputs: PlannerInput, teacher: Plan) -> Predicting:
    profile, labelled = inputs.profile, total_pixels(inputs.profile.sizes)
    view = EncoderCost.timed(inputs, teacher.model).of_views(profile, teacher.model)
    pixel_seconds = view.encoding * view.covering / labelled
    block = min(labelled / len(profile.sizes), block_side(profile.bands) ** 2)
    wanted = _SLOWER_THAN_ENCODING * pixel_seconds * (labelled if profile.is_sparse else profile.unlabelled_pixels)
    most = _PREDICTING_FRACTION * inputs.speed.left()
    return Predicting(min(most, wanted), math.ceil(most / (pixel_seconds * block)))


def students_task(task: Task, predicting: Predicting) -> Task:
    """For the time that the teacher leaves, as if the student learned from the labels alone."""
    left = task.machine.speed.left()
    speed = _Hurried(task.machine.speed, _TRAINING_FRACTION * left + predicting.seconds)
    profile = task.profile if task.profile.is_sparse else replace(task.profile, unlabelled_pixels=0)
    return task._replace(profile=profile, machine=replace(task.machine, speed=speed))


def with_own_teacher(plan: Plan, teacher: Plan, predicting: Predicting, profile: Profile) -> Plan:
    pixels = "the unlabelled pixels" if profile.is_sparse else "the unlabelled images"
    reason = f"a DINOv2 model trains first, and then gives pseudo-labels to {pixels}"
    if plan.seconds:
        reason += f", in about {duration(_TRAINING_FRACTION * plan.seconds + predicting.seconds)} in all"
    plan = plan.replace(
        teacher=Teacher(plan=teacher, blocks=predicting.blocks),
        timing=plan.timing and plan.timing.replace(encoding=predicting.seconds),
        reasons=plan.reasons | {"teacher": f"{reason}."},
    )
    return plan if profile.is_sparse else _with_unlabelled_stage(plan)


def _with_unlabelled_stage(plan: Plan) -> Plan:
    """The student's one stage becomes two, so that validation can judge the second."""
    whole, *refit = plan.stages
    alone = whole.replace(steps=math.ceil(unlabelled.FIRST_STAGE_FRACTION * whole.steps), end_rate=0)
    taught = whole.replace(name=unlabelled.STAGE, steps=max(whole.steps - alone.steps, 1))
    later = [taught, *(stage.replace(name=unlabelled.STAGE + REFIT_SUFFIX) for stage in refit)]
    stages = (alone, *(stage.replace(unlabelled=_UNLABELLED_FRACTION) for stage in later))
    timing = plan.timing
    if timing:
        times = timing.stages[whole.name]
        seconds = {stage.name: stage.steps * times.steps / whole.steps for stage in stages}
        after = dict.fromkeys((alone.name, taught.name), times.after / 2)
        timing = timing.replace(
            stages={name: StageTimes(steps=steps, after=after.get(name, 0)) for name, steps in seconds.items()}
        )
    reason = "semi-supervised: the student adds the teacher's pseudo-labels. It is kept only if validation improves."
    return plan.replace(
        stages=stages,
        timing=timing,
        validation_tiles=max(plan.validation_tiles, _MIN_VALIDATION_TILES),
        reasons=plan.reasons | {unlabelled.STAGE: reason},
    )


def plan_of_teacher(plan: Plan) -> Plan:
    """With the settings that hold for the whole run, which `--set` may have changed."""
    assert plan.teacher is not None
    assert plan.teacher.plan is not None
    own = plan.teacher.plan
    augment = own.augment.replace(mirror=plan.augment.mirror, turn=plan.augment.turn)
    return own.replace(augment=augment, seed=plan.seed, precision=plan.precision, deterministic=plan.deterministic)
