"""Fitting a stage to its time: the width of a detail network, the batch, and the steps."""

from collections.abc import Mapping
from typing import NamedTuple

from maskwright.planning.draft import Given, Reasons
from maskwright.planning.machine import Speed
from maskwright.planning.memory import fits_memory, with_bounded_batch
from maskwright.planning.recipes import with_wide_crops
from maskwright.planning.refit import split_for_refit
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.support.console import duration

Widths = tuple[int, ...]

_MANY_STEPS = 20_000
_NEARLY_FREE = 1.25
"""A step of twice the batch takes less than this many times as long."""
_MOST_DOUBLINGS_ON_CPU = 2
_MOST_DOUBLINGS_ON_GPU = 3
_LEAST_STEPS = 2


class TimedStages(NamedTuple):
    stages: list[Stage]
    reasons: Reasons

    def then(self, later: "TimedStages") -> "TimedStages":
        return TimedStages(self.stages + later.stages, self.reasons | later.reasons)


def grow_detail(
    given: Given,
    spec: ModelSpec,
    stage: Stage,
    seconds: float,
    widths_from_steps: Mapping[int, Widths],
    wide_crops_from_steps: int,
) -> tuple[ModelSpec, Stage]:
    """A larger detail network, and more context for it, pay only when there are many steps to train it."""
    steps = seconds / given.speed.step(spec, stage)
    affordable = [widths for least, widths in widths_from_steps.items() if steps >= least]
    if affordable and "detail" not in given.fixed:
        spec = spec.replace(detail=affordable[-1])
    if steps >= wide_crops_from_steps:
        stage = with_bounded_batch(given, with_wide_crops(given.profile, stage))
    return spec, stage


def grow_batch(given: Given, spec: ModelSpec, stage: Stage, seconds: float) -> Stage:
    """Each GPU gets a whole batch. That is doubled while it leaves many steps, or while a GPU would else wait for Python."""
    speed = given.speed
    stage = stage.replace(batch=stage.batch * max(given.gpus, 1))
    for _ in range(_MOST_DOUBLINGS_ON_GPU if given.gpus else _MOST_DOUBLINGS_ON_CPU):
        doubled = stage.replace(batch=2 * stage.batch)
        step_seconds = speed.step(spec, stage)
        has_many_steps = seconds / step_seconds > _MANY_STEPS
        if not fits_memory(given, doubled):
            break
        if not has_many_steps and not (given.gpus and speed.step(spec, doubled) < _NEARLY_FREE * step_seconds):
            break
        stage = doubled
    return stage


def fill_time(speed: Speed, spec: ModelSpec, stage: Stage, seconds: float, why: str, *, refit: bool) -> TimedStages:
    """The stage with the steps that fit. With `refit`, its last steps are a stage of their own."""
    least = _LEAST_STEPS + 1 if refit else _LEAST_STEPS
    steps = max(least, int(seconds / speed.step(spec, stage)))
    stage = stage.replace(steps=steps)
    reason = f"about {duration(max(seconds, 1))}: {why}"
    return TimedStages(split_for_refit(stage) if refit else [stage], {stage.name: reason})


def crops_reason(stage: Stage) -> str:
    return f"it learns from random squares of {stage.crop} pixels, {stage.batch} at a time."
