"""A run from top to bottom: read, plan, start, fit, score. `train`, `resume` and `distill` all take this way.

Every process runs all of it. Only the first locks and writes the run's folder.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from maskwright import kit
from maskwright.data.reading import read_data, with_unlabelled
from maskwright.data.splits.holdout import for_folds, max_folds, with_held_out, with_unseen_held_out
from maskwright.data.splits.leakage import fingerprints_of, inherited_by, seen_by, write_seen
from maskwright.errors import FileError, MaskwrightError, some
from maskwright.models.families import family_of
from maskwright.models.hub import find_model
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.models.starting_weights import StartingWeights
from maskwright.planning.distillation import choose_student
from maskwright.planning.pacing import Pace
from maskwright.planning.table import say_plan
from maskwright.reports.model_card import write_model_card
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.model_config import ModelConfig, refuse_anomaly_detector, refuse_volumes
from maskwright.schema.plan import Plan
from maskwright.schema.request import Request
from maskwright.schema.results import Throughput, TrainResult
from maskwright.schema.run_folder import MODEL_README, Run, before_refit, is_run_record, is_saved, missing_model
from maskwright.schema.run_record import DataRecord, find_record, run_data
from maskwright.schema.scores import Scores
from maskwright.schema.spec import is_spec
from maskwright.support.busy_cores import seconds_waited, yielding_busy_cores
from maskwright.support.cache import cache_key
from maskwright.support.console import aligned, duration, listening, say
from maskwright.support.files import PathLike
from maskwright.support.lock import locked
from maskwright.support.signals import handling, stop_now
from maskwright.training.distributed.process_group import join_process_group
from maskwright.training.evaluation import compare_with_teacher, has_maps, record_throughput, score_run, write_maps
from maskwright.training.fitting import Runtime, build_model, fit, plan_run
from maskwright.training.options import Options

_SECONDS_TO_APPEAR = 30
"""A network disk can take a while to show a new file."""
_POLL_SECONDS = 0.5
_NOTABLE_SCORING_SECONDS = 10


@dataclass(frozen=True)
class DataSource:
    root: PathLike
    options: DataOptions
    unlabelled: str | None = None
    """A folder of further images, for pseudo-labels."""
    teacher: ModelConfig | None = None
    """The data must still have its classes and bands."""
    started: DataRecord | None = None
    """Of the run that goes on."""
    init: str | None = None
    """The weights that the run starts from."""

    def _for_fine_tuning(self, catalog: Catalog, init: Path) -> Catalog:
        config = StartingWeights.find(init).config
        if config:
            refuse_anomaly_detector(config, "--init")
        if config and config.model.objects and catalog.objects is None and self.options.objects is None:
            if any(one.sources.label and one.sources.label.names for one in catalog.samples):
                say("  --init is an instance model, so each shape is read as an object.")
                catalog = read_data(self.root, self.options.replace(objects=True))
            else:
                say(
                    "  warning: --init separates instances, but these masks hold classes, so the new model will not. "
                    "If each value of a mask is an object, pass --objects."
                )
        seen = seen_by(init)
        if not seen.is_complete:
            say("  warning: the training images of --init are not all on record, so no score will count as held out.")
        return with_unseen_held_out(catalog, seen.images)

    def read(self) -> Catalog:
        start = StartingWeights.find(Path(self.init)).config if self.init else None
        follows = start and start.classes.overlap and self.options.overlapping is None and not is_spec(Path(self.root))
        options = self.options.replace(overlapping=True) if follows else self.options
        catalog = read_data(self.root, options, is_stored=bool(self.started or self.teacher))
        if self.init:
            catalog = self._for_fine_tuning(catalog, Path(self.init))
        teacher = self.teacher
        bands = catalog.bands.without_scaling() if teacher and teacher.bands.scaling is None else catalog.bands
        if teacher and (not _has_classes_of(teacher, catalog) or bands != teacher.bands):
            raise FileError(
                self.root, "now has different classes or bands from those that the run trained on. Train the run again."
            )
        return with_unlabelled(catalog, self.unlabelled, self.started, validated=teacher is None)


def _has_classes_of(teacher: ModelConfig, catalog: Catalog) -> bool:
    return (teacher.classes.names, teacher.classes.overlap) == (catalog.classes.names, catalog.classes.overlap)


def read_for_training(source: DataSource, folds: int | None) -> Catalog:
    """Every process must call."""
    catalog = source.read()
    if folds:  # They give the held-out score, so the model can have every image.
        catalog = for_folds(catalog, folds)
        if not catalog.own_validation:
            say("  With --folds, cross-validation replaces that validation split.")
    _check_trainable(catalog, folds)
    for line in ("Data:", *aligned([*catalog.overview(), ("classes", catalog.class_shares())])):
        say(line)
    content = cache_key([(sample.digest, sample.split) for sample in catalog.samples])
    if len(set(kit.gather(content))) > 1:
        raise FileError(catalog.root, "differs between the hosts. Give all of them the same data.")
    return catalog


def _check_trainable(catalog: Catalog, folds: int | None) -> None:
    training = catalog.split("train")
    if not any(sample.pixels.any() for sample in training):
        raise MaskwrightError(f"{catalog.root} has no labelled training image. Check --ignore and the split folders.")
    if folds and max_folds(training) < folds:
        there_are = f"there are {max_folds(training)}"
        raise MaskwrightError(
            f"--folds {folds} needs as many distinct training images, groups or parts, and {there_are}."
        )


def lock_existing(run: Run, locks: ExitStack) -> bool:
    """Whether the folder is a run's. It is then locked until `locks` closes. Raises if it holds something else."""
    if run.folder.exists() and not run.folder.is_dir():
        raise FileError(run.folder, "is a file. Give --out a folder.")
    if is_run_record(run.data):
        locks.enter_context(locked(run.folder))
        return True
    # This is no run, so not even --overwrite may remove what is here.
    strangers = [path.name for path in run.contents() if path.exists()]
    if strangers:
        raise FileError(run.folder, f"is not a run, but holds {some(strangers)}. Choose another --out.")
    return False


