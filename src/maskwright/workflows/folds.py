"""Cross-validation: the run's plan once for each fold. Cached features serve all of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from maskwright import kit
from maskwright.datasets.splits.folds import deal
from maskwright.datasets.splits.seen import seen_among
from maskwright.errors import MaskwrightError, count
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.planning.variants import for_fold
from maskwright.prediction.predictor import Predictor
from maskwright.runs.folder import Run, is_saved
from maskwright.runs.record import DataRecord
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.schema.sample import Sample
from maskwright.schema.scores import ImageScores, Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_samples, target_of_labels
from maskwright.support.console import say
from maskwright.workflows.fitting import build_model, fit
from maskwright.workflows.held_out import flattery, of_sparse_labels, related_among
from maskwright.workflows.runtime import Runtime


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
    plan = for_fold(plan)
    for number, fold in enumerate(deal(catalog, folds), 1):
        others = replace(fold, samples=fold.split("train"))
        if not any(sample.pixels.any() for sample in others.samples):
            raise MaskwrightError(f"Fold {number} leaves no label to train on beyond its gap. Use more --folds.")
        say(f"Fold {number} of {folds}")
        fold_run = _run_of_fold(folder, number)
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

    def counted(fold: Fold) -> CountedFold:
        predictor = Predictor.of(fold.model, runtime.device)
        counts = count_samples(predictor, fold.held_out, catalog.classes, report_of=catalog.split("train"))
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
    folds = [(fold, _run_of_fold(run.folds, number)) for number, fold in enumerate(dealt, 1)]
    return folds if all(_was_scored_on(fold_run, fold.split("val")) for fold, fold_run in folds) else []


def _run_of_fold(folder: Path, number: int) -> Run:
    return Run(folder / str(number))


def _was_scored_on(run: Run, samples: Sequence[Sample]) -> bool:
    if not run.images.exists() or not is_saved(run.model):
        return False
    scored = {image.digest for image in ImageScores.load(run.images).images}
    return scored == {part.digest for sample in samples for part in sample.each_part()}


def pool_folds(run: Run, catalog: Catalog, folds: Iterable[CountedFold]) -> tuple[Scores, ScoreAccumulator]:
    samples = catalog.split("train")
    pooled = ScoreAccumulator(target_of_labels(catalog.classes, (sample.sources for sample in samples)))
    mious, related = [], 0
    for fold in folds:
        mious.append(fold.counts.matrix.compute(all_processes=False).miou)
        pooled.add(fold.counts)
        related += related_among(fold.held_out, fold.trained_on)
    seen = seen_among(samples, catalog, DataRecord.load(run.data).seen_earlier())
    note = _note(mious, seen) + of_sparse_labels(samples)
    scores = pooled.scores().replace(split="train", held_out=not seen, folds=tuple(mious), note=note)
    return scores.replace(leak=flattery(samples, related)), pooled


def _note(mious: Sequence[float | None], seen: int) -> str:
    percents = [100 * miou for miou in mious if miou is not None]
    note = (
        "Cross-validated: each by a model that did not train on it. "
        f"The folds score {min(percents):.1f} to {max(percents):.1f}."
    )
    if seen:
        note += f" Not held out: the model that this run started from trained on {count(seen, 'image')} of these."
    return note
