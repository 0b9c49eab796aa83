"""Finding out what the planner needs to know, and asking it. Every decision is in the package `planning`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

from torch import nn

from maskwright import kit
from maskwright.errors import MaskwrightError, count
from maskwright.models.backends import training_kernels
from maskwright.models.families import check_plan, completed, family_of
from maskwright.models.kernels import has_int8
from maskwright.models.presets import find_preset
from maskwright.models.starting_weights import StartingWeights
from maskwright.planning.budget import budget_seconds, default_seconds
from maskwright.planning.distillation import Coverage, student_request, teacher_seconds, with_teacher
from maskwright.planning.machine import Machine, NominalSpeed, Speed
from maskwright.planning.model_choice import asked_model, choose_model
from maskwright.planning.planner import make_plan
from maskwright.planning.profile import profile_of
from maskwright.planning.refit import never_on_validation
from maskwright.planning.resampling import choose_resampling
from maskwright.planning.volume_profile import profile_of_volumes
from maskwright.sampling.volumes import as_trained
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import ModelSpec, Plan, Precision
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request
from maskwright.support.cache import cache_limit
from maskwright.support.console import duration, say
from maskwright.training.failures import naming_unrepeatable
from maskwright.training.speed import MeasuredSpeed, best_precision
from maskwright.training.teacher import TeacherPredictions
from maskwright.workflows.runtime import Runtime, download_off_the_clock

_GPU_IN_LAPTOPS = 30
"""A guess: it only decides how finely volumes are resampled, before anything can be timed."""


def plan_run(catalog: Catalog, request: Request, stored: Plan | None, runtime: Runtime) -> Plan:
    """The plan of a new run, said with its reasons. Every process must call, and all get the first one's."""
    if request.teacher:
        plan = _plan_distillation(catalog, request, Path(request.teacher), runtime)
    else:
        plan = stored or _plan_for_budget(catalog, request, runtime)
        plan = plan.override(request.changes)
        _check_kind(catalog, plan.model, "The plan")
        plan = plan.replace(model=completed(plan.model))
    check_plan(plan)
    if plan.model.objects and catalog.objects is None:
        raise MaskwrightError(
            "The plan learns objects, and these labels are classes. Pass --objects, or --set model.objects=false."
        )
    if catalog.own_validation:
        plan = never_on_validation(plan)
    plan = kit.gather(plan.replace(device=runtime.hardware))[0]
    say(f"Plan, for {plan.device}, in {plan.precision}:")
    for topic, reason in plan.reasons.items():
        say(f"  {topic}: {reason}")
    return plan


def _plan_for_budget(catalog: Catalog, request: Request, runtime: Runtime) -> Plan:
    trained = _architecture_of_init(request)
    _check_kind(catalog, trained, "--init")
    if catalog.has_volumes:
        profile = _profile_of_volumes(catalog, request, trained, runtime)
        catalog = as_trained(catalog, profile.volume.spec if profile.volume else None)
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
        int8="precision" not in request.changes and all(kit.gather(has_int8(runtime.device))),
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
        made_for, found = ("volumes", "pictures") if is_for_volumes else ("pictures", "volumes")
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

    if request.steps is None:
        seconds = request.seconds or default_seconds(sum(sample.window.area for sample in catalog.split("train")))
        seconds *= kit.world_size() * _GPU_IN_LAPTOPS if runtime.device.type == "cuda" else 1
    else:
        seconds = NominalSpeed(request.steps).left()
    asked = asked_model(request)
    in_3d = 3 in family_of(asked).dimensions if asked else None
    if isinstance(runtime.options.module, nn.Module):
        in_3d = any(isinstance(layer, nn.Conv3d) for layer in runtime.options.module.modules())
    return profile_of_volumes(catalog, *choose_resampling(catalog, request, in_3d=in_3d, seconds=seconds))


def _architecture_of_init(request: Request) -> ModelSpec | None:
    init = request.changes.get("init")
    card = StartingWeights.find(Path(str(init))).card if init else None
    return card.model if card else None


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
    """The teacher in `folder` predicts for its share of the time, and the student is planned for the rest."""
    download_off_the_clock(find_preset(request.model), runtime.clock)
    teacher = TeacherPredictions(folder, catalog, runtime.device, best_precision(runtime.device))
    deadline = time.monotonic() + teacher_seconds(request, has_unlabelled=bool(teacher.unlabelled))
    predicted = teacher.fill(deadline=deadline)
    coverage = Coverage(len(predicted), unlabelled=len(teacher.unlabelled), labelled=len(teacher.labelled))
    student = _plan_for_budget(catalog, student_request(request, runtime.clock.elapsed()), runtime)
    return with_teacher(student, request, Card.in_folder(folder), coverage)
