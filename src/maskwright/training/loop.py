"""The training loop. All that it needs in order to go on is in its last checkpoint."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskwright import kit
from maskwright.errors import count
from maskwright.models.segmenter import Segmenter
from maskwright.runs.folder import Run
from maskwright.sampling.batch import Batch
from maskwright.schema.plan import Plan, Stage
from maskwright.support.console import progress, say
from maskwright.support.memory import is_out_of_memory
from maskwright.support.signals import StopRequest, handling, stop_error
from maskwright.training.failures import diverged, is_nondeterministic, not_repeatable, out_of_memory
from maskwright.training.feeds import Feeds
from maskwright.training.losses import Objective, custom_objective, default_objective, with_distillation
from maskwright.training.micro_batches import fit_micro_batch, micro_batches
from maskwright.training.optimizers import make_schedule
from maskwright.training.options import Options
from maskwright.training.profiling import Profiler
from maskwright.training.stage import make_steps
from maskwright.training.state import TrainingState
from maskwright.training.validation import validate

_LOGS_PER_STAGE = 50
_MOST_STEPS_BETWEEN_LOGS = 200
_CLEAR_LEAD = 0.02
_TRUSTED_TILES = 8
"""A smaller lead in mIoU, or one on fewer tiles, is noise."""


class _ReadyStage(NamedTuple):
    stage: Stage
    start: int
    steps: kit.Steps
    batches: Iterator[list[Batch]]
    """Each step's micro-batches, from the step `start` on."""


class _Log(NamedTuple):
    logger: kit.Logger
    monitor: kit.SystemMonitor

    def write(self, step: int, loss: float, lr: float, score: float | None) -> None:
        values = {"loss": loss, "rate": lr}
        if score is not None:
            values["val_miou"] = score
        self.logger.log(step, {**values, **self.monitor.latest})


