"""The course of one stage: each step's learning rate, when it is logged and validated, and where it ends."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from maskwright import kit
from maskwright.planning.pacing import Pace, Progress, must_fall, open_ended
from maskwright.schema.plan import Stage
from maskwright.support.console import say
from maskwright.training.optimizers import make_schedule

_LOGS_PER_STAGE = 50
_MOST_STEPS_BETWEEN_LOGS = 200


class Pacer(NamedTuple):
    pace: Pace
    elapsed: Callable[[], float]
    """Of the budget, now."""


class Course:
    """With a `pacer`, the steps are timed from now on, and `stage` follows the clock until its length is fixed."""

    def __init__(self, planned: Stage, validations: int, pacer: Pacer | None) -> None:
        self.stage = planned
        self.lr = make_schedule(open_ended(planned) if pacer else planned)
        self._planned = planned
        self._validations = validations
        self._pacer = pacer
        self._times = [perf_counter()]

    def after_step(self) -> bool:
        """Whether this step has fixed the length. Every process must call, and all follow the first one's clock."""
        if self._pacer is None:
            return False
        progress = kit.gather(self._progress(self._pacer))[0]
        self.stage = self._pacer.pace.fitted(self._planned, progress)
        if not must_fall(self.stage, progress):
            return False
        self._pacer = None
        self.lr = make_schedule(self.stage)
        say(f"At its real speed, the stage {self.stage.name} has time for {self.stage.steps:,} steps.")
        return True

    def _progress(self, pacer: Pacer) -> Progress:
        times = self._times
        times.append(perf_counter())
        steps = len(times) - 1
        recent = math.ceil(steps / 2)  # The first steps are slow, and the machine may have been busy.
        step_seconds = (times[-1] - times[-1 - recent]) / recent
        return Progress(steps, times[-1] - times[0], step_seconds, pacer.elapsed())

    def logs(self, done: int) -> bool:
        every = min(self.stage.steps // _LOGS_PER_STAGE, _MOST_STEPS_BETWEEN_LOGS)
        return done % max(every, 1) == 0

    def validates(self, done: int) -> bool:
        """Evenly spread, with the last at the end. Where the clock sets the hold, all come after it."""
        if self._pacer:
            return False
        first = 0 if self.stage.hold is None else self.stage.hold_steps
        span, times = self.stage.steps - first, self._validations
        return any(done == first + math.ceil(span * number / times) for number in range(1, times + 1))
