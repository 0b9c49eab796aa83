"""The way of a run, from top to bottom: read, plan, start, fit, score. `train`, `resume` and `distill` all take it.

Every process runs all of it. Only the first locks and writes the run's folder.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from maskwright import kit
from maskwright.datasets.splits.seen import traces_of
from maskwright.distributed.process_group import join_process_group
from maskwright.errors import FileError, MaskwrightError
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.pages.model_card import write_model_card
from maskwright.planning.pacing import Pace
from maskwright.runs.folder import MODEL_README, Run, is_saved, missing_model
from maskwright.runs.history import inherited_by, run_data
from maskwright.runs.ownership import is_unfinished, lock_existing, lock_new, relink, reset
from maskwright.runs.record import DataRecord
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.schema.rate import Rate
from maskwright.schema.request import Request
from maskwright.schema.results import TrainResult
from maskwright.schema.scores import Scores
from maskwright.support.console import listening, say
from maskwright.support.files import PathLike
from maskwright.support.signals import handling, stop_now
from maskwright.training.options import Options
from maskwright.workflows.final_scores import compare_with_teacher, score_run
from maskwright.workflows.fitting import build_model, fit
from maskwright.workflows.maps import has_maps, write_maps
from maskwright.workflows.planning import plan_run
from maskwright.workflows.rates import record_rate
from maskwright.workflows.runtime import Runtime
from maskwright.workflows.training_data import DataSource, read_for_training

_SECONDS_TO_APPEAR = 30
"""A network disk can take a while to show a new file."""
_POLL_SECONDS = 0.5


def train_run(
    run: Run,
    source: DataSource,
    request: Request,
    options: Options,
    *,
    started: float,
    stored_plan: Plan | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> TrainResult:
    """Start the run, or go on with it if it is unfinished. `started` is when the command did, on the monotonic clock."""
    with handling(stop_now), ExitStack() as locks, join_process_group(options.device) as device, _transcript() as said:
        runtime = Runtime.of(device, options, started)
        exists = not dry_run and kit.on_first(lambda: lock_existing(run, locks))
        resuming = exists and not overwrite and kit.on_first(lambda: is_unfinished(run, score=options.score))

        catalog = read_for_training(source, request.folds)
        if resuming:
            return _go_on(run, catalog, request, runtime, said)

        plan = plan_run(catalog, request, stored_plan, runtime)
        if dry_run:
            return TrainResult(run=None, plan=plan)

        # All that can refuse the plan comes before anything is written.
        model = build_model(catalog, plan, runtime)
        teacher = _load_teacher(plan, catalog)
        record = DataRecord.of(catalog, request, source.unlabelled)
        record = record.inheriting(inherited_by(plan)).replace(traces=traces_of(catalog))
        if not exists:
            kit.on_first(lambda: lock_new(run, locks))
        kit.on_first(lambda: _start(run, record, plan, model, teacher))
        _require_on_every_host(run)

        plan, _ = fit(run, catalog, plan, model, runtime, said, None if stored_plan else _pace(plan, request))
        return _finish(run, catalog, plan, request, runtime, resumed_from=0)


def resume_run(run: Run, moved_to: PathLike | None, options: Options, *, started: float) -> TrainResult:
    """Go on with the data and the request that the run has on record."""
    with handling(stop_now), ExitStack() as locks, join_process_group(options.device) as device, _transcript() as said:
        kit.on_first(lambda: lock_existing(run, locks))
        was = DataRecord.load(run.data)
        if kit.on_first(run.scores.exists):
            return _already_finished(run, was, moved_to, Runtime.of(device, options, started))

        request = replace(was.request, custom_loss=options.loss is not None, custom_augment=options.augment is not None)
        catalog = read_for_training(_source_on_record(was, moved_to), request.folds)
        return _go_on(run, catalog, request, Runtime.of(device, options, started), said)


def _pace(plan: Plan, request: Request) -> Pace | None:
    """Only the command that made a plan for its time budget watches the clock. Any other runs the plan as it stands."""
    if plan.seconds is None or plan.timing is None or "seconds" in request.changes:
        return None
    return Pace(plan.seconds, plan.timing, asked=request.changes.keys())


def _start(run: Run, record: DataRecord, plan: Plan, model: Segmenter, teacher: Segmenter | None) -> None:
    """Write all that the run needs in order to go on by itself."""
    reset(run, record)
    if plan.init:
        model.save(run.initial_model)
    if teacher:
        teacher.save(run.teacher)
    plan.save(run.plan)


def _go_on(run: Run, catalog: Catalog, request: Request, runtime: Runtime, said: Sequence[str]) -> TrainResult:
    catalog = DataRecord.load(run.data).with_held_out(catalog)
    kit.on_first(lambda: relink(run, DataRecord.of(catalog, request)))
    plan = Plan.load(run.plan)
    if kit.on_first(lambda: is_saved(run.model)):
        start = plan.steps
    else:
        say(f"Training on {runtime.hardware}, in {plan.precision}.")
        model = build_model(catalog, plan, runtime, started_run=run)
        _, start = fit(run, catalog, plan, model, runtime, said)
    return _finish(run, catalog, plan, request, runtime, resumed_from=start)


def _finish(
    run: Run, catalog: Catalog, plan: Plan, request: Request, runtime: Runtime, *, resumed_from: int
) -> TrainResult:
    seconds = runtime.clock.elapsed()
    with _appending_to_log(run):
        rate = record_rate(run, catalog, request.fps, runtime)
        scores = score_run(run, catalog, plan, request.folds, runtime) if runtime.options.score else None
        kit.on_first(lambda: write_model_card(run.model, scores))
        if scores:
            kit.on_first(lambda: write_maps(run, catalog, rate, runtime))
            kit.on_first(lambda: scores.save(run.scores))  # Last, since the run then counts as finished.
        if request.teacher:
            compare_with_teacher(run, catalog, Path(request.teacher), scores, rate, runtime)
    return TrainResult(
        run=run.folder,
        plan=plan,
        steps=plan.steps,
        resumed_from=resumed_from,
        seconds=seconds,
        scores=scores,
        fps=rate.fps,
    )


def _already_finished(run: Run, was: DataRecord, moved_to: PathLike | None, runtime: Runtime) -> TrainResult:
    """The place of its data can still change, and a model card or maps that it lacks are written."""
    if not is_saved(run.model):
        raise missing_model(run)
    if moved_to is None:
        say(f"{run.folder} has finished already.")
    else:
        catalog = was.with_held_out(_source_on_record(was, moved_to).read())
        kit.on_first(lambda: relink(run, DataRecord.of(catalog, was.request)))
        say(f"{run.folder} has finished already. Its data is now in {moved_to}.")
    plan = Plan.load(run.plan)
    scores = Scores.load(run.scores)
    rate = Rate.load(run.rate) if run.rate.exists() else None
    if rate and was.cuts and kit.on_first(lambda: not has_maps(run, len(was.trained_on(refitted=True)), rate)):
        try:
            catalog = was.with_held_out(_source_on_record(was, moved_to).read())
            kit.on_first(lambda: write_maps(run, catalog, rate, runtime))
        except MaskwrightError as error:
            say(f"  warning: the run lacks its maps, and they cannot be written. {error}")
    if kit.on_first(lambda: not (run.model / MODEL_README).exists()):
        kit.on_first(lambda: write_model_card(run.model, scores))
    fps = rate.fps if rate else None
    return TrainResult(run=run.folder, plan=plan, steps=plan.steps, resumed_from=plan.steps, scores=scores, fps=fps)


def _source_on_record(record: DataRecord, moved_to: PathLike | None) -> DataSource:
    root, options = run_data(record, moved_to)
    return DataSource(root, options, record.unlabelled)


def _load_teacher(plan: Plan, catalog: Catalog) -> Segmenter | None:
    if plan.teacher is None:
        return None
    teacher = load_segmenter(Path(plan.teacher.model))
    if teacher.card.classes.names != catalog.classes.names:
        raise MaskwrightError("The plan's teacher has other classes than this data. Use --set teacher=null.")
    return teacher


def _require_on_every_host(run: Run) -> None:
    if not all(kit.gather(_appears(run.plan))):
        raise FileError(run.folder, "is not seen by every host. Put it on a disk that all of them share.")


def _appears(path: Path) -> bool:
    """Listing the folder makes a network disk look again."""
    for _ in range(round(_SECONDS_TO_APPEAR / _POLL_SECONDS)):
        if path.parent.is_dir() and path in path.parent.iterdir():
            return True
        time.sleep(_POLL_SECONDS)
    return False


@contextmanager
def _transcript() -> Iterator[list[str]]:
    """The lines that have been said so far, for the run's log once it has one."""
    lines: list[str] = []
    with listening(lines.append):
        yield lines


@contextmanager
def _appending_to_log(run: Run) -> Iterator[None]:
    with run.log.open("a", encoding="utf-8") as log, listening(lambda line: print(line, file=log, flush=True)):
        yield
