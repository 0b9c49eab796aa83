"""What closes a run: its throughput, its held-out or cross-validated scores, its report and its maps."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from maskwright import kit
from maskwright.data.splits.holdout import deal, held_out_split, never_learned, samples_of
from maskwright.errors import MaskwrightError, count
from maskwright.inference.model import ModelOptions, model_digest, open_model, prediction_identity
from maskwright.inference.output_folder import Job, OutputFolder, outputs_named
from maskwright.inference.pipeline import run_jobs
from maskwright.inference.predictor import Predictor, seconds_per_image
from maskwright.io.ledger import Ledger
from maskwright.io.sides import at_level, each_part
from maskwright.models.backends import describe_device
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.planning.planner import without_refits
from maskwright.planning.profile import typical_size
from maskwright.reports.examples import save_examples, scene_layers
from maskwright.reports.pages import write_report
from maskwright.schema.catalog import Catalog
from maskwright.schema.counts import ImageScores, classes_in, measure
from maskwright.schema.metrics import percent
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import PRECISION_NAMES, Plan
from maskwright.schema.results import Throughput
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.run_record import DataRecord, model_to_score
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_samples, target_of_labels
from maskwright.scoring.provenance import described, flattery, is_held_out, of_sparse_labels, related_among
from maskwright.support.console import command_line, duration, progress, say
from maskwright.support.files import mark_derived, write_csv
from maskwright.training.fitting import Runtime, build_model, fit

_MAX_SECONDS = 300


def measure_throughput(model: Segmenter, catalog: Catalog, device: torch.device) -> Throughput:
    """In the first process, while the others wait."""

    def timed() -> Throughput:
        predictor, training = Predictor.of(model, device), catalog.split("train")
        volume, slices = model.config.model.volume, None
        if volume:
            scans = sorted((sample.scan for sample in training if sample.scan), key=lambda scan: math.prod(scan.shape))
            typical = scans[len(scans) // 2]
            slices, height, width = typical.shape
            seconds = seconds_per_image(predictor, volume.prepared_shape(typical))
        else:
            training = tuple(_as_seen(sample, model.config) for sample in training)
            height, width = typical_size([(sample.height, sample.width) for sample in training])
            seconds = seconds_per_image(predictor, (height, width))
        return Throughput(
            fps=1 / seconds,
            height=height,
            width=width,
            slices=slices,
            of_slides=catalog.has_slides,
            hardware=describe_device(device),
            arithmetic=PRECISION_NAMES[predictor.precision],
        )

    return kit.on_first(timed)


def _as_seen(sample: Sample, config: ModelConfig) -> Sample:
    spec = config.model
    return at_level(sample, sample.slide.downsample_for(spec.microns, spec.downsample)) if sample.slide else sample


def record_throughput(run: Run, catalog: Catalog, asked_fps: float | None, runtime: Runtime) -> Throughput:
    model = load_segmenter(run.model, copy.deepcopy(runtime.options.module))
    throughput = measure_throughput(model, catalog, runtime.device)
    kit.on_first(lambda: throughput.save(run.rate))
    say(f"The model predicts {throughput}.")
    if asked_fps and throughput.fps < asked_fps:
        say(f"  warning: that is below --fps {asked_fps:g}. The machine is slower now than when the run was planned.")
    return throughput


class Fold(NamedTuple):
    held_out: tuple[Sample, ...]
    trained_on: tuple[Sample, ...]
    model: Segmenter
    """Trained on the other folds."""
    run: Run


class CountedFold(NamedTuple):
    held_out: tuple[Sample, ...]
    trained_on: tuple[Sample, ...]
    counts: ScoreAccumulator


def train_folds(run: Run, folder: Path, catalog: Catalog, plan: Plan, folds: int, runtime: Runtime) -> Iterator[Fold]:
    """Each fold of the training images. Its model starts as the run's did, and is kept in `folder`."""
    plan = without_refits(plan)
    for number, fold in enumerate(deal(catalog, folds), 1):
        others = replace(fold, samples=fold.split("train"))
        if not any(sample.pixels.any() for sample in others.samples):
            raise MaskwrightError(f"Fold {number} leaves no label to train on beyond its gap. Use more --folds.")
        say(f"Fold {number} of {folds}")
        fold_run = _run_of_fold(run, folder, number)
        fold_runtime = runtime.for_fold()
        if not kit.on_first(partial(is_saved, fold_run.model)):
            model = build_model(others, plan, fold_runtime, started_run=run)
            fit(fold_run, others, plan, model, fold_runtime)
            del model  # Or else it would hold its memory while the saved one predicts.
        saved = load_segmenter(fold_run.model, fold_runtime.options.module)
        yield Fold(fold.split("val"), others.samples, saved, fold_run)


