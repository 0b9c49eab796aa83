"""The training loop. All that it needs in order to go on is in its last checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from maskwright import kit
from maskwright.console import progress, say
from maskwright.errors import MaskwrightError, count
from maskwright.inference.model import as_batch
from maskwright.inference.scoring import new_matrix
from maskwright.inference.tiler import predict_strips
from maskwright.models.segmenter import Segmenter
from maskwright.schema.plan import Plan, Stage
from maskwright.schema.run import Run
from maskwright.training.feeds import Feeds
from maskwright.training.optimizers import make_schedule
from maskwright.training.stage import Loss, make_steps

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
    loss: Loss | None = None

    def __post_init__(self) -> None:
        self._checkpoints = kit.Checkpoints(self.run_folder.checkpoints, keep=2)
        self._carried, self._meter = _Carried(), kit.Meter("loss")
        fixed_encoder = self.plan.model.pretrained and all(stage.kind != "whole" for stage in self.plan.stages)
        parts = {name: part for name, part in self.model.named_children() if name != "encoder" or not fixed_encoder}
        self._weights = {"model": nn.ModuleDict(parts)}
        self._state = {**self._weights, "stage": self._carried, "loss": self._meter, "random": kit.RandomState()}
        self.step = 0
        self._score: float | None = None

    def restore(self) -> int:
        restored = self._checkpoints.restore(self._state)
        self.step, self._score = restored.step, restored.values.get("score")
        return self.step

    def run(self, logger: kit.Logger) -> None:
        """Train to the end of the plan, and save the model."""
        first = 0
        held_out = [stage for stage in self.plan.stages if not stage.refit]
        with kit.SystemMonitor(self.device) as monitor:
            for stage in self.plan.stages:
                if self.step < first + stage.steps:
                    self._train(stage, first, logger, monitor, closing=stage == held_out[-1])
                first += stage.steps
                if stage == held_out[-1] and self.step == first:
                    self._prefer_best()
                    if stage != self.plan.stages[-1]:
                        self._save(self.run_folder.held_out_model)
        self._save(self.run_folder.model)

    def _train(
        self, stage: Stage, first: int, logger: kit.Logger, monitor: kit.SystemMonitor, *, closing: bool
    ) -> None:
        start = self.step - first
        batches = self.feeds.batches(stage, start)
        pixels = np.sum([sample.pixels for sample in self.feeds.samples(stage)], axis=0)
        steps = make_steps(
            self.model, stage, pixels, self.device, self.plan.precision, None if stage.kind == "head" else self.loss
        )
        assert steps.optimizer is not None
        self._carried.hand_to(steps, resumed=start > 0)
        schedule = make_schedule(stage)
        parts = self.plan.validations if closing else min(1, self.plan.validations)
        watched = {math.ceil(stage.steps * part / parts) for part in range(1, parts + 1) if not stage.refit}
        log_every, note = max(1, min(stage.steps // _LOGS_PER_STAGE, 200)), ""
        with progress(stage.name.capitalize(), stage.steps, done=start) as advance:
            for done, batch in enumerate(batches, start + 1):
                kit.set_rate(steps.optimizer, rate := schedule(done - 1))
                result = steps.train(batch)
                self._meter.update(result.loss, result.weight)
                self.step += 1
                score = self._validate(stage) if done in watched and self.feeds.validation else None
                if done % log_every == 0 or done == stage.steps or score is not None:
                    loss = self._finite_loss()
                    self._meter.reset()
                    note = f"loss {loss:.3f}"
                    scored = {} if score is None else {"val_miou": score}
                    logger.log(self.step, {"loss": loss, "rate": rate, **scored, **monitor.latest})
                if self.step % self.plan.checkpoint_every == 0 or done == stage.steps or score is not None:
                    self._finite_loss()
                    self._checkpoints.save(self.step, {**self._state, "score": self._score}, score=score)
                advance(note)

    def _finite_loss(self) -> float:
        meter = self._meter.reduce()
        if not math.isfinite(meter.sum):
            raise MaskwrightError(
                f"The loss is not finite at step {self.step}. Earlier checkpoints are kept in {self._checkpoints.folder}. "
                "Train again with --overwrite, and with a lower rate (--set stages.NAME.rate=...) or with --set precision=fp32."
            )
        return meter.mean if meter.count else 0.0

    @torch.no_grad()
    def _validate(self, stage: Stage) -> float | None:
        self._finite_loss()
        spec, classes = self.plan.model, self.model.card.classes
        cached = stage.kind != "whole" and self.model.encoder is not None
        dtype = torch.bfloat16 if self.plan.precision == "bf16" else torch.float16

        def forward(pixels: np.ndarray) -> torch.Tensor:
            context = self.feeds.context(pixels) if cached else None
            with torch.autocast(self.device.type, dtype, enabled=self.plan.precision != "fp32"):
                return self.model(as_batch(pixels).to(self.device), context)[0]

        self.model.eval()
        matrix = new_matrix(classes)
        for region in kit.shard(self.feeds.validation):
            pixels, labels = self.feeds.pixels.read(region)
            read = lambda window, pixels=pixels: pixels[window.slices]  # noqa: E731
            for window, predicted in predict_strips(read, forward, labels.shape, len(classes), spec.tile, spec.overlap):
                matrix.update(predicted, labels[window.slices])
        self.model.train()
        self._score = matrix.compute().miou
        say(
            f"Step {self.step}: mIoU {100 * (self._score or 0):.1f} on {count(len(self.feeds.validation), 'validation tile')}."
        )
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