def lock_new(run: Run, locks: ExitStack) -> None:
    """Make the folder and lock it. This waits until there is something to write, so a refused call leaves nothing."""
    locks.enter_context(locked(run.folder))
    if run.plan.exists():
        raise FileError(run.folder, "was started by another command meanwhile. Choose another --out.")


def is_unfinished(run: Run, *, score: bool) -> bool:
    """Whether the run has started. Raises if it has finished too, which without `score` takes only its model."""
    if not run.plan.exists():
        return False
    if run.scores.exists() or (is_saved(run.model) and not score):
        raise FileError(run.folder, "holds a finished run. Choose another --out, or replace it with --overwrite.")
    return True


def reset(run: Run, record: DataRecord) -> None:
    """Empty the run, and note its data. It counts as started once its plan is written."""
    run.empty()
    record.save(run.data)


def relink(run: Run, now: DataRecord) -> None:
    """Note where the run's data is now. Any other change to the data or the settings is refused."""
    was = DataRecord.load(run.data)
    differences = was.differences(now)
    if differences:
        raise FileError(
            run.folder,
            f"holds a run that this command does not continue: {'; '.join(differences)}. "
            "Use the original data and settings, choose another --out, or start again with --overwrite.",
        )
    was.replace(root=now.root, options=now.options).save(run.data)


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
        runtime, waited = Runtime.of(device, options, started), seconds_waited()
        exists = not dry_run and kit.on_first(lambda: lock_existing(run, locks))
        resuming = exists and not overwrite and kit.on_first(lambda: is_unfinished(run, score=options.score))

        if resuming:
            was = DataRecord.load(run.data)
            objects = (
                was.options.objects
                if source.options.objects is None and Plan.load(run.plan).init
                else source.options.objects
            )
            source = replace(source, options=source.options.replace(objects=objects), started=was)
        else:
            source = replace(source, init=request.changes.get("init", stored_plan and stored_plan.init))
        catalog = read_for_training(source, request.folds)
        locks.enter_context(yielding_busy_cores())  # Not before, since reading forks only without threads.
        if resuming:
            return _go_on(run, catalog, request, runtime, said)

        read = runtime.clock.elapsed()
        plan = plan_run(catalog, request, stored_plan, runtime)
        pace = None if stored_plan else _pace(plan, request)
        say_plan(plan, runtime.hardware, pace)
        if dry_run:
            return TrainResult(run=None, plan=plan)

        # All that can refuse the plan comes before anything is written.
        model = build_model(catalog, plan, runtime)
        teacher = _load_teacher(plan, catalog)
        record = DataRecord.of(catalog, request, source.unlabelled)
        record = record.inheriting(inherited_by(plan)).replace(traces=fingerprints_of(catalog))
        if not exists:
            kit.on_first(lambda: lock_new(run, locks))
        kit.on_first(lambda: _start(run, record, plan, model, teacher))
        _require_on_every_host(run)

        planned = runtime.clock.elapsed()
        plan, _ = fit(run, catalog, plan, model, runtime, said, pace)
        saved = runtime.clock.elapsed()
        phases = {"start-up and reading": read, "planning": planned - read, "training": saved - planned}
        if pace and (overrun := pace.overrun(phases, seconds_waited() - waited, compiled=options.compile)):
            with _appending_to_log(run):
                say(f"  warning: {overrun}")
        result = _finish(run, catalog, plan, request, runtime, resumed_from=0)
        if pace and options.score and (after := runtime.clock.elapsed() - saved) > _NOTABLE_SCORING_SECONDS:
            say(f"Scoring took {duration(after)}, on top of the budget. --no-score leaves it out.")
        return result


