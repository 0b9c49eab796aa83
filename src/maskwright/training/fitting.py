"""Planning a run on this machine, building its model, and fitting that."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, cast, get_args

import torch
from torch import nn

from maskwright import kit
from maskwright.errors import MaskwrightError, count
from maskwright.models.backends import allow_repeatable_products, describe_device, training_kernels
from maskwright.models.families import check_plan, completed, download, family_of, find_preset
from maskwright.models.hub import WeightsUnavailable
from maskwright.models.segmenter import Segmenter, load_segmenter, place
from maskwright.models.starting_weights import StartingWeights
from maskwright.planning.distillation import Coverage, plan_of_teacher, student_request, teacher_seconds, with_teacher
from maskwright.planning.inputs import Machine, NominalSpeed, Speed, budget_seconds, default_seconds
from maskwright.planning.model_choice import asked_model, choose_model
from maskwright.planning.pacing import Pace
from maskwright.planning.planner import make_plan
from maskwright.planning.profile import model_config_of, profile_of
from maskwright.planning.slides import choose_level, profile_of_slides
from maskwright.planning.stages import never_on_validation, unused_settings
from maskwright.planning.volumes import choose_resampling, profile_of_volumes
from maskwright.schema.catalog import Catalog
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import ModelSpec, Plan, Precision
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.sample import UNLABELLED
from maskwright.support.cache import cache_limit
from maskwright.support.console import duration, listening, say
from maskwright.training.anomaly import fit_memory_bank
from maskwright.training.feeds import Feeds
from maskwright.training.interruptions import naming_unrepeatable
from maskwright.training.loop import Loop
from maskwright.training.options import Options
from maskwright.training.probes import MeasuredSpeed, best_precision
from maskwright.training.schedule import Pacer
from maskwright.training.slides import at_level_of, in_pieces
from maskwright.training.step import check_batch
from maskwright.training.store import as_trained
from maskwright.training.summary import summarise
from maskwright.training.teacher import TeacherPredictions

_OF_TEACHER = "teacher.plan."
_GPU_IN_LAPTOPS = 30
"""A guess: it only decides how finely volumes are resampled, before anything can be timed."""


@dataclass
class Clock:
    """The time that counts against the budget."""

    started: float
    """On the monotonic clock. A download moves it on."""

    def elapsed(self) -> float:
        return time.monotonic() - self.started


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    options: Options
    clock: Clock
    untrained_module: nn.Module | None
    """A copy of the user's module as it was passed, since training changes that in place."""

    @classmethod
    def of(cls, device: torch.device, options: Options, started: float) -> Self:
        allow_repeatable_products()
        return cls(device, options, Clock(started), copy.deepcopy(options.module))

    @property
    def hardware(self) -> str:
        """Such as `2 CPU cores` or `8 x NVIDIA H100`."""
        times = f"{kit.world_size()} x " if kit.world_size() > 1 else ""
        return times + describe_device(self.device)

    def for_fold(self) -> Self:
        """With a fresh module, and without the user's sink, which expects the steps of one run."""
        options = replace(self.options, module=copy.deepcopy(self.untrained_module), sink=None)
        return replace(self, options=options)

    def for_teacher(self) -> Self:
        """With none of the user's own parts, which are the student's."""
        return replace(self, options=replace(self.options, module=None, loss=None, sink=None, compile=False))


def download_off_the_clock(spec: ModelSpec, clock: Clock) -> None:
    """Every process must call. If one cannot download, all raise."""
    started, failure = time.monotonic(), None
    try:
        seconds = download(spec)
    except WeightsUnavailable as error:
        seconds, failure = time.monotonic() - started, str(error)
    durations, failures = zip(*kit.gather((seconds, failure)), strict=True)
    clock.started += max(durations)
    if any(failures):
        raise WeightsUnavailable(next(filter(None, failures)))


