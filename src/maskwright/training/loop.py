"""The training loop. All that it needs in order to go on is in its last checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from maskwright import kit
from maskwright.errors import count
from maskwright.models.segmenter import Segmenter
from maskwright.planning import unlabelled
from maskwright.planning.pacing import open_ended
from maskwright.planning.planner import without_refits
from maskwright.schema.plan import Plan, Stage
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.sample import class_pixels
from maskwright.support.console import command_line, progress, say
from maskwright.support.signals import StopRequest, handling, stop_error
from maskwright.training.batch import Batch
from maskwright.training.checkpoints import TrainingState
from maskwright.training.distributed.process_group import is_out_of_memory
from maskwright.training.feeds import Feeds
from maskwright.training.interruptions import StopVote, diverged, naming_unrepeatable, out_of_memory
from maskwright.training.options import Options
from maskwright.training.profiling import Profiler
from maskwright.training.schedule import Pacer, StageSchedule
from maskwright.training.step import Objective, make_objective, make_steps, micro_batch_size, micro_batches
from maskwright.training.validation import Validator

_CLEAR_LEAD = 0.02
_TRUSTED_TILES = 8
"""A smaller lead in the score, or one on fewer tiles, is noise."""


class _ReadyStage(NamedTuple):
    start: int
    steps: kit.Steps
    batches: Iterator[list[Batch]]
    """Each step's micro-batches, from the step `start` on."""


class _Log(NamedTuple):
    logger: kit.Logger
    monitor: kit.SystemMonitor
    score_key: str

    def write(self, step: int, loss: float, lr: float, score: float | None) -> None:
        values = {"loss": loss, "rate": lr}
        if score is not None:
            values[self.score_key] = score
        self.logger.log(step, {**values, **self.monitor.latest})