def cross_validate(
    run: Run, catalog: Catalog, plan: Plan, folds: int, runtime: Runtime
) -> tuple[Scores, ScoreAccumulator]:
    """One confusion matrix over all training images, each predicted by a model that did not train on it."""
    scored = catalog.split("train") + never_learned(catalog)

    def counted(fold: Fold) -> CountedFold:
        predictor = Predictor.of(fold.model, runtime.device)
        counts = count_samples(predictor, fold.held_out, catalog.classes, report_of=scored)
        kit.on_first(lambda: counts.by_image().save(fold.run.images))
        return CountedFold(fold.held_out, fold.trained_on, counts)

    scores, pooled = pool_folds(run, catalog, map(counted, train_folds(run, run.folds, catalog, plan, folds, runtime)))
    kit.on_first(lambda: scores.save(Run(run.folds).scores))
    say(str(scores))
    return scores, pooled


def saved_folds(run: Run, catalog: Catalog) -> list[tuple[Catalog, Run]]:
    """A run's folds, with each one's own run. None unless each holds out just what it was scored on."""
    stored = Run(run.folds).scores
    if not stored.exists():
        return []
    dealt = deal(catalog, len(Scores.load(stored).folds))
    folds = [(fold, _run_of_fold(run, run.folds, number)) for number, fold in enumerate(dealt, 1)]
    return folds if all(_was_scored_on(fold_run, fold.split("val")) for fold, fold_run in folds) else []


def _run_of_fold(run: Run, folder: Path, number: int) -> Run:
    return Run(folder / str(number), inside=run)


def _was_scored_on(run: Run, samples: Sequence[Sample]) -> bool:
    if not run.images.exists() or not is_saved(run.model):
        return False
    scored = {image.digest for image in ImageScores.load(run.images).images}
    return scored == {part.digest for sample in samples for part in each_part(sample)}


def pool_folds(run: Run, catalog: Catalog, folds: Iterable[CountedFold]) -> tuple[Scores, ScoreAccumulator]:
    samples = catalog.split("train") + never_learned(catalog)
    pooled = ScoreAccumulator(target_of_labels(catalog.classes, (sample.sources for sample in samples)))
    mious, images, related = [], [], 0
    for fold in folds:
        mious.append(fold.counts.matrix.compute(all_processes=False).miou)
        images.append(fold.counts.images)
        pooled.add(fold.counts)
        related += related_among(fold.held_out, fold.trained_on)
    held_out, doubt = is_held_out(samples, catalog, DataRecord.load(run.data).seen_earlier())
    scores, spread = pooled.scores(), ""
    metric = scores.headline.name
    if not scores.leads_with_verdicts:
        by_fold = (measure(metric, own, classes_in(metric, scores)) for own in images if own)
        values = [value for value in by_fold if value is not None]
        spread = f", with {metric} {percent(min(values))} to {percent(max(values))} by fold" if values else ""
    note = f"{len(mious)}-fold cross-validation{spread}. {doubt}".rstrip() + of_sparse_labels(samples)
    scores = scores.replace(split="train", held_out=held_out, folds=tuple(mious), note=note)
    return scores.replace(leak=flattery(samples, related)), pooled


def score_run(run: Run, catalog: Catalog, plan: Plan, folds: int | None, runtime: Runtime) -> Scores:
    """On the held-out split, or by the folds. A test split has the last word over those. Every process must call."""
    if folds:
        scores, counts = cross_validate(run, catalog, plan, folds, runtime)
    if not folds or catalog.split("test"):
        scores, counts = _score_held_out(run, catalog, runtime)
    kit.on_first(lambda: _write_results(run, catalog, scores, counts))
    return scores