class Loop:
    """Goes on from the run's last checkpoint, if it has one. Every process must build it, and call `train`."""

    def __init__(self, run: Run, plan: Plan, model: Segmenter, feeds: Feeds, options: Options) -> None:
        self.run = run
        self.plan = plan
        self.model = model
        self.feeds = feeds
        self.options = options
        self.state = TrainingState(run, plan, model)
        self.state.restore()
        self._last_before_refit = [stage for stage in plan.stages if not stage.refit][-1]

    def train(self, logger: kit.Logger) -> None:
        """Train to the end of the plan, and save the model."""
        end = 0
        with kit.SystemMonitor(self.model.device) as monitor:
            log = _Log(logger, monitor)
            for stage in self.plan.stages:
                start, end = end, end + stage.steps
                if self.state.step < end:
                    with self._explaining_failures(stage):
                        self._train_stage(stage, self.state.step - start, log)
                if stage == self._last_before_refit and self.state.step == end:
                    self._prefer_best()
                    if stage != self.plan.stages[-1]:
                        self._save_model(self.run.held_out_model)
        self._save_model(self.run.model)

    def _train_stage(self, stage: Stage, start: int, log: _Log) -> None:
        """From the stage's step `start` on."""
        with ExitStack() as stack:
            profiler = stack.enter_context(Profiler(self.model.device, enabled=self.options.profile))
            with profiler.setup:
                batches = stack.enter_context(closing(self.feeds.batches(stage, start)))
                ready = self._set_up(stage, start, batches)
            profiler.watch(ready.steps)
            if not self.state.step:
                self.state.save()
            signal = self._take_steps(ready, profiler, log)
            profiler.tell(stage.name)
            if signal:
                say(f"Saved at step {self.state.step:,}. To go on: maskwright resume {self.run.folder}")
                raise stop_error(signal)

    def _set_up(self, stage: Stage, start: int, batches: Iterator[Batch]) -> _ReadyStage:
        first = next(batches)
        objective = self._objective(stage)
        most = None if stage.kind == "head" else self.options.micro_batch
        if most is None and self.model.device.type == "cuda":
            most = fit_micro_batch(self.model, stage, objective, self.plan.precision, first)
            if most < len(first):
                say(f"The GPU's memory holds {most} of {len(first)} crops at once, so gradients are accumulated.")
        steps = make_steps(self.model, stage, objective, self.plan.precision, compile=self.options.compile)
        self.state.begin_stage(steps, resumed=start > 0)
        least = self.model.family.least_batch(stage)
        split = (micro_batches(batch, most, least) for batch in chain([first], batches))
        return _ReadyStage(stage, start, steps, split)

    def _take_steps(self, ready: _ReadyStage, profiler: Profiler, log: _Log) -> int:
        """Gives the number of the signal that any process got, or 0. It ends the stage early, with a checkpoint."""
        stage, start, steps, batches = ready
        assert steps.optimizer is not None
        state = self.state
        schedule = make_schedule(stage)
        validated_steps = self._validated_steps(stage)
        log_every = max(1, min(stage.steps // _LOGS_PER_STAGE, _MOST_STEPS_BETWEEN_LOGS))
        stop_request = StopRequest()
        note = ""
        with handling(stop_request), progress(stage.name.capitalize(), stage.steps, done=start) as advance:
            for done, batch_parts in enumerate(profiler.timed(batches), start + 1):
                lr = schedule(done - 1)
                kit.set_rate(steps.optimizer, lr)
                with profiler.step:
                    result = steps.train(*batch_parts)
                state.loss.update(result.loss, result.weight)
                state.step += 1

                score = None
                if done in validated_steps:
                    with profiler.validation:
                        score = self._validate(stage)
                is_milestone = done == stage.steps or score is not None
                if is_milestone or done % log_every == 0:
                    loss = state.mean_loss()
                    state.loss.reset()
                    log.write(state.step, loss, lr, score)
                    note = f"loss {loss:.3f}"
                stopping = max(kit.gather(stop_request.number))
                if stopping or is_milestone or state.step % self.plan.checkpoint_every == 0:
                    with profiler.saving:
                        state.save(score)
                if stopping:
                    break
                advance(note)
        return max(kit.gather(stop_request.number))

    def _objective(self, stage: Stage) -> Objective:
        """A token head keeps its own loss, since a user's expects maps."""
        if self.options.loss and stage.kind != "head":
            objective = custom_objective(self.options.loss)
        else:
            class_pixels = np.sum([sample.pixels for sample in self.feeds.samples(stage)], axis=0)
            objective = default_objective(stage, class_pixels, self.model.device)
        return with_distillation(objective, self.plan.teacher.weight) if self.plan.teacher else objective

    def _validated_steps(self, stage: Stage) -> set[int]:
        """Evenly spread over the last stage before any refit, and at the end of each earlier one."""
        if stage.refit or not self.feeds.validation_tiles:
            return set()
        times = self.plan.validations if stage == self._last_before_refit else min(1, self.plan.validations)
        return {math.ceil(stage.steps * number / times) for number in range(1, times + 1)}

    def _validate(self, stage: Stage) -> float | None:
        self.state.mean_loss()  # A loss that is not finite is the first cause.
        try:
            score = validate(self.model, self.feeds, stage, self.plan.precision)
        except FloatingPointError:
            raise diverged("The model's output", self.run, self.state.step) from None
        tiles = count(len(self.feeds.validation_tiles), "validation tile")
        say(f"Step {self.state.step}: mIoU {100 * (score or 0):.1f} on {tiles}.")
        self.state.score = score
        return score

    def _prefer_best(self) -> None:
        """The last weights are kept unless earlier ones lead clearly."""
        best, last = self.state.best_score, self.state.score
        if best is None or last is None or len(self.feeds.validation_tiles) < _TRUSTED_TILES:
            return
        if best > last + _CLEAR_LEAD:
            step = self.state.load_best_weights()
            say(f"Keeping the weights of step {step}, which validated better than the last.")

    def _save_model(self, folder: Path) -> None:
        if not kit.on_first(folder.exists):
            kit.on_first(lambda: self.model.save(folder))

    @contextmanager
    def _explaining_failures(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_nondeterministic(error):
                raise not_repeatable(error) from None
            if is_out_of_memory(error):
                micro_batch = self.options.micro_batch
                raise out_of_memory(self.run, self.state.step, stage, self.model.family, micro_batch) from None
            raise