def plan_run(catalog: Catalog, request: Request, stored: Plan | None, runtime: Runtime) -> Plan:
    """The plan of a new run. Every process must call, and all get the first one's."""
    if request.teacher:
        plan = _plan_distillation(catalog, request, Path(request.teacher), runtime)
    else:
        plan = stored or _plan_for_budget(catalog, request, runtime)
        plan = plan.override(request.changes)
        _check_kind(catalog, plan.model, "The plan")
        plan = plan.replace(model=completed(plan.model))
    check_plan(plan)
    if plan.model.detects_anomalies != catalog.options.anomaly:
        raise MaskwrightError("The head `anomaly` and --anomaly go together. Give both, or neither.")
    if plan.model.objects and catalog.objects is None:
        raise MaskwrightError(
            "The plan is for instance segmentation, and these labels are classes. Pass --objects, or --set model.objects=false."
        )
    if plan.fill and catalog.classes.overlap:
        raise MaskwrightError(
            "Pseudo-labels around strokes cannot overlap, and these classes do. Use --set fill=false."
        )
    if plan.takes_unlabelled and not catalog.split(UNLABELLED):
        raise MaskwrightError("The plan learns from unlabelled images, and there are none. Pass --unlabelled DIR.")
    for key, why in unused_settings(plan, custom_loss=request.custom_loss, own_validation=catalog.own_validation):
        if key in request.changes:
            say(f"  warning: --set {key} has no effect: {why}")
    if catalog.own_validation:
        plan = never_on_validation(plan)
    return kit.gather(plan.replace(device=runtime.hardware))[0]


def _plan_for_budget(catalog: Catalog, request: Request, runtime: Runtime) -> Plan:
    trained = _architecture_of_init(request)
    _check_kind(catalog, trained, "--init")
    if catalog.has_volumes:
        profile = _profile_of_volumes(catalog, request, trained, runtime)
        catalog = as_trained(catalog, profile.volume.spec if profile.volume else None)
    elif catalog.has_slides:
        if request.fps:
            raise MaskwrightError("--fps cannot plan for slides. Leave it out: a larger model.microns is faster.")
        teacher = ModelConfig.in_folder(Path(request.teacher)).model if request.teacher else None
        level = choose_level(catalog, request, teacher or trained, _laptop_seconds(catalog, request, runtime))
        as_read, catalog = catalog, in_pieces(catalog, level.microns, level.downsample)
        profile = profile_of_slides(as_read, catalog, level)
    else:
        profile = profile_of(catalog)
    model = choose_model(profile, request, trained)
    _check_kind(catalog, model.spec, "--model")
    model = replace(model, spec=completed(model.spec))
    precision = _precision(request, runtime)
    seconds = budget_seconds(request, profile)
    measured = _measured_speed(catalog, precision, seconds, runtime)
    speed: Speed = measured if request.steps is None else NominalSpeed(request.steps)
    machine = Machine(
        speed,
        precision,
        cache_bytes=min(kit.gather(cache_limit())),
        processes=kit.world_size(),
        gpus=kit.world_size() if runtime.device.type != "cpu" and request.steps is None else 0,
        predict=measured.predict,
        trial=measured.trial if request.steps is None else None,
    )
    deterministic = request.changes.get("deterministic") is True
    with training_kernels(runtime.device, precision, deterministic=deterministic), naming_unrepeatable():
        return make_plan(profile, model, request, machine)


def _check_kind(catalog: Catalog, spec: ModelSpec | None, source: str) -> None:
    if spec is None:
        return
    is_for_volumes = spec.volume is not None or 2 not in family_of(spec).dimensions
    if is_for_volumes != catalog.has_volumes:
        made_for, found = ("volumes", "2-D images") if is_for_volumes else ("2-D images", "volumes")
        raise MaskwrightError(f"{source} is for {made_for}, and this data has {found}. Leave it out.")
    if spec.volume and len(spec.volume.ct) != len(catalog.bands.chosen):
        raise MaskwrightError(
            f"{source} is for volumes of {count(len(spec.volume.ct), 'band')}. Choose as many with --bands."
        )


