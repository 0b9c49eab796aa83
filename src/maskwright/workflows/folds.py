"""Cross-validation: the run's plan once for each fold. Cached features serve all of them."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskwright import kit
from maskwright.datasets.splits.holdout import shuffled_groups
from maskwright.errors import count
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.prediction.model import Predictor
from maskwright.runs.folder import DataRecord, Run
from maskwright.runs.history import seen_among
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_samples
from maskwright.support.console import say
from maskwright.workflows.session import Session


def deal(samples: tuple[Sample, ...], folds: int) -> list[list[Sample]]:
    """Folds of about one size, with copies of one picture together."""
    parts: list[list[Sample]] = [[] for _ in range(folds)]
    for group in sorted(shuffled_groups(samples), key=len, reverse=True):
        min(parts, key=len).extend(group)
    return parts


def fold_models(
    session: Session, run: Run, folder: Path, catalog: Catalog, plan: Plan, folds: int
) -> Iterator[tuple[list[Sample], Segmenter]]:
    """Each fold of the training images, with a model that trained on the others. The models are kept in `folder`."""
    samples = catalog.split("train")
    plan = plan.replace(stages=tuple(stage for stage in plan.stages if not stage.refit))
    for number, held in enumerate(deal(samples, folds), 1):
        say(f"Fold {number} of {folds}")
        fold, names = Run(folder / str(number)), {sample.name for sample in held}
        own = replace(session, custom=copy.deepcopy(session.untrained), options=replace(session.options, sink=None))
        if not kit.on_first(fold.model.exists):
            rest = replace(catalog, samples=tuple(sample for sample in samples if sample.name not in names))
            own.fit(fold, rest, plan, own.build(rest, plan, run), [])
        yield held, load_segmenter(fold.model, own.custom)


def cross_validate(
    session: Session, run: Run, catalog: Catalog, plan: Plan, folds: int
) -> tuple[Scores, ScoreAccumulator]:
    """One confusion matrix over all training images, each predicted by a model that did not train on it."""
    pooled, each = ScoreAccumulator(catalog.classes), []
    for held, model in fold_models(session, run, run.folds, catalog, plan, folds):
        tally = count_samples(Predictor.of(model, session.device), held, catalog.classes, examples=True)
        each.append(tally.matrix.compute(all_processes=False).miou)
        pooled.add(tally)
    spread = np.array([miou for miou in each if miou is not None]) * 100
    note = f"Cross-validated: each by a model that did not train on it. The folds score {spread.min():.1f} to {spread.max():.1f}."
    if seen := seen_among(catalog.split("train"), set(DataRecord.load(run.data).inherited)):
        note += f" Not held out: the model that this run started from trained on {count(seen, 'image')} of these."
    scores = pooled.scores().replace(split="train", held_out=not seen, folds=tuple(each), note=note)
    kit.on_first(lambda: scores.save(Run(run.folds).scores))
    say(str(scores))
    return scores, pooled
