"""`train` reads, plans, trains and scores. `resume` goes on with that."""

import hashlib
import os
import time as clock
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from maskwright.commands.flags import DataFlags, data_options
from maskwright.datasets.reading import read_data, with_unlabelled
from maskwright.distributed.launcher import in_processes
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.presets import find_preset
from maskwright.planning.budget import parse_time
from maskwright.runs.folder import DataRecord, Run
from maskwright.runs.history import run_data
from maskwright.runs.ownership import Claim, relink
from maskwright.schema.plan import Plan
from maskwright.schema.results import TrainResult
from maskwright.schema.scores import Scores
from maskwright.support.console import say
from maskwright.support.files import PathLike
from maskwright.support.signals import handling, stop_now
from maskwright.training.options import Options

if TYPE_CHECKING:
    from torch import Tensor, nn


@in_processes
def train(
    data: PathLike,
    *,
    out: PathLike | None = None,
    time: str | float | timedelta | None = None,
    steps: int | None = None,
    model: "str | nn.Module" = "auto",
    seed: int | None = None,
    device: str = "auto",
    processes: int = 1,
    workers: int | None = None,
    micro_batch: int | None = None,
    compile: bool = False,
    profile: bool = False,
    deterministic: bool = False,
    init: PathLike | None = None,
    plan: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    checkpoint_every: int | None = None,
    folds: int | None = None,
    score: bool = True,
    dry_run: bool = False,
    overwrite: bool = False,
    loss: "Callable[[Tensor, Tensor], Tensor] | None" = None,
    sink: Callable[[int, dict[str, float]], None] | None = None,
    **flags: Unpack[DataFlags],
) -> TrainResult:
    """Train the best model that `time` or `steps` allow on the folder `data`, and save it in the run `out`.

    The options are those of the command. `set` maps keys of the plan, such as `model.scale`, to values.
    `model` may be a module from normalised pixels [batch, bands, height, width] to logits. `loss` takes logits and
    int64 class indices, with -1 for no label. `sink` is called with each logged step and its values.
    On an unfinished run, the same call goes on from the last checkpoint.
    """
    started = clock.monotonic()
    seconds = None if time is None else parse_time(time)
    _check_call(out, seconds, steps, model, plan, folds, dry_run)
    how = Options(workers, micro_batch, compile, profile, loss, sink)
    if folds and not score:
        raise MaskwrightError("--folds is a way to score, so it cannot go with --no-score.")
    options = data_options(data, flags)
    given = {
        "seed": seed,
        "checkpoint_every": checkpoint_every,
        "deterministic": deterministic or None,
        "init": None if init is None else os.path.abspath(init),
    }
    changes = {key: value for key, value in given.items() if value is not None} | dict(set or {})
    stored = None if plan is None else Plan.load(Path(plan))
    if folds and stored and stored.teacher:
        raise MaskwrightError("A teacher has seen every fold, so --folds cannot go with a plan that has one.")
    name = model if isinstance(model, str) else "custom"
    asked = {
        "--time": seconds,
        "--steps": steps,
        "--model": name,
        "--folds": folds,
        "--plan": stored and hashlib.sha256(stored.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:16],
        "loss=": loss and "your own",
    }
    request = {key: str(value) for key, value in (asked | changes).items() if value is not None}

    from maskwright import kit
    from maskwright.distributed.process_group import join_process_group
    from maskwright.workflows.session import Session
    from maskwright.workflows.training import Job

    with handling(stop_now), Claim(Run(Path(out or ""))) as claim, join_process_group(device) as found:
        resuming = not dry_run and kit.on_first(lambda: claim.is_unfinished(overwrite=overwrite, score=score))
        session = Session(found, started, how, None if isinstance(model, str) else model)
        job = Job(session, claim, folds, score)
        catalog = job.read(lambda: read_data(data, options))
        record = DataRecord.of(catalog, request)
        if resuming:
            return job.go_on(catalog, record)
        planned = job.plan(
            catalog, lambda: (stored or session.make_plan(catalog, name, seconds, steps, changes)).override(changes)
        )
        return TrainResult(run=None, plan=planned) if dry_run else job.start(catalog, record, planned)


@in_processes
def resume(
    run: PathLike,
    data: PathLike | None = None,
    *,
    device: str = "auto",
    processes: int = 1,
    workers: int | None = None,
    micro_batch: int | None = None,
    compile: bool = False,
    profile: bool = False,
    score: bool = True,
    module: "nn.Module | None" = None,
    loss: "Callable[[Tensor, Tensor], Tensor] | None" = None,
    sink: Callable[[int, dict[str, float]], None] | None = None,
) -> TrainResult:
    """Go on exactly where the run stopped, on any number of processes. A finished run is left as it is.

    `data` says where the run's data is, if it has moved. A run of your own `module` or `loss` needs them again.
    """
    started, folder = clock.monotonic(), Run(Path(run))
    how = Options(workers, micro_batch, compile, profile, loss, sink)
    if not folder.plan.is_file() or not folder.data.is_file():
        raise FileError(folder.folder, "holds no run that has started. Start one with `maskwright train`.")

    from maskwright import kit
    from maskwright.distributed.process_group import join_process_group
    from maskwright.workflows.session import Session
    from maskwright.workflows.training import Job

    with handling(stop_now), Claim(folder) as claim, join_process_group(device) as found:
        kit.on_first(claim.exists)
        was = DataRecord.load(folder.data)
        if kit.on_first(folder.scores.exists):
            if data is not None:
                moved = with_unlabelled(read_data(*run_data(was, data)), was.unlabelled)
                kit.on_first(lambda: relink(folder, DataRecord.of(moved, was.request)))
            say(f"{run} has finished already." + f" Its data is now in {data}." * (data is not None))
            plan, scores = Plan.load(folder.plan), Scores.load(folder.scores)
            return TrainResult(run=folder.folder, plan=plan, steps=plan.steps, resumed_from=plan.steps, scores=scores)
        root, options = run_data(was, data)
        folds = int(was.request["--folds"]) if "--folds" in was.request else None
        job = Job(Session(found, started, how, module), claim, folds, score)
        catalog = job.read(lambda: with_unlabelled(read_data(root, options), was.unlabelled))
        request = {key: value for key, value in was.request.items() if key != "loss="}
        return job.go_on(catalog, DataRecord.of(catalog, request | ({"loss=": "your own"} if loss else {})))


def _check_call(
    out: PathLike | None,
    seconds: float | None,
    steps: int | None,
    model: object,
    plan: PathLike | None,
    folds: int | None,
    dry_run: bool,
) -> None:
    if out is None and not dry_run:
        raise MaskwrightError("Name the run's folder with --out.")
    if sum(budget is not None for budget in (seconds, steps, plan)) > 1:
        raise MaskwrightError("Give only one of --time, --steps and --plan. To change a plan's steps, use --set.")
    for flag, value, least in (("--steps", steps, 1), ("--folds", folds, 2)):
        if value is not None and value < least:
            raise MaskwrightError(f"{flag} must be at least {least}.")
    if isinstance(model, str) and model != "auto":
        find_preset(model)
        if plan is not None:
            raise MaskwrightError("A plan names its own model. Leave out --model, or change the plan with --set.")
