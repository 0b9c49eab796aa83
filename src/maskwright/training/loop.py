"""The training loop. All that it needs in order to go on is in its last checkpoint."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from maskwright import kit
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.models.segmenter import Segmenter
from maskwright.runs.folder import Run
from maskwright.sampling.crops import Batch
from maskwright.schema.plan import Plan, Stage
from maskwright.support.console import progress, say
from maskwright.support.memory import is_out_of_memory
from maskwright.support.signals import StopRequest, handling, stop_error
from maskwright.training.feeds import Feeds
from maskwright.training.memory import fit_micro_batch, split
from maskwright.training.optimizers import make_schedule
from maskwright.training.options import Options
from maskwright.training.profiling import Profiler
from maskwright.training.stage import least_batch, make_steps
from maskwright.training.validation import validate

_LOGS_PER_STAGE = 50
_CLEAR_LEAD = 0.02
_TRUSTED_TILES = 8


class _Carried:
    """The optimizer's and the step's state, which are read from a checkpoint before their stage has been set up."""

    def __init__(self) -> None:
        self.steps: kit.Steps | None = None
        self.state: Mapping[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        assert self.steps is not None
        assert self.steps.optimizer is not None
        return {"steps": self.steps.state_dict(), "optimizer": self.steps.optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = state

    def hand_to(self, steps: kit.Steps, *, resumed: bool) -> None:
        if resumed and steps.optimizer:
            steps.load_state_dict(self.state["steps"])
            steps.optimizer.load_state_dict(self.state["optimizer"])
        self.steps, self.state = steps, {}


@dataclass
class Loop:
    """Call `restore`, then `run`. Every process must call both."""

    run_folder: Run
    plan: Plan
    model: Segmenter
    feeds: Feeds
    device: torch.device
    options: Options

    def __post_init__(self) -> None:
        self._checkpoints = kit.Checkpoints(self.run_folder.checkpoints, keep=2)
        self._carried, self._meter = _Carried(), kit.Meter("loss")
        tuned = self.plan.init or any(stage.kind == "whole" for stage in self.plan.stages)
        fixed_encoder = self.plan.model.pretrained and not tuned
        parts = {name: part for name, part in self.model.named_children() if name != "encoder" or not fixed_encoder}
        self._weights = {"model": nn.ModuleDict(parts)}
        self._state = {**self._weights, "stage": self._carried, "loss": self._meter, "random": kit.RandomState()}
        self.step = 0
        self._score: float | None = None

    def restore(self) -> int:
        restored = self._checkpoints.restore(self._state)
        self.step, self._score = restored.step, restored.values.get("score")
        if restored.path and (changed := Plan.model_validate(restored.values["plan"]).differences(self.plan)):
            raise FileError(
                self.run_folder.plan,
                f"was edited during the run: {some(changed)}. Undo that, or train into another --out with --plan and --init.",
            )
        if len(set(kit.gather(self.step))) > 1:
            raise FileError(
                self.run_folder.folder, "differs between the hosts. Put it on a disk that all of them share."
            )
        return self.step

    def run(self, logger: kit.Logger) -> None:
        """Train to the end of the plan, and save the model."""
        first = 0
        held_out = [stage for stage in self.plan.stages if not stage.refit]
        with kit.SystemMonitor(self.device) as monitor:
            for stage in self.plan.stages:
                if self.step < first + stage.steps:
                    with self._advice(stage), ExitStack() as stack:
                        self._train(stage, first, logger, monitor, stack, last=stage == held_out[-1])
                first += stage.steps
                if stage == held_out[-1] and self.step == first:
                    self._prefer_best()
                    if stage != self.plan.stages[-1]:
                        self._save(self.run_folder.held_out_model)
        self._save(self.run_folder.model)

    def _prepare(self, stage: Stage, start: int, stack: ExitStack) -> tuple[kit.Steps, Iterator[list[Batch]]]:
        """The stage's step, and its micro-batches from `start` on."""
        batches = stack.enter_context(closing(self.feeds.batches(stage, start)))
        steps_of = partial(
            make_steps,
            stage=stage,
            pixels=np.sum([sample.pixels for sample in self.feeds.samples(stage)], axis=0),
            device=self.device,
            precision=self.plan.precision,
            loss=None if stage.kind == "head" else self.options.loss,
            teacher_weight=self.plan.teacher.weight if self.plan.teacher else None,
        )
        first, least = next(batches), least_batch(self.plan.model, stage)
        most = None if stage.kind == "head" else self.options.micro_batch
        if most is None and self.device.type == "cuda":
            most = fit_micro_batch(self.model, partial(steps_of, alone=True), first, least)
            if most < len(first[1]):
                say(f"The GPU's memory holds {most} of {len(first[1])} crops at once, so gradients are accumulated.")
        steps = steps_of(self.model, compile=self.options.compile)
        self._carried.hand_to(steps, resumed=start > 0)
        return steps, (split(batch, most, least) for batch in chain([first], batches))

    def _train(
        self, stage: Stage, first: int, logger: kit.Logger, monitor: kit.SystemMonitor, stack: ExitStack, *, last: bool
    ) -> None:
        start, request = self.step - first, StopRequest()
        profiler = stack.enter_context(Profiler(self.device, enabled=self.options.profile))
        with profiler.setup:
            steps, batches = self._prepare(stage, start, stack)
        assert steps.optimizer is not None
        profiler.watch(steps)
        if not self.step:
            self._checkpoint()
        schedule = make_schedule(stage)
        parts = self.plan.validations if last else min(1, self.plan.validations)
        watched = {math.ceil(stage.steps * part / parts) for part in range(1, parts + 1) if not stage.refit}
        log_every, note = max(1, min(stage.steps // _LOGS_PER_STAGE, 200)), ""
        with handling(request), progress(stage.name.capitalize(), stage.steps, done=start) as advance:
            for done, batch in enumerate(profiler.timed(batches), start + 1):
                kit.set_rate(steps.optimizer, rate := schedule(done - 1))
                with profiler.step:
                    result = steps.train(*batch)
                self._meter.update(result.loss, result.weight)
                self.step += 1
                score = None
                if done in watched and self.feeds.validation:
                    with profiler.validation:
                        score = self._validate(stage)
                if done % log_every == 0 or done == stage.steps or score is not None:
                    loss = self._finite_loss()
                    self._meter.reset()
                    note = f"loss {loss:.3f}"
                    scored = {} if score is None else {"val_miou": score}
                    logger.log(self.step, {"loss": loss, "rate": rate, **scored, **monitor.latest})
                stop = max(kit.gather(request.number))
                if stop or self.step % self.plan.checkpoint_every == 0 or done == stage.steps or score is not None:
                    with profiler.saving:
                        self._checkpoint(score)
                if stop:
                    break
                advance(note)
        profiler.tell(stage.name)
        if stop := max(kit.gather(request.number)):
            say(f"Saved at step {self.step:,}. To go on: maskwright resume {self.run_folder.folder}")
            raise stop_error(stop)

    def _checkpoint(self, score: float | None = None) -> None:
        self._finite_loss()
        if not torch.stack([weight.isfinite().all() for weight in self._weights["model"].parameters()]).all():
            raise self._diverged("A weight")
        values = {
            "score": self._score,
            "card": self.model.card.model_dump(mode="json"),
            "plan": self.plan.model_dump(mode="json"),
        }
        self._checkpoints.save(self.step, {**self._state, **values}, score=score)

    def _diverged(self, what: str) -> MaskwrightError:
        return MaskwrightError(
            f"{what} is not finite at step {self.step}. The checkpoints in {self._checkpoints.folder} are sound. "
            f"Train into another --out with --init {self.run_folder.folder}, and with a lower rate "
            "(--set stages.NAME.rate=...) or with --set precision=fp32."
        )

    def _finite_loss(self) -> float:
        meter = self._meter.reduce()
        if not math.isfinite(meter.sum):
            raise self._diverged("The loss")
        return meter.mean if meter.count else 0.0

    @contextmanager
    def _advice(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            text = str(error)
            if "deterministic implementation" in text:
                raise MaskwrightError(
                    f"{text.partition(' ')[0]} cannot be repeated exactly on this device. "
                    "Choose another --model, or leave out --deterministic."
                ) from None
            if is_out_of_memory(error):
                fewer = (self.options.micro_batch or -(-stage.batch // kit.world_size())) // 2
                remedy = (
                    f"go on with fewer crops at once: maskwright resume {self.run_folder.folder} --micro-batch {fewer}"
                )
                if stage.kind == "head" or fewer < least_batch(self.plan.model, stage):
                    remedy = "train into another --out with a smaller model.tile or stages.NAME.crop (--set)."
                raise MaskwrightError(
                    f"Out of memory after step {self.step}. The run's checkpoints are sound. Free some memory, or {remedy}"
                ) from None
            raise

    def _validate(self, stage: Stage) -> float | None:
        self._finite_loss()
        try:
            self._score = validate(self.model, self.feeds, self.plan.precision, cached=stage.kind != "whole")
        except FloatingPointError:
            raise self._diverged("The model's output") from None
        tiles = count(len(self.feeds.validation), "validation tile")
        say(f"Step {self.step}: mIoU {100 * (self._score or 0):.1f} on {tiles}.")
        return self._score

    def _prefer_best(self) -> None:
        """The last weights are kept unless earlier ones lead clearly: a small lead on a few tiles is noise."""
        best = self._checkpoints.best
        if (
            best
            and self._score is not None
            and best > self._score + _CLEAR_LEAD
            and len(self.feeds.validation) >= _TRUSTED_TILES
        ):
            step = kit.restore(self._checkpoints.best_path, self._weights, strict=True).step
            say(f"Keeping the weights of step {step}, which validated better than the last.")

    def _save(self, folder: Path) -> None:
        kit.on_first(lambda: None if folder.exists() else self.model.save(folder))