def resume_run(run: Run, moved_to: PathLike | None, options: Options, *, started: float) -> TrainResult:
    """Go on with the data and the request that the run has on record."""
    with handling(stop_now), ExitStack() as locks, join_process_group(options.device) as device, _transcript() as said:
        kit.on_first(lambda: lock_existing(run, locks))
        was = DataRecord.load(run.data)
        if kit.on_first(run.scores.exists):
            return _already_finished(run, was, moved_to, Runtime.of(device, options, started))

        request = was.request.replace(custom_loss=options.loss is not None, custom_augment=options.augment is not None)
        catalog = read_for_training(_source_on_record(was, moved_to), request.folds)
        locks.enter_context(yielding_busy_cores())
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
    catalog = with_held_out(DataRecord.load(run.data), catalog)
    kit.on_first(lambda: relink(run, DataRecord.of(catalog, request)))
    plan = Plan.load(run.plan)
    if kit.on_first(lambda: is_saved(run.model)):
        start = plan.steps
    else:
        say_plan(plan, runtime.hardware)
        model = build_model(catalog, plan, runtime, started_run=run)
        plan, start = fit(run, catalog, plan, model, runtime, said)
    return _finish(run, catalog, plan, request, runtime, resumed_from=start)


def _finish(
    run: Run, catalog: Catalog, plan: Plan, request: Request, runtime: Runtime, *, resumed_from: int
) -> TrainResult:
    seconds = runtime.clock.elapsed()
    kit.on_first(lambda: write_seen(run))
    with _appending_to_log(run):
        throughput = record_throughput(run, catalog, request.fps, runtime)
        scores = score_run(run, catalog, plan, request.folds, runtime) if runtime.options.score else None
        kit.on_first(lambda: write_model_card(run.model, scores))
        if scores:
            kit.on_first(lambda: write_maps(run, catalog, throughput, runtime))
            kit.on_first(lambda: scores.save(run.scores))  # Last, since the run then counts as finished.
        if request.teacher:
            compare_with_teacher(run, catalog, Path(request.teacher), scores, throughput, runtime)
    return TrainResult(
        run=run.folder,
        plan=plan,
        steps=plan.steps,
        resumed_from=resumed_from,
        seconds=seconds,
        scores=scores,
        fps=throughput.fps,
    )


