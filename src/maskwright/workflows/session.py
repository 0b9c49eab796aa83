"""From a catalog to a plan, and from a plan to a saved model."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from maskwright import kit
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.initial import Initial
from maskwright.models.presets import find_preset
from maskwright.models.segmenter import Segmenter, download, load_segmenter, place
from maskwright.planning.budget import NominalSpeed, Speed, default_seconds
from maskwright.planning.profile import card_of, profile_of
from maskwright.planning.rules import Planner, choose_model
from maskwright.planning.variants import with_steps
from maskwright.runs.folder import Run
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import ModelSpec, Plan, Stage, parse_value
from maskwright.support.cache import cache_limit
from maskwright.support.console import duration, listening, say
from maskwright.training.feeds import Feeds
from maskwright.training.loop import Loop
from maskwright.training.options import Options
from maskwright.training.speed import MeasuredSpeed, best_precision
from maskwright.training.stage import check_batch, least_batch


@dataclass
class Session:
    """The device, and the caller's own objects, which no plan can hold. Every process must call each method."""

    device: torch.device
    started: float
    """When the command started, on the monotonic clock. A download moves it on."""
    options: Options
    custom: nn.Module | None = None

    def __post_init__(self) -> None:
        self.untrained = copy.deepcopy(self.custom)

    def build(self, catalog: Catalog, plan: Plan, run: Run | None = None) -> Segmenter:
        """The untrained model, as `run` started if it is given. A plan that cannot run is refused here."""
        if (plan.model.head == "custom") != (self.custom is not None):
            raise MaskwrightError(
                "A plan for your own module runs only from Python, with that module as `model=` of `train` or "
                "`module=` of `resume`. No other plan takes a module."
            )
        for stage in plan.stages:
            check_batch(plan.model, stage)
        kit.seed_everything(plan.seed)
        if plan.init and run:
            model = load_segmenter(run.initial_model, self.custom)
        else:
            self.fetch(plan.model)
            initial = Initial.find(Path(plan.init)) if plan.init else None
            card = _card(catalog, plan.model, initial).replace(mirror=plan.augment.mirror, turn=plan.augment.turn)
            model = Segmenter(card, load=True, custom=self.custom)
            if initial:
                initial.load_into(model)
        model = place(model, self.device)
        if model.network is not None:
            with torch.no_grad():
                model.eval()(torch.zeros(1, len(catalog.bands.chosen), *[plan.stages[0].crop] * 2, device=self.device))
        return model

    def fetch(self, spec: ModelSpec) -> None:
        self.started += max(kit.gather(download(spec)))

    def make_plan(
        self, catalog: Catalog, model: str, seconds: float | None, steps: int | None, changes: Mapping[str, Any]
    ) -> Plan:
        """`changes` to the model are planned around. The caller applies all changes to the result."""
        profile = profile_of(catalog)
        source = Initial.find(Path(changes["init"])).card if changes.get("init") else None
        if self.custom is not None:
            spec, why = ModelSpec(head="custom"), "your own module."
        elif source:
            spec, why = source.model, "that of --init, at a third of the usual rates."
            if (
                model != "auto"
                and (asked := find_preset(model))
                and (asked.encoder, asked.head) != (spec.encoder, spec.head)
            ):
                raise MaskwrightError(f"--init holds another model than --model {model}. Leave out --model.")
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
            speed = MeasuredSpeed(
                catalog, self.device, precision, self.started + seconds, self.custom, self.options.micro_batch
            )
            if (left := speed.left()) < seconds / 2:
                say(f"Reading the data has taken {duration(seconds - left)} of the budget. A longer --time would help.")
        kept = frozenset({*fixed, *(("scale", "detail") if source else ())})
        plan = Planner(profile, spec, speed, precision, min(kit.gather(cache_limit())), reasons, kept).plan()
        plan = plan.replace(stages=tuple(_adapted(plan.model, stage, gentle=bool(source)) for stage in plan.stages))
        return plan.replace(seconds=seconds) if steps is None else with_steps(plan, steps)

    def fit(self, run: Run, catalog: Catalog, plan: Plan, model: Segmenter, earlier_lines: list[str]) -> int:
        """Train, or go on training, until the model is saved. Gives the step that it started from."""
        workers = (4 if self.device.type == "cuda" else 0) if self.options.workers is None else self.options.workers
        with _kernels(plan):
            with listening(earlier_lines.append):
                loop = Loop(
                    run, plan, model, Feeds(run, catalog, plan, model, self.device, workers), self.device, self.options
                )
                if start := loop.restore():
                    say(f"Going on from step {start:,} of {plan.steps:,}.")
            with self.logged(run, earlier_lines, start) as logger:
                loop.run(logger)
                say(f"Saved {run.model} after {duration(time.monotonic() - self.started)}.")
        return start

    @contextmanager
    def logged(self, run: Run, earlier_lines: list[str], start: int) -> Iterator[kit.Logger]:
        sinks = [self.options.sink] if self.options.sink else []
        with kit.Logger(run.folder, console=False, resume_from=start, sinks=sinks) as logger:
            for line in earlier_lines:
                logger.info(line)
            with listening(logger.info):
                yield logger


def _card(catalog: Catalog, spec: ModelSpec, initial: Initial | None) -> Card:
    """Weights that have trained keep the normalisation that they know."""
    card = card_of(catalog, spec)
    if initial is None or initial.card is None:
        return card
    was, now = initial.card.bands, card.bands
    if (len(was.chosen), was.dtype) != (len(now.chosen), now.dtype) or (
        was.chosen_names and now.chosen_names and was.chosen_names != now.chosen_names
    ):
        raise FileError(initial.weights, f"reads {was}, and the data has {now}. Choose the same with --bands.")
    return card.replace(mean=initial.card.mean, std=initial.card.std)


def _adapted(spec: ModelSpec, stage: Stage, *, gentle: bool) -> Stage:
    share = 1 / 3 if gentle else 1
    batch = max(stage.batch, least_batch(spec, stage) * kit.world_size())
    return stage.replace(batch=batch, rate=stage.rate * share, encoder_rate=stage.encoder_rate * share)


@contextmanager
def _kernels(plan: Plan) -> Iterator[None]:
    """The fastest kernels or the repeatable ones, and afterwards the caller's own settings again."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    strict, before = (
        torch.are_deterministic_algorithms_enabled(),
        (cudnn.benchmark, cudnn.deterministic, mkldnn.deterministic),
    )
    cudnn.benchmark = not strict
    kit.seed_everything(plan.seed, per_process=True, deterministic=plan.deterministic)
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic, mkldnn.deterministic = before
        if plan.deterministic:
            torch.use_deterministic_algorithms(strict)
