"""The schedule of one stage: each step's learning rate, when it is logged and validated, and where it ends."""

import math
from array import array
from collections.abc import Callable
from statistics import fmean
from time import perf_counter
from typing import NamedTuple

from maskwright import kit
from maskwright.planning.pacing import Pace, Progress, must_decay, next_check_in_decay, next_check_in_hold, open_ended
from maskwright.schema.plan import MAX_BENDS, DecaySegment, Stage
from maskwright.support.console import say

_LOGS_PER_STAGE = 50
_MAX_STEPS_BETWEEN_LOGS = 200
_Schedule = Callable[[int], float]


def make_schedule(stage: Stage) -> _Schedule:
    """From a step to its learning rate: a short warm-up, a constant part, and a piecewise linear decay."""
    end = stage.rate * stage.end_rate
    first, *later = stage.segments
    lr = _decay(stage.rate, first, end)
    for segment in later:
        lr = _joined(lr, segment.start, _decay(lr(segment.start), segment, end))
    return kit.warmup(lr, stage.warmup_steps)


def _decay(start: float, segment: DecaySegment, end: float) -> _Schedule:
    decay = kit.polynomial(start, segment.length - segment.start, power=1, end=end)
    return lambda step: decay(step - segment.start)


def _joined(before: _Schedule, switch: int, after: _Schedule) -> _Schedule:
    return lambda step: before(step) if step < switch else after(step)


class Pacer(NamedTuple):
    pace: Pace
    elapsed: Callable[[], float]
    """Of the budget, now."""


class StageSchedule:
    """With a `pacer`, the steps are timed from now on, and the length of `stage` follows the clock."""

    def __init__(self, planned: Stage, validations: int, pacer: Pacer | None) -> None:
        self.stage = planned
        self.lr = make_schedule(open_ended(planned) if pacer else planned)
        self._planned = planned
        self._validations = validations
        self._pacer = pacer
        self._is_open = pacer is not None
        self._next_check = 1
        self._last_check = 0
        self._seconds = array("d")
        self._step_started = perf_counter()

    def after_step(self) -> bool:
        """Whether this step has set the length. Every process must call, and all follow the first one's clock."""
        if self._pacer is None:
            return False
        now = perf_counter()
        self._seconds.append(now - self._step_started)
        self._step_started = now
        # A machine that has become busy must not wait for the next check. Several processes must, to stay in step.
        is_overdue = kit.world_size() == 1 and self._pacer.elapsed() > self._pacer.pace.budget
        if len(self._seconds) < self._next_check and not is_overdue:
            return False
        is_set = self._fit_length(self._pacer) if self._is_open else self._correct_decay(self._pacer)
        self._last_check = len(self._seconds)
        if is_set:
            self.lr = make_schedule(self.stage)
        return is_set

    def after_validation(self) -> None:
        """Its time is no step's."""
        self._step_started = perf_counter()

    def _fit_length(self, pacer: Pacer) -> bool:
        # The first steps are slow, and the machine may have been busy.
        progress = self._progress(pacer, since=len(self._seconds) // 2)
        self.stage = pacer.pace.fitted(self._planned, progress)
        if not must_decay(self.stage, progress):
            self._next_check = next_check_in_hold(self.stage, progress.steps)
            return False
        self._is_open = False
        self._next_check = next_check_in_decay(self.stage, progress.steps)
        say(f"Stage {self.stage.name}: {self.stage.steps:,} steps fit the budget at the measured speed.", verbose=True)
        return True

    def _correct_decay(self, pacer: Pacer) -> bool:
        before = self.stage
        if len(self._seconds) >= before.steps or len(before.bends) == MAX_BENDS:
            return False
        progress = self._progress(pacer, since=self._last_check)
        self.stage = pacer.pace.bent(before, progress)
        self._next_check = next_check_in_decay(self.stage, progress.steps)
        return self.stage != before

    def _progress(self, pacer: Pacer, *, since: int) -> Progress:
        seconds = self._seconds
        return kit.gather(Progress(len(seconds), sum(seconds), fmean(seconds[since:]), pacer.elapsed()))[0]

    def logs(self, done: int) -> bool:
        every = min(self.stage.steps // _LOGS_PER_STAGE, _MAX_STEPS_BETWEEN_LOGS)
        return done % max(every, 1) == 0

    def validates(self, done: int) -> bool:
        """Evenly spread, with the last at the end. Where the clock sets the constant part, all come after it."""
        if self._is_open:
            return False
        first = 0 if self.stage.hold is None else self.stage.hold_steps
        begun = [segment for segment in self.stage.segments if segment.start <= done] or self.stage.segments[:1]
        span, times = begun[-1].length - first, self._validations
        return any(done == first + math.ceil(span * number / times) for number in range(1, times + 1))