def _already_finished(run: Run, was: DataRecord, moved_to: PathLike | None, runtime: Runtime) -> TrainResult:
    """The place of its data can still change, and a model card or maps that it lacks are written."""
    if not is_saved(run.model):
        raise missing_model(run)
    if moved_to is None:
        say(f"{run.folder} has finished already.")
    else:
        catalog = with_held_out(was, _source_on_record(was, moved_to).read())
        kit.on_first(lambda: relink(run, DataRecord.of(catalog, was.request)))
        say(f"{run.folder} has finished already. Its data is now in {moved_to}.")
    plan = Plan.load(run.plan)
    scores = Scores.load(run.scores)
    throughput = Throughput.load(run.rate) if run.rate.exists() else None
    images = len(was.trained_on(refitted=True))
    if throughput and was.cuts and kit.on_first(lambda: not has_maps(run, images, throughput)):
        try:
            catalog = with_held_out(was, _source_on_record(was, moved_to).read())
            kit.on_first(lambda: write_maps(run, catalog, throughput, runtime))
        except MaskwrightError as error:
            say(f"  warning: the run lacks its maps, and they cannot be written. {error}")
    if kit.on_first(lambda: not (run.model / MODEL_README).exists()):
        kit.on_first(lambda: write_model_card(run.model, scores))
    fps = throughput.fps if throughput else None
    return TrainResult(run=run.folder, plan=plan, steps=plan.steps, resumed_from=plan.steps, scores=scores, fps=fps)


def _source_on_record(record: DataRecord, moved_to: PathLike | None) -> DataSource:
    root, options = run_data(record, moved_to)
    return DataSource(root, options, record.unlabelled, started=record)


def _load_teacher(plan: Plan, catalog: Catalog) -> Segmenter | None:
    if plan.teacher is None or plan.teacher.model is None:
        return None
    teacher = load_segmenter(Path(plan.teacher.model))
    if not _has_classes_of(teacher.config, catalog):
        raise MaskwrightError("The classes of the plan's teacher differ from this data's. Use --set teacher=null.")
    return teacher


def _require_on_every_host(run: Run) -> None:
    if not all(kit.gather(_appears(run.plan))):
        raise FileError(run.folder, "is not visible on every host. Put it on a shared file system.")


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


def distill_run(
    teacher: Path,
    run: Run,
    unlabelled: str | None,
    request: Request,
    options: Options,
    *,
    started: float,
    skip_bad: bool,
    overwrite: bool,
) -> TrainResult:
    """Train `run` on what the run `teacher` trained on, and on the images in `unlabelled`."""
    folder = Path(os.path.abspath(find_model(teacher)))
    record = find_record(folder)
    config = ModelConfig.in_folder(folder)
    refuse_volumes(config, "`distill`")
    refuse_anomaly_detector(config, "`distill`")
    if record is None:
        raise FileError(teacher, "is a model without its run, so its labels are unknown. Pass the run's folder.")
    if family_of(config.model).needs_module:
        raise MaskwrightError("`distill` cannot load a module of your own as the teacher.")
    if run.folder.resolve() == folder.parent.resolve():
        raise FileError(run.folder, "is the teacher's own run. Choose another --out.")

    request = request.replace(model=choose_student(request.model, config), teacher=str(before_refit(folder)))
    root, data_options = run_data(record, None)
    if skip_bad:
        data_options = data_options.replace(skip_bad=True)
    source = DataSource(root, data_options, unlabelled, teacher=config)
    return train_run(run, source, request, options, started=started, overwrite=overwrite)
