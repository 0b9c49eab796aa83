"""Fitting a stage to its time: the width of a detail network, the batch, and the steps."""

from collections.abc import Mapping
from typing import NamedTuple

from maskwright.planning.draft import Given, Reasons
from maskwright.planning.machine import Speed
from maskwright.planning.refit import split_for_refit
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.support.console import duration

Widths = tuple[int, ...]

_BATCH_FACTOR_ABOVE_STEPS = {20_000: 2, 80_000: 4}
_LEAST_STEPS = 2


class TimedStages(NamedTuple):
    stages: list[Stage]
    reasons: Reasons

    def then(self, later: "TimedStages") -> "TimedStages":
        return TimedStages(self.stages + later.stages, self.reasons | later.reasons)


def widen_detail(
    given: Given, spec: ModelSpec, stage: Stage, seconds: float, widths_from_steps: Mapping[int, Widths]
) -> ModelSpec:
    """A larger detail network pays only when there are many steps to train it."""
    steps = seconds / given.speed.step(spec, stage)
    affordable = [widths for least, widths in widths_from_steps.items() if steps >= least]
    if affordable and "detail" not in given.fixed:
        spec = spec.replace(detail=affordable[-1])
    return spec


def grow_batch(speed: Speed, spec: ModelSpec, stage: Stage, seconds: float) -> Stage:
    """Past some ten thousand steps, larger batches use the time better, above all on a GPU."""
    steps = seconds / speed.step(spec, stage)
    factor = max((factor for least, factor in _BATCH_FACTOR_ABOVE_STEPS.items() if steps > least), default=1)
    return stage.replace(batch=stage.batch * factor)


def fill_time(speed: Speed, spec: ModelSpec, stage: Stage, seconds: float, why: str, *, refit: bool) -> TimedStages:
    """The stage with the steps that fit. With `refit`, its last steps are a stage of their own."""
    least = _LEAST_STEPS + 1 if refit else _LEAST_STEPS
    steps = max(least, int(seconds / speed.step(spec, stage)))
    stage = stage.replace(steps=steps)
    reason = f"about {duration(max(seconds, 1))}: {why}"
    return TimedStages(split_for_refit(stage) if refit else [stage], {stage.name: reason})


def crops_reason(stage: Stage) -> str:
    return f"it learns from random squares of {stage.crop} pixels, {stage.batch} at a time."
