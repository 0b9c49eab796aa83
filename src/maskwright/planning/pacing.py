"""Fixing a stage's length from its real speed, once it is under way and before its learning rate starts to fall.

Until then no step depends on the length. So the plan that records the decision gives the same steps when it is run again.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from maskwright.schema.plan import Plan, Stage, Timing

_LEAST_HOLD = 0.15
"""Of a stage's steps. A refit would have no hold, and so no time to measure its speed in."""
_LEAST_PACED_STEPS = 8
"""A shorter stage is over before its speed is known."""
_LEAST_TIMED_STEPS = 4
_ENDLESS = 10**9
_SECONDS_TO_SAVE = 1.0
_AIM = 0.99
"""Of the budget. A machine's speed drifts by a few percent either way."""


class Progress(NamedTuple):
    """Of the stage that is running."""

    steps: int
    seconds: float
    """That those steps took."""
    step_seconds: float
    """That a step takes now."""
    elapsed: float
    """Of the whole budget."""


@dataclass(frozen=True)
class Pace:
    """Which lengths of a fresh plan the clock may still change, and to what."""

    budget: float
    timing: Timing
    asked: Collection[str]
    """The keys of the plan that the user has set."""

    def sets_views(self, plan: Plan) -> bool:
        return plan.cached_views > 0 and self.timing.most_views > 0 and "cached_views" not in self.asked

    def sets_length(self, stage: Stage) -> bool:
        keys = {"stages", *(f"stages.{stage.name}.{field}" for field in ("steps", "warmup", "hold"))}
        return stage.name in self.timing.stages and stage.steps >= _LEAST_PACED_STEPS and keys.isdisjoint(self.asked)

    def fitted(self, stage: Stage, progress: Progress) -> Stage:
        """The planned `stage` with the steps that fit the time, and with the same rates for those that are done."""
        steps = progress.steps + int(self._seconds_left(stage, progress) / progress.step_seconds)
        hold_steps = max(progress.steps, stage.warmup_steps, round(_hold(stage) * steps))
        return _with_lengths(stage, max(steps, hold_steps + 1), hold_steps)

    def _seconds_left(self, stage: Stage, progress: Progress) -> float:
        """The stages that are still to come share a gain or a loss in proportion to their planned times."""
        names = list(self.timing.stages)
        own, *later = (self.timing.stages[name] for name in names[names.index(stage.name) :])
        besides_steps = own.after + sum(times.before + times.after for times in later) + _SECONDS_TO_SAVE
        for_steps = _AIM * self.budget - progress.elapsed + progress.seconds - besides_steps
        share = own.steps / (own.steps + sum(times.steps for times in later))
        return share * for_steps - progress.seconds


def open_ended(stage: Stage) -> Stage:
    """The stage as it runs until its length is fixed: it warms up as planned, and then holds its rate."""
    return _with_lengths(stage, _ENDLESS, _ENDLESS - 1)


def must_fall(fitted: Stage, progress: Progress) -> bool:
    """Whether the hold is over, so that the length can no longer change."""
    return progress.steps >= max(fitted.hold_steps, _LEAST_TIMED_STEPS)


def _hold(stage: Stage) -> float:
    return max(stage.hold_steps / stage.steps, _LEAST_HOLD)


def _with_lengths(stage: Stage, steps: int, hold_steps: int) -> Stage:
    return stage.replace(steps=steps, warmup=stage.warmup_steps / steps, hold=hold_steps / steps)
