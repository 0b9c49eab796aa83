"""Plans for a student: which model, how the time is shared with the teacher, and what the teacher adds."""

from typing import NamedTuple

from maskwright.errors import MaskwrightError, count
from maskwright.models.families import family_of
from maskwright.models.presets import find_preset
from maskwright.schema.card import Card
from maskwright.schema.plan import Plan, Teacher
from maskwright.schema.request import AUTO, Request

DEFAULT_TIME = "10m"
_TEACHER_SHARE = 0.12
"""Of the time, for the teacher's predictions. On labelled images they add only a little to the labels."""
_TEACHER_SHARE_WITH_UNLABELLED = 0.35
_SLOWER_WITH_TEACHER = 1.1
"""A step takes this much longer with the teacher's target than the probe finds without it."""


class Coverage(NamedTuple):
    """How many blocks of images the teacher has predicted, of how many. Unlabelled ones come first."""

    predicted: int
    unlabelled: int
    labelled: int


def choose_student(model: str, teacher: Card) -> str:
    """The student's `--model`. A teacher that needed no download gets a student that needs none."""
    if model == AUTO:
        return "compact" if teacher.model.pretrained else "tiny"
    if not family_of(find_preset(model)).can_be_student():
        raise MaskwrightError(f"--model {model} is no convolutional model. Choose compact, tiny or one such as fpn.")
    return model


def teacher_seconds(request: Request, *, has_unlabelled: bool) -> float:
    """How long the teacher may predict. With a budget in steps, that has no limit."""
    if request.seconds is None:
        return float("inf")
    return (_TEACHER_SHARE_WITH_UNLABELLED if has_unlabelled else _TEACHER_SHARE) * request.seconds


def student_request(request: Request, spent: float) -> Request:
    """What to plan the student's steps for, as if it had no teacher, when `spent` seconds are gone."""
    alone = Request(model=request.model, steps=request.steps)
    if request.seconds is None:
        return alone
    left = max(request.seconds - spent, 0)
    return alone.replace(seconds=spent + left / _SLOWER_WITH_TEACHER)


def with_teacher(plan: Plan, request: Request, teacher: Card, coverage: Coverage) -> Plan:
    """The plan of a student alone, made into that of the distillation which `request` asks for."""
    reasons = plan.reasons | {
        "model": f"{request.model}, a small and fast network.",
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
    unlabelled = min(coverage.predicted, coverage.unlabelled)
    labelled = coverage.predicted - unlabelled
    return (
        f"predicts {unlabelled:,} of {count(coverage.unlabelled, 'unlabelled block')} of images and {labelled:,} of "
        f"{coverage.labelled:,} labelled ones, as far as time and memory allow."
    )