class Loop:
    """Goes on from the run's last checkpoint, if it has one. Every process must build it, and call `train`."""

    def __init__(
        self, run: Run, plan: Plan, model: Segmenter, feeds: Feeds, options: Options, pacer: Pacer | None = None
    ) -> None:
        """With a `pacer`, the lengths of the plan are fitted to the clock, and `plan` follows them."""
        self.run = run
        self.plan = plan
        self.model = model
        self.feeds = feeds
        self.options = options
        self.state = TrainingState(run, plan, model)
        self.state.restore()
        self._pacer = pacer
        self._validator = Validator(run, plan, model, feeds)

    def train(self, logger: kit.Logger) -> None:
        """Train to the end of the plan, and save the model."""
        with kit.SystemMonitor(self.model.device) as monitor:
            log = _Log(logger, monitor, self._validator.key)
            self._pace_views()
            start = 0
            for index, stage in enumerate(self.plan.stages):
                if self.state.step < start + stage.steps:
                    with self._explaining_failures(stage):
                        self._train_stage(stage, self.state.step - start, log)
                end = start + self.plan.stages[index].steps
                if stage.unlabelled and not stage.refit and self.state.step == end:
                    self._judge_unlabelled(start)
                if stage.name == self.plan.last_before_refit.name and self.state.step == end:
                    self._prefer_best(stage, start)
                    if self._drops_refits():
                        break
                    if end < self.plan.steps:
                        self._save_model(self.run.held_out_model)
                start = end
        self._save_model(self.run.model)

    def _pace_views(self) -> None:
        """Encode for the time that was planned, however many views that makes."""
        pacer = self._pacer
        if pacer is None or not pacer.pace.sets_views(self.plan) or self.plan.stages[0].is_end_to_end:
            return
        pace, started = pacer.pace, pacer.elapsed()
        with self._explaining_failures(self.plan.stages[0]):
            views = self.feeds.encode_until(
                lambda done: pace.has_encoded_enough(self.plan, done, pacer.elapsed() - started), pace.timing.most_views
            )
        say(f"Cached the frozen encoder's features of {count(views, 'crop')}.", verbose=True)
        self._record(self.plan.replace(cached_views=views))

    def _drops_refits(self) -> bool:
        pacer = self._pacer
        if pacer is None or not kit.gather(pacer.pace.drops_refits(self.plan, pacer.elapsed()))[0]:
            return False
        say("The time is up, so there is no refit on the validation data.")
        plan = without_refits(self.plan)
        self._record(plan.replace(reasons=plan.reasons | {"refit": "left out, as the time was up."}))
        return True

    def _record(self, plan: Plan) -> None:
        self.plan = plan
        self.state.record(plan)

    def _train_stage(self, stage: Stage, start: int, log: _Log) -> None:
        """From the stage's step `start` on."""
        pacer = self._pacer if self._pacer and self._pacer.pace.sets_length(stage) else None
        with ExitStack() as stack:
            profiler = stack.enter_context(Profiler(self.model.device, enabled=self.options.profile))
            with profiler.setup:
                fed = stage.replace(unlabelled=0) if self.state.drops_unlabelled else stage
                batches = self.feeds.batches(open_ended(fed) if pacer else fed, start)
                ready = self._set_up(stage, start, stack.enter_context(closing(batches)))
            profiler.watch(ready.steps)
            if not self.state.step:
                self.state.save()
            signal = self._take_steps(ready, StageSchedule(stage, self._validations(stage), pacer), profiler, log)
            profiler.tell(stage.name)
            if signal:
                say(f"Saved at step {self.state.step:,}. To resume: {command_line('resume', self.run.to_resume)}")
                raise stop_error(signal)

    def _set_up(self, stage: Stage, start: int, batches: Iterator[Batch]) -> _ReadyStage:
        if self.state.keeps_encoder:
            stage = stage.replace(encoder_rate=0.0)
        first = next(batches)
        objective = self._objective(stage)
        asked = self.options.micro_batch
        most = micro_batch_size(self.model, stage, objective, self.plan.precision, first, asked=asked)
        if asked is None and most and most < len(first):
            say(f"GPU memory fits micro-batches of {most} of {len(first)} crops, so gradients are accumulated.")
        compile, graph = self.options.compile, self.options.allows_graphs
        steps = make_steps(self.model, stage, objective, self.plan.precision, compile=compile, graph=graph)
        self.state.begin_stage(steps, resumed=start > 0)
        least = self.model.family.least_batch(stage)
        split = (micro_batches(batch, most, least) for batch in chain([first], batches))
        return _ReadyStage(start, steps, split)

    def _take_steps(self, ready: _ReadyStage, schedule: StageSchedule, profiler: Profiler, log: _Log) -> int:
        """Gives the number of the signal that any process got, or 0. It ends the stage early, with a checkpoint."""
        start, steps, batches = ready
        assert steps.optimizer is not None
        state = self.state
        stop_request = StopRequest()
        vote = StopVote(stop_request)
        note = ""
        title = schedule.stage.name.capitalize()
        with handling(stop_request), progress(title, schedule.stage.steps, done=start) as advance:
            for done, batch_parts in enumerate(profiler.timed(batches), start + 1):
                lr = schedule.lr(done - 1)
                kit.set_rate(steps.optimizer, lr)
                with profiler.step:
                    result = steps.train(*batch_parts)
                state.loss.update(result.loss, result.weight)
                state.step += 1
                is_just_fixed = schedule.after_step()

                score = None
                if schedule.validates(done):
                    with profiler.validation:
                        score = self._validate(schedule.stage)
                    schedule.after_validation()
                is_last = done == schedule.stage.steps
                if is_last or score is not None or schedule.logs(done):
                    loss = state.mean_loss()
                    state.loss.reset()
                    log.write(state.step, loss, lr, score)
                    note = f"loss {loss:.3f}  {self._validator.latest}".rstrip()
                stopping = vote.after_step()
                is_milestone = is_last or is_just_fixed or score is not None
                if stopping or is_milestone or state.step % self.plan.checkpoint_every == 0:
                    with profiler.saving:
                        self._checkpoint(schedule.stage, score)
                if stopping or is_last:
                    break
                advance(note, total=schedule.stage.steps)
        return vote.now()

    def _checkpoint(self, stage: Stage, score: float | None) -> None:
        """The stored plan must give the steps that the checkpoint has taken."""
        if stage not in self.plan.stages:
            self._record(self.plan.with_stage(stage))
        self.state.save(score)

    def _objective(self, stage: Stage) -> Objective:
        return make_objective(
            self.model.target,
            stage,
            class_pixels(self.feeds.samples(stage)),
            self.model.device,
            custom=self.options.loss if stage.takes_custom_loss else None,
            teacher_weight=self.plan.teacher.weight if self.plan.teacher else 0.0,
        )

    def _validations(self, stage: Stage) -> int:
        """The plan's number in the last stage before any refit, and one in each earlier stage.

        Unlabelled images are judged by the end of their stage alone.
        """
        if stage.refit or not self.feeds.validation_tiles:
            return 0
        is_watched = stage.name == self.plan.last_before_refit.name and not stage.unlabelled
        return self.plan.validations if is_watched else min(1, self.plan.validations)

    def _validate(self, stage: Stage) -> float | None:
        self.state.mean_loss()  # A loss that is not finite is the first cause.
        try:
            score = self._validator.score(stage)
        except FloatingPointError:
            raise diverged("The model's output", self.run, self.state.step) from None
        tiles = count(len(self.feeds.validation_tiles), "tile")
        say(f"Step {self.state.step:,}: {self._validator.latest} on {tiles}.")
        self.state.score = score
        return score

    def _judge_unlabelled(self, start: int) -> None:
        """Unless their stage, which began at the step `start`, has validated best, all that it learned is undone."""
        self.state.drops_unlabelled = self.state.best_score is None or self.state.best_step() <= start
        if self.state.drops_unlabelled and self.state.best_score is not None:
            self.state.load_best_weights()
            self.state.score = self.state.best_score
        outcome = unlabelled.UNDONE if self.state.drops_unlabelled else unlabelled.KEPT
        say(outcome)
        self._record(self.plan.replace(reasons=self.plan.reasons | {unlabelled.STAGE: outcome}))

    def _prefer_best(self, stage: Stage, start: int) -> None:
        """The last weights are kept unless earlier ones lead clearly. Fine-tuning an encoder keeps only its best."""
        best, last = self.state.best_score, self.state.score
        if best is None or last is None:
            return
        tunes_encoder = start > 0 and self.model.family.recomputes_tokens(stage)
        is_clear = len(self.feeds.validation_tiles) >= _TRUSTED_TILES and best > last + _CLEAR_LEAD
        is_from_before_tuning = tunes_encoder and self.state.best_step() <= start
        if is_clear or is_from_before_tuning or (tunes_encoder and best > last):
            step = self.state.load_best_weights()
            say(f"Keeping the weights of step {step}, which had the best validation {self._validator.criterion}.")
        if is_from_before_tuning:
            self.state.keeps_encoder = True
            say("Fine-tuning did not improve the validation score, so the encoder stays frozen.")

    def _save_model(self, folder: Path) -> None:
        if not kit.on_first(lambda: is_saved(folder)):
            self._validator.complete_model()
            kit.on_first(lambda: self.model.save(folder))

    @contextmanager
    def _explaining_failures(self, stage: Stage) -> Iterator[None]:
        try:
            with naming_unrepeatable():
                yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                micro_batch = self.options.micro_batch
                raise out_of_memory(self.run, self.state.step, stage, self.model.family, micro_batch) from None
            raise