def _profile_of_volumes(catalog: Catalog, request: Request, trained: ModelSpec | None, runtime: Runtime) -> Profile:
    if request.fps:
        raise MaskwrightError("--fps cannot plan for volumes. Leave it out: --model tiny and tiny-3d are the fastest.")
    if trained and trained.volume:
        return profile_of_volumes(catalog, trained.volume, {})

    seconds = _laptop_seconds(catalog, request, runtime)
    asked = asked_model(request)
    in_3d = 3 in family_of(asked).dimensions if asked else None
    if isinstance(runtime.options.module, nn.Module):
        in_3d = any(isinstance(layer, nn.Conv3d) for layer in runtime.options.module.modules())
    return profile_of_volumes(catalog, *choose_resampling(catalog, request, in_3d=in_3d, seconds=seconds))


def _laptop_seconds(catalog: Catalog, request: Request, runtime: Runtime) -> float:
    """About what the budget is worth, before anything can be timed."""
    if request.steps is not None:
        return NominalSpeed(request.steps).left()
    seconds = request.seconds or default_seconds(sum(sample.window.area for sample in catalog.split("train")))
    return seconds * (kit.world_size() * _GPU_IN_LAPTOPS if runtime.device.type == "cuda" else 1)


def _architecture_of_init(request: Request) -> ModelSpec | None:
    init = request.changes.get("init")
    config = StartingWeights.find(Path(str(init))).config if init else None
    return config.model if config else None


def _precision(request: Request, runtime: Runtime) -> Precision:
    """A precision that is set must shape the probes and the model too. `Plan.override` refuses a wrong one."""
    asked = request.changes.get("precision")
    return cast(Precision, asked) if asked in get_args(Precision) else best_precision(runtime.device)


def _measured_speed(catalog: Catalog, precision: Precision, seconds: float | None, runtime: Runtime) -> MeasuredSpeed:
    """It probes nothing until it is asked."""
    clock = runtime.clock
    spent = max(kit.gather(clock.elapsed()))
    if seconds and spent > seconds / 2:
        say(f"Reading the data has taken {duration(spent)} of the budget. A longer --time would help.")
    return MeasuredSpeed(
        catalog,
        runtime.device,
        precision,
        runtime.options,
        left=lambda: (seconds or 0) - clock.elapsed(),
        download=lambda spec: download_off_the_clock(spec, clock),
    )


def _plan_distillation(catalog: Catalog, request: Request, folder: Path, runtime: Runtime) -> Plan:
    """The teacher in `folder` predicts for its fraction of the time, and the student is planned for the rest."""
    download_off_the_clock(find_preset(request.model), runtime.clock)
    taught = ModelConfig.in_folder(folder).model
    teacher = TeacherPredictions(folder, at_level_of(catalog, taught), runtime.device, best_precision(runtime.device))
    deadline = time.monotonic() + teacher_seconds(request, has_unlabelled=bool(teacher.unlabelled))
    predicted = teacher.fill(deadline=deadline)
    coverage = Coverage(len(predicted), unlabelled=len(teacher.unlabelled), labelled=len(teacher.labelled))
    student = _plan_for_budget(catalog, student_request(request, runtime.clock.elapsed()), runtime)
    return with_teacher(student, request, ModelConfig.in_folder(folder), coverage)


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
        raise MaskwrightError("Your augment function cannot transform a teacher's predictions. Leave out one of them.")
    if plan.model.objects and runtime.options.augment:
        raise MaskwrightError("Your augment function cannot transform instance labels. Set model.objects=false.")
    for stage in plan.stages:
        check_batch(plan.model, stage)
    if plan.teacher and plan.teacher.plan and not started_run:
        download_off_the_clock(plan.teacher.plan.model, runtime.clock)
        for stage in plan.teacher.plan.stages:
            check_batch(plan.teacher.plan.model, stage)
    kit.seed_everything(plan.seed)
    if plan.init and started_run:
        model = load_segmenter(started_run.initial_model, module)
    else:
        download_off_the_clock(plan.model, runtime.clock)
        model = _new_model(catalog, plan, module)
    model = place(model, runtime.device)
    if model.family.needs_trial:
        _try_out(model, plan.stages[0].crop_shape)
    return model


