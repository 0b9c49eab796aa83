"""From a plan to a saved model, for a run or for one of its folds. Every process must call each function."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.backends import training_kernels
from maskwright.models.families import check_plan, family_of
from maskwright.models.segmenter import Segmenter, load_segmenter, place
from maskwright.models.starting_weights import StartingWeights
from maskwright.planning.normalisation import card_of
from maskwright.planning.pacing import Pace
from maskwright.runs.folder import Run, is_saved
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.support.console import duration, listening, say
from maskwright.training.course import Pacer
from maskwright.training.feeds import Feeds
from maskwright.training.loop import Loop
from maskwright.training.stage import check_batch
from maskwright.workflows.runtime import Runtime, download_off_the_clock


def build_model(catalog: Catalog, plan: Plan, runtime: Runtime, started_run: Run | None = None) -> Segmenter:
    """The untrained model, as `started_run` began with it if that is given. A plan that cannot run is refused here."""
    check_plan(plan)
    module = runtime.options.module
    if family_of(plan.model).needs_module != (module is not None):
        raise MaskwrightError(
            "A plan for your own module runs only from Python, with that module as `model=` of `train` or "
            "`module=` of `resume`. No other plan takes a module."
        )
    if plan.teacher and runtime.options.augment:
        raise MaskwrightError("A teacher's predictions would not follow your augment function. Leave out one of them.")
    if plan.model.objects and runtime.options.augment:
        raise MaskwrightError("Objects would not follow your augment function. Set model.objects=false.")
    for stage in plan.stages:
        check_batch(plan.model, stage)
    kit.seed_everything(plan.seed)
    if plan.init and started_run:
        model = load_segmenter(started_run.initial_model, module)
    else:
        download_off_the_clock(plan.model, runtime.clock)
        model = _new_model(catalog, plan, module)
    if started_run and is_saved(started_run.model) and model.needs_byte_grids:
        _share_calibration(load_segmenter(started_run.model), model)
    model = place(model, runtime.device)
    if model.family.needs_trial:
        _try_out(model, plan.stages[0].crop_shape)
    return model


def _share_calibration(trained: Segmenter, model: Segmenter) -> None:
    """If the run has left its encoder as it was, a fold can use the run's tokens, which are in the cache."""
    theirs, ours = trained.token_encoder, model.token_encoder
    if all(torch.equal(*pair) for pair in zip(theirs.parameters(), ours.parameters(), strict=True)):
        ours.byte_grids.load_state_dict(theirs.byte_grids.state_dict())


def _new_model(catalog: Catalog, plan: Plan, module: torch.nn.Module | None) -> Segmenter:
    card = card_of(catalog, plan.model).replace(mirror=plan.augment.mirror, turn=plan.augment.turn)
    if not plan.init:
        return Segmenter(card, load=True, custom=module)
    weights = StartingWeights.find(Path(plan.init))
    model = Segmenter(weights.with_normalisation(card), load=True, custom=module)
    weights.load_into(model)
    return model


@torch.no_grad()
def _try_out(model: Segmenter, crop: tuple[int, ...]) -> None:
    model.eval()(torch.zeros(1, model.card.channels, *crop, device=model.device))


class Fitted(NamedTuple):
    plan: Plan
    """With the lengths that the run has fixed."""
    start: int
    """The step that it went on from."""


def fit(
    run: Run,
    catalog: Catalog,
    plan: Plan,
    model: Segmenter,
    runtime: Runtime,
    said: Sequence[str] = (),
    pace: Pace | None = None,
) -> Fitted:
    """Train, or go on training, until the model is saved.

    `said` has the lines that the command said before the run had a log. Without a `pace`, the clock plays no part.
    Nor does it with `compile`, whose time comes on top of the budget.
    """
    pacer = Pacer(pace, runtime.clock.elapsed) if pace and not runtime.options.compile else None
    options = runtime.options
    lines = list(said)
    kit.seed_everything(plan.seed, per_process=True)
    with training_kernels(runtime.device, plan.precision, deterministic=plan.deterministic):
        # The log can only be opened at the step that the checkpoint has.
        with listening(lines.append):
            loop = Loop(run, plan, model, Feeds(run, catalog, plan, model, options), options, pacer)
            start = loop.state.step
            if start:
                say(f"Going on from step {start:,} of {plan.steps:,}.")
        sinks = [options.sink] if options.sink else []
        with kit.Logger(run.folder, console=False, resume_from=start, sinks=sinks) as logger, listening(logger.info):
            for line in lines:
                logger.info(line)
            loop.train(logger)
            say(f"Saved {run.model} after {duration(runtime.clock.elapsed())}.")
    return Fitted(loop.plan, start)
