"""The scores and the report that close a run."""

import copy
from pathlib import Path

from maskwright import kit
from maskwright.datasets.splits.selection import held_out_split, samples_of
from maskwright.models.segmenter import load_segmenter
from maskwright.pages.examples import save_examples
from maskwright.pages.rendering import write_report
from maskwright.pages.scenes import scene_layers
from maskwright.prediction.loading import model_digest
from maskwright.prediction.predictor import Predictor
from maskwright.runs.folder import Run
from maskwright.runs.history import model_to_score
from maskwright.runs.record import DataRecord
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.schema.rate import Rate
from maskwright.schema.scores import ImageScores, Scores, percent
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_samples
from maskwright.support.console import say
from maskwright.support.files import write_csv
from maskwright.workflows.folds import cross_validate
from maskwright.workflows.held_out import described
from maskwright.workflows.rates import measure_rate
from maskwright.workflows.runtime import Runtime


def score_run(run: Run, catalog: Catalog, plan: Plan, folds: int | None, runtime: Runtime) -> Scores:
    """On the held-out split, or by the folds. A test split has the last word over those. Every process must call."""
    if folds:
        scores, counts = cross_validate(run, catalog, plan, folds, runtime)
    if not folds or catalog.split("test"):
        scores, counts = _score_held_out(run, catalog, runtime)
    kit.on_first(lambda: _write_results(run, catalog, scores, counts))
    return scores


def compare_with_teacher(
    run: Run, catalog: Catalog, source: Path, scores: Scores | None, rate: Rate, runtime: Runtime
) -> None:
    """Say both models' rates, and their scores if the student has any. The teacher was copied from `source`."""
    teacher = load_segmenter(run.teacher)
    teacher_rate = measure_rate(teacher, catalog, runtime.device)
    student_line, teacher_line = rate.pace, teacher_rate.pace
    if scores:
        teacher_scores = kit.on_first(lambda: _stored_scores(run, source))
        if teacher_scores is None:
            samples = samples_of(catalog, held_out_split(catalog))
            teacher_scores = count_samples(Predictor.of(teacher, runtime.device), samples, catalog.classes).scores()
        student_line = f"mIoU {percent(scores.miou)}, {student_line}"
        teacher_line = f"mIoU {percent(teacher_scores.miou)}, {teacher_line}"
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
    scenes = scene_layers(catalog, Card.in_folder(run.model))
    if scenes:
        save_examples(run.scenes, scenes)
    write_report(run, run.report, scores)
    say(f"The report is {run.report}.")
