"""Cross-validation: the run's plan once for each fold. Cached features serve all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from maskwright import kit
from maskwright.datasets.splits.holdout import shuffled_groups
from maskwright.errors import count
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.planning.variants import for_fold
from maskwright.prediction.predictor import Predictor
from maskwright.runs.folder import Run, is_saved
from maskwright.runs.history import seen_among
from maskwright.runs.record import DataRecord
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_samples
from maskwright.support.console import say
from maskwright.workflows.fitting import build_model, fit
from maskwright.workflows.runtime import Runtime


class Fold(NamedTuple):
    held_out: list[Sample]
    model: Segmenter
    """Trained on the other folds."""


def deal(samples: tuple[Sample, ...], folds: int) -> list[list[Sample]]:
    """Folds of about one size, with copies of one picture together."""
    parts: list[list[Sample]] = [[] for _ in range(folds)]
    for group in sorted(shuffled_groups(samples), key=len, reverse=True):
        min(parts, key=len).extend(group)
    return parts


def train_folds(run: Run, folder: Path, catalog: Catalog, plan: Plan, folds: int, runtime: Runtime) -> Iterator[Fold]:
    """Each fold of the training images. Its model starts as the run's did, and is kept in `folder`."""
    samples = catalog.split("train")
    plan = for_fold(plan)
    for number, held_out in enumerate(deal(samples, folds), 1):
        say(f"Fold {number} of {folds}")
        fold_run = Run(folder / str(number))
        fold_runtime = runtime.for_fold()
        if not kit.on_first(partial(is_saved, fold_run.model)):
            names = {sample.name for sample in held_out}
            others = replace(catalog, samples=tuple(sample for sample in samples if sample.name not in names))
            model = build_model(others, plan, fold_runtime, started_run=run)
            fit(fold_run, others, plan, model, fold_runtime)
            del model  # Or else it would hold its memory while the saved one predicts.
        yield Fold(held_out, load_segmenter(fold_run.model, fold_runtime.options.module))


def cross_validate(
    run: Run, catalog: Catalog, plan: Plan, folds: int, runtime: Runtime
) -> tuple[Scores, ScoreAccumulator]:
    """One confusion matrix over all training images, each predicted by a model that did not train on it."""
    pooled = ScoreAccumulator(catalog.classes)
    mious = []
    for fold in train_folds(run, run.folds, catalog, plan, folds, runtime):
        counts = count_samples(
            Predictor.of(fold.model, runtime.device), fold.held_out, catalog.classes, report_of=catalog.split("train")
        )
        mious.append(counts.matrix.compute(all_processes=False).miou)
        pooled.add(counts)
    seen = seen_among(catalog.split("train"), set(DataRecord.load(run.data).inherited))
    scores = pooled.scores().replace(split="train", held_out=not seen, folds=tuple(mious), note=_note(mious, seen))
    kit.on_first(lambda: scores.save(Run(run.folds).scores))
    say(str(scores))
    return scores, pooled


def _note(mious: Sequence[float | None], seen: int) -> str:
    percents = [100 * miou for miou in mious if miou is not None]
    note = (
        "Cross-validated: each by a model that did not train on it. "
        f"The folds score {min(percents):.1f} to {max(percents):.1f}."
    )
    if seen:
        note += f" Not held out: the model that this run started from trained on {count(seen, 'image')} of these."
    return note
