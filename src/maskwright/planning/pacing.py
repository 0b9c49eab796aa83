"""Fixing a stage's length from its real speed, once it is under way and before its learning rate starts to decay.

Until then no step depends on the length. If the speed changes later, the decay turns towards a new end.
The plan records both, and so gives the same steps when it is run again.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from maskwright.planning.frozen_encoder import MIN_VIEWS
from maskwright.schema.plan import Plan, Stage, Timing
from maskwright.support.console import duration

_MIN_HOLD = 0.15
"""Of a stage's steps. A refit would have no hold, and so no time to measure its speed in."""
_MIN_PACED_STEPS = 8
"""A shorter stage is over before its speed is known."""
_MIN_TIMED_STEPS = 4
_SURE_FRACTION_OF_ENCODING = 0.25
"""Of the budget: what the planned views may always take."""
_ENDLESS = 10**9
_SECONDS_TO_SAVE = 1.0
_AIM = 0.99
"""Of the budget. A machine's speed drifts by a few percent either way."""
_TOLERATED_MISS = 0.015
"""Of the budget. A smaller miss is not worth a new segment."""
_CHECKS_IN_DECAY = 8
_CHECK_SPACING_IN_HOLD = 8
"""One part in this many of the steps that are done. At each check the processes wait for each other."""
_LENGTHS = ("steps", "warmup", "hold", "bends")
"""The fields of a stage that the clock sets."""
_NOTABLE_OVERRUN = 0.05
_MIN_NOTABLE_SECONDS = 2
_NOTABLE_WAIT = 0.15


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

    def has_encoded_enough(self, plan: Plan, views: int, seconds: float) -> bool:
        """A few images get a short time, which any delay would use up. None of them is dropped for that."""
        allowed = self.timing.encoding
        if views < plan.cached_views:
            allowed = max(allowed, _SURE_FRACTION_OF_ENCODING * self.budget)
        return views >= MIN_VIEWS and seconds > allowed

    def sets_length(self, stage: Stage) -> bool:
        keys = {"stages", *(f"stages.{stage.name}.{field}" for field in _LENGTHS)}
        return stage.name in self.timing.stages and stage.steps >= _MIN_PACED_STEPS and keys.isdisjoint(self.asked)

    def drops_refits(self, plan: Plan, elapsed: float) -> bool:
        """Once the time is up, they would take long to get ready, and then only a few steps."""
        refits = [stage for stage in plan.stages if stage.refit]
        return elapsed > self.budget and bool(refits) and all(map(self.sets_length, refits))

    def overrun(self, phases: Mapping[str, float], waited: float, *, compiled: bool) -> str | None:
        """A warning, if the `phases` up to the saved model took clearly too long. `waited` is their wait for a core."""
        total = sum(phases.values())
        if total - self.budget < max(_NOTABLE_OVERRUN * self.budget, _MIN_NOTABLE_SECONDS):
            return None
        if waited > _NOTABLE_WAIT * total:
            why = f"The machine is busy: this run waited {duration(waited)} for a free core. Run fewer things at once."
        elif compiled or any(key.endswith((*_LENGTHS, "views")) for key in self.asked):
            why = "With --compile, or with steps or views from --set, the clock does not cut training short."
        else:
            why = "Reading, planning, validation and the first steps of each stage cannot be cut short. Allow more --time."
        spent = ", ".join(f"{name} {duration(seconds)}" for name, seconds in phases.items())
        return f"that is {duration(total - self.budget)} over the budget of {duration(self.budget)} ({spent}). {why}"

    def fitted(self, stage: Stage, progress: Progress) -> Stage:
        """The planned `stage` with the steps that fit the time, and with the same learning rates for those that are done."""
        steps = progress.steps + int(self._seconds_left(stage, progress) / progress.step_seconds)
        hold_steps = max(progress.steps, stage.warmup_steps, round(_hold(stage) * steps))
        return _with_lengths(stage, max(steps, hold_steps + 1), hold_steps)

    def bent(self, stage: Stage, progress: Progress) -> Stage:
        """The decaying `stage` with another end, if the one that it has would miss the time."""
        steps = progress.steps + max(1, int(self._seconds_left(stage, progress) / progress.step_seconds))
        if abs(steps - stage.steps) * progress.step_seconds <= _TOLERATED_MISS * self.budget:
            return stage
        segments = stage.segments
        ends = [*(segment.start for segment in segments[1:]), progress.steps]
        fractions = tuple((end / steps, segment.length / steps) for end, segment in zip(ends, segments, strict=True))
        return _with_lengths(stage, steps, stage.hold_steps).replace(bends=fractions)

    def _seconds_left(self, stage: Stage, progress: Progress) -> float:
        """The stages that are still to come share a gain or a loss in proportion to their planned times."""
        names = list(self.timing.stages)
        own, *later = (self.timing.stages[name] for name in names[names.index(stage.name) :])
        to_validate = own.after * _fraction_of_decay_ahead(stage, progress)
        besides_steps = to_validate + sum(times.before + times.after for times in later) + _SECONDS_TO_SAVE
        for_steps = _AIM * self.budget - progress.elapsed + progress.seconds - besides_steps
        fraction = own.steps / (own.steps + sum(times.steps for times in later))
        return fraction * for_steps - progress.seconds


def open_ended(stage: Stage) -> Stage:
    """The stage as it runs until its length is fixed: it warms up as planned, and then holds its learning rate."""
    return _with_lengths(stage, _ENDLESS, _ENDLESS - 1)


def must_decay(fitted: Stage, progress: Progress) -> bool:
    """Whether the hold is over, so that the length can no longer change."""
    return progress.steps >= max(fitted.hold_steps, _MIN_TIMED_STEPS)


def next_check_in_hold(fitted: Stage, done: int) -> int:
    """The step after which the clock is read again. It is never past the hold."""
    return max(done + 1, min(done + done // _CHECK_SPACING_IN_HOLD, fitted.hold_steps))


def next_check_in_decay(stage: Stage, done: int) -> int:
    return done + max(_MIN_TIMED_STEPS, (stage.steps - stage.hold_steps) // _CHECKS_IN_DECAY)


def _fraction_of_decay_ahead(stage: Stage, progress: Progress) -> float:
    """All of it, while the length is open."""
    if stage.hold is None:
        return 1.0
    return min(1.0, (stage.steps - progress.steps) / (stage.steps - stage.hold_steps))


def _hold(stage: Stage) -> float:
    return max(stage.hold_steps / stage.steps, _MIN_HOLD)


def _with_lengths(stage: Stage, steps: int, hold_steps: int) -> Stage:
    return stage.replace(steps=steps, warmup=stage.warmup_steps / steps, hold=hold_steps / steps)
