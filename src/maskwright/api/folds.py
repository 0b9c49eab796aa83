"""Cross-validation: the run's plan once for each fold. Cached features serve all of them."""

import copy
from dataclasses import replace

import numpy as np

from maskwright import kit
from maskwright.console import say
from maskwright.inference.model import Predictor
from maskwright.inference.scoring import count_samples, new_matrix, to_scores
from maskwright.models.segmenter import load_segmenter
from maskwright.readers.splits import shuffled_groups
from maskwright.schema.catalog import Catalog, Sample
from maskwright.schema.plan import Plan
from maskwright.schema.run import Run
from maskwright.schema.scores import Scores
from maskwright.training.session import Session


def deal(samples: tuple[Sample, ...], folds: int) -> list[list[Sample]]:
    """Folds of about one size, with copies of one picture together."""
    parts: list[list[Sample]] = [[] for _ in range(folds)]
    for group in sorted(shuffled_groups(samples), key=len, reverse=True):
        min(parts, key=len).extend(group)
    return parts


def cross_validate(session: Session, run: Run, catalog: Catalog, plan: Plan, folds: int) -> Scores:
    """One confusion matrix over all training images, each predicted by a model that did not train on it."""
    samples = catalog.split("train")
    plan = plan.replace(stages=tuple(stage for stage in plan.stages if not stage.refit))
    pooled, each = new_matrix(catalog.classes), []
    for number, held in enumerate(deal(samples, folds), 1):
        say(f"Fold {number} of {folds}")
        fold, names = Run(run.folds / str(number)), {sample.name for sample in held}
        own = replace(session, custom=copy.deepcopy(session.untrained), sink=None)
        if not kit.on_first(fold.model.exists):
            rest = replace(catalog, samples=tuple(sample for sample in samples if sample.name not in names))
            own.fit(fold, rest, plan, own.build(rest, plan), [])
        matrix = new_matrix(catalog.classes)
        count_samples(Predictor(load_segmenter(fold.model, own.custom), session.device), held, catalog.classes, matrix)
        each.append(matrix.compute().miou)
        pooled.add_state(matrix.state_dict())
    spread = np.array([miou for miou in each if miou is not None]) * 100
    note = f"Cross-validated: each by a model that did not train on it. The folds score {spread.min():.1f} to {spread.max():.1f}."
    scores = to_scores(pooled.compute(), catalog.classes, len(samples))
    scores = scores.replace(split="train", held_out=True, folds=tuple(each), note=note)
    kit.on_first(lambda: scores.save(Run(run.folds).scores))
    say(str(scores))
    return scores
