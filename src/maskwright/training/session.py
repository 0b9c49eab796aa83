"""From a catalog to a plan, and from a plan to a saved model."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from maskwright import kit
from maskwright.cache import cache_limit
from maskwright.console import duration, listening, say
from maskwright.errors import MaskwrightError
from maskwright.models.presets import find_preset
from maskwright.models.segmenter import Segmenter, download
from maskwright.planning.budget import NominalSpeed, Speed, default_seconds
from maskwright.planning.profile import card_of, profile_of
from maskwright.planning.rules import Planner, choose_model, with_steps
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import ModelSpec, Plan, parse_value
from maskwright.schema.run import Run
from maskwright.training.feeds import Feeds
from maskwright.training.loop import Loop
from maskwright.training.speed import MeasuredSpeed, best_precision, place
from maskwright.training.stage import Loss, check_batch


@dataclass
class Session:
    """The device, and the caller's own objects, which no plan can hold. Every process must call each method."""

    device: torch.device
    started: float
    """When the command started, on the monotonic clock. A download moves it on."""
    workers: int | None = None
    custom: nn.Module | None = None
    loss: Loss | None = None
    sink: Callable[[int, dict[str, float]], None] | None = None

    def __post_init__(self) -> None:
        self.untrained = copy.deepcopy(self.custom)

    def build(self, catalog: Catalog, plan: Plan) -> Segmenter:
        """The untrained model. A plan that cannot run is refused here, before anything is written."""
        if (plan.model.head == "custom") != (self.custom is not None):
            raise MaskwrightError(
                "A plan for your own module runs only with that module as `model=`, and no other plan does."
            )
        for stage in plan.stages:
            check_batch(plan.model, stage)
        self.fetch(plan.model)
        kit.seed_everything(plan.seed)
        model = place(Segmenter(card_of(catalog, plan.model), load=True, custom=self.custom), self.device)
        if model.network is not None:
            with torch.no_grad():
                model.eval()(torch.zeros(1, len(catalog.bands.chosen), *[plan.stages[0].crop] * 2, device=self.device))
        return model

    def fetch(self, spec: ModelSpec) -> None:
        self.started += download(spec)

    def make_plan(
        self, catalog: Catalog, model: str, seconds: float | None, steps: int | None, changes: Mapping[str, Any]
    ) -> Plan:
        """`changes` to the model are planned around. The caller applies all changes to the result."""
        profile = profile_of(catalog)
        if self.custom is not None:
            spec, why = ModelSpec(head="custom"), "your own module."
        else:
            spec, why = choose_model(profile) if model == "auto" else (find_preset(model), f"{model}, as asked.")
        fixed = {
            key.removeprefix("model."): parse_value(value) for key, value in changes.items() if key.startswith("model.")
        }
        with suppress(ValidationError):  # Plan.override says what is wrong.
            spec = spec.replace(**fixed)
        reasons = {"model": why}
        precision = best_precision(self.device)
        speed: Speed
        if steps is not None:
            speed = NominalSpeed(steps)
        else:
            self.fetch(spec)
            if seconds is None:
                seconds = default_seconds(profile)
                reasons["time"] = f"{duration(seconds)}, chosen for this much data. --time sets another."
            speed = MeasuredSpeed(catalog, self.device, precision, self.started + seconds, self.custom)
            if (left := speed.left()) < seconds / 2:
                say(f"Reading the data has taken {duration(seconds - left)} of the budget. A longer --time would help.")
        plan = Planner(profile, spec, speed, precision, cache_limit(), reasons, frozenset(fixed)).plan()
        return plan.replace(seconds=seconds) if steps is None else with_steps(plan, steps)

    def fit(self, run: Run, catalog: Catalog, plan: Plan, model: Segmenter, earlier_lines: list[str]) -> int:
        """Train, or go on training, until the model is saved. Gives the step that it started from."""
        kit.seed_everything(plan.seed, per_process=True)
        workers = (4 if self.device.type == "cuda" else 0) if self.workers is None else self.workers
        with listening(earlier_lines.append):
            loop = Loop(run, plan, model, Feeds(catalog, plan, model, self.device, workers), self.device, self.loss)
            if start := loop.restore():
                say(f"Going on from step {start:,} of {plan.steps:,}.")
        with self.logged(run, earlier_lines, start) as logger:
            loop.run(logger)
            say(f"Saved {run.model} after {duration(time.monotonic() - self.started)}.")
        return start

    @contextmanager
    def logged(self, run: Run, earlier_lines: list[str], start: int) -> Iterator[kit.Logger]:
        with kit.Logger(run.folder, console=False, resume_from=start, sinks=[self.sink] if self.sink else []) as logger:
            for line in earlier_lines:
                logger.info(line)
            with listening(logger.info):
                yield logger