def _new_model(catalog: Catalog, plan: Plan, module: torch.nn.Module | None) -> Segmenter:
    config = model_config_of(catalog, plan.model).replace(mirror=plan.augment.mirror, turn=plan.augment.turn)
    if not plan.init:
        return Segmenter(config, load=True, custom=module)
    weights = StartingWeights.find(Path(plan.init))
    model = Segmenter(weights.with_normalisation(config), load=True, custom=module)
    weights.load_into(model)
    return model


@torch.no_grad()
def _try_out(model: Segmenter, crop: tuple[int, ...]) -> None:
    model.eval()(torch.zeros(1, model.config.channels, *crop, device=model.device))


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
    if plan.teacher and plan.teacher.plan and not kit.on_first(lambda: is_saved(run.teacher)):
        with listening(lines.append):
            plan = _fit_teacher(run, catalog, plan, runtime, pace)
    catalog = at_level_of(catalog, plan.model)
    trained_on = catalog.split(*(Catalog.REFITTED if plan.stages[-1].refit else ("train",)))
    model.config = model.config.replace(training=kit.on_first(lambda: summarise(trained_on, model.config)))
    kit.seed_everything(plan.seed, per_process=True)
    with training_kernels(runtime.device, plan.precision, deterministic=plan.deterministic):
        # The log can only be opened at the step that the checkpoint has.
        with listening(lines.append):
            by_gradient = model.family.learns_by_gradient
            loop = (
                Loop(run, plan, model, Feeds(run, catalog, plan, model, options), options, pacer)
                if by_gradient
                else None
            )
            start = loop.state.step if loop else 0
            if start:
                say(f"Resuming from step {start:,} of {plan.steps:,}.")
        sinks = [options.sink] if options.sink else []
        with kit.Logger(run.folder, console=False, resume_from=start, sinks=sinks) as logger, listening(logger.info):
            for line in lines:
                logger.info(line)
            if loop:
                loop.train(logger)
            else:
                plan = fit_memory_bank(run, model, catalog, plan, runtime.clock.elapsed if pacer else None)
            say(f"Saved {run.model} after {duration(runtime.clock.elapsed())}.", verbose=run.to_resume != run.folder)
    return Fitted(loop.plan if loop else plan, start)


def _fit_teacher(run: Run, catalog: Catalog, plan: Plan, runtime: Runtime, pace: Pace | None) -> Plan:
    """Train the plan's teacher, and let it predict. Gives the plan with the lengths that the clock has fixed for both."""
    assert plan.teacher is not None
    say("Training the teacher.")
    inner, inner_runtime = Run(run.teacher_run, inside=run), runtime.for_teacher()
    own = kit.on_first(lambda: Plan.load(inner.plan) if inner.plan.exists() else plan_of_teacher(plan))
    asked = [key.removeprefix(_OF_TEACHER) for key in (pace.asked if pace else ()) if key.startswith(_OF_TEACHER)]
    own_pace = Pace(own.seconds, own.timing, asked) if pace and own.seconds and own.timing else None
    own, _ = fit(inner, catalog, own, build_model(catalog, own, inner_runtime), inner_runtime, pace=own_pace)

    blocks = plan.teacher.blocks
    if pace and "teacher.blocks" not in pace.asked:
        predictions = TeacherPredictions.for_plan(inner.model, at_level_of(catalog, plan.model), runtime.device, plan)
        blocks = len(predictions.fill(deadline=time.monotonic() + pace.timing.encoding))
        say(f"The teacher has predicted {count(blocks, 'image block')}. Training the student.")
    plan = plan.replace(teacher=plan.teacher.replace(plan=own, blocks=blocks))

    def keep() -> None:
        plan.save(run.plan)
        load_segmenter(inner.model).save(run.teacher)
        run.remove_teacher_run()

    kit.on_first(keep)
    return plan