def compare_with_teacher(
    run: Run, catalog: Catalog, source: Path, scores: Scores | None, rate: Throughput, runtime: Runtime
) -> None:
    """Say both models' rates, and their scores if the student has any. The teacher was copied from `source`."""
    teacher = load_segmenter(run.teacher)
    teacher_throughput = measure_throughput(teacher, catalog, runtime.device)
    student_line, teacher_line = rate.pace, teacher_throughput.pace
    if scores:
        teacher_scores = kit.on_first(lambda: _stored_scores(run, source))
        if teacher_scores is None:
            samples = samples_of(catalog, held_out_split(catalog))
            teacher_scores = count_samples(Predictor.of(teacher, runtime.device), samples, catalog.classes).scores()
        student_line = f"{scores.headline.short}, {student_line}"
        teacher_line = f"{teacher_scores.headline.short}, {teacher_line}"
    say(f"Student: {student_line}.\nTeacher: {teacher_line}.")


def _stored_scores(student: Run, source: Path) -> Scores | None:
    """The teacher's own, if they are of these very weights, on the images and labels that the student was scored on."""
    run = Run(source.parent)
    if source != run.model or not run.scores.exists() or model_digest(source) != model_digest(student.teacher):
        return None
    scores = Scores.load(run.scores)
    return scores if _scored_content(student) == _scored_content(run) and not scores.folds else None


def _scored_content(run: Run) -> list[tuple[str, str]]:
    return [(image.name, image.digest) for image in ImageScores.load(run.images).images]


def _score_held_out(run: Run, catalog: Catalog, runtime: Runtime) -> tuple[Scores, ScoreAccumulator]:
    samples = samples_of(catalog, held_out_split(catalog))
    folder = model_to_score(run.model, samples)
    model = load_segmenter(folder, copy.deepcopy(runtime.options.module))
    counts = count_samples(Predictor.of(model, runtime.device), samples, catalog.classes, report_of=samples)
    scores = described(counts.scores(), folder, samples, catalog, DataRecord.load(run.data))
    say(str(scores))
    return scores, counts


def _write_results(run: Run, catalog: Catalog, scores: Scores, counts: ScoreAccumulator) -> None:
    """All but `scores.json`."""
    by_image = counts.by_image()
    by_image.save(run.images)
    write_csv(run.table, by_image.table())
    save_examples(run.examples, counts.examples)
    scenes = scene_layers(catalog, ModelConfig.in_folder(run.model))
    if scenes:
        save_examples(run.scenes, scenes)
    write_report(run, run.report, scores)
    say(f"The report is {run.report}.")


def has_maps(run: Run, scenes: int, rate: Throughput) -> bool:
    """All that `write_maps` would write."""
    return scenes / rate.fps > _MAX_SECONDS or len(Ledger(run.maps).masks()) >= scenes


def write_maps(run: Run, catalog: Catalog, rate: Throughput, runtime: Runtime) -> None:
    """With overlays, as `predict` would write them. For the first process only."""
    if not catalog.cuts:
        return
    scenes = catalog.split(*Catalog.REFITTED)
    seconds = len(scenes) / rate.fps
    if seconds > _MAX_SECONDS:
        command = command_line("predict", run.folder, *scenes[0].sources.images, out=f"{run.folder}-maps")
        say(f"Predicting the whole scenes would take up to {duration(seconds)}. For the first one: {command}")
        return

    options = ModelOptions(module=copy.deepcopy(runtime.options.module))
    predictor = open_model(run.model, runtime.device, options).predictor
    jobs = [Job(replace(scene.sources, label=None), _name(scene)) for scene in scenes]
    mark_derived(run.maps)
    folder = OutputFolder(
        run.maps, outputs_named(mask=True, overlays=True), jobs, predictor.config.classes, rank=0, overwrite=False
    )
    with progress("Mapping", len(jobs)) as advance:
        run_jobs(jobs, predictor, prediction_identity(run.model, predictor.config, options), folder, advance)
    errors, maps = [job.error for job in jobs if job.error], [job.masks.paths[0] for job in jobs if not job.error]
    if errors:
        say(f"  warning: no map was written for {count(len(errors), 'scene')}. {errors[0]}")
    if maps:
        say(f"The map is {maps[0]}." if len(maps) == 1 else f"The maps are in {run.maps}.")


def _name(scene: Sample) -> Path:
    return Path(scene.image.name if Path(scene.name).is_absolute() else scene.name)
