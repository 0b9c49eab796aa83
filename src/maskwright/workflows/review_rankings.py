"""The two rankings of `review`, with their pictures: labels to check, and images to label next."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from maskwright.datasets.splits.folds import most_folds
from maskwright.errors import count
from maskwright.models.segmenter import Segmenter
from maskwright.pages.pictures import side_by_side
from maskwright.prediction.predictor import Predictor
from maskwright.rasters.display.colors import palette
from maskwright.rasters.display.previews import preview_of
from maskwright.runs.folder import Run
from maskwright.sampling.features import FeatureStore
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan, Precision
from maskwright.schema.review import Pick, Suspect
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window
from maskwright.scoring.label_review import (
    Conflict,
    Inspection,
    Pair,
    inspect_sample,
    label_error_scores,
)
from maskwright.strokes.picks import rank_for_labelling
from maskwright.support.cache import ArrayCache
from maskwright.support.console import progress, say
from maskwright.workflows.folds import train_folds
from maskwright.workflows.runtime import Runtime

Pictures = dict[str, np.ndarray]
"""By their path under the run's folder."""

_SUSPECT_PICTURES = 24
_PICK_PICTURES = 12
_MOST_LABELLED = 200
"""New images are compared with about this many labelled ones."""


class _Seen(NamedTuple):
    inspection: Inspection
    embedding: np.ndarray
    """The mean of the model's deepest features."""


class _Judged(NamedTuple):
    sample: Sample
    model: Segmenter
    conflicts: dict[Pair, Conflict]


def find_suspects(
    run: Run, catalog: Catalog, plan: Plan, folds: int, runtime: Runtime
) -> tuple[list[Suspect], Pictures]:
    judged = _judge(run, catalog, plan, folds, runtime)
    errors = label_error_scores([image.conflicts for image in judged])
    ranked = sorted(zip(judged, errors, strict=True), key=lambda item: (-item[1].score, item[0].sample.title))
    suspects, pictures = [], {}
    for place, (image, (score, pair)) in enumerate(ranked):
        suspect = _suspect(image, score, pair, catalog.classes.names)
        if pair and place < _SUSPECT_PICTURES:
            name = _picture_name(run, "suspect", place)
            pictures[name] = _picture(image, image.conflicts[pair].box, plan.precision, catalog)
            suspect = suspect.replace(picture=name)
        suspects.append(suspect)
    return suspects, pictures


def _judge(run: Run, catalog: Catalog, plan: Plan, folds: int, runtime: Runtime) -> list[_Judged]:
    folds = min(folds, most_folds(catalog.samples))
    if folds < 2:
        say("With one image no model can be trained without it, so its label cannot be judged.")
        return []
    judged = []
    with tempfile.TemporaryDirectory() as temporary:
        for samples, _, model, _ in train_folds(run, Path(temporary), catalog, plan, folds, runtime):
            model.to(runtime.device)
            held_out = [part for sample in samples for part in sample.each_part()]
            for sample, seen in zip(held_out, _inspect(model, plan.precision, held_out, catalog), strict=True):
                judged.append(_Judged(sample, model, seen.inspection.conflicts()))
    return judged


def _suspect(image: _Judged, score: float, pair: Pair | None, names: Sequence[str]) -> Suspect:
    sample = image.sample
    if pair is None:
        return Suspect(image=sample.name, score=score, reason="The model contradicts none of it.", box=None)
    conflict = image.conflicts[pair]
    top, left, height, width = conflict.box
    box = Window(top, left, min(height, sample.height - top), min(width, sample.width - left)).inside(sample.window)
    labelled, predicted = (names[index] for index in pair)
    reason = f"{conflict.area:.1%} of it is labelled {labelled}, where the model is sure of {predicted}."
    if sample.side:
        where = f"The {sample.side.cut.kind} at row {box.top:,}, column {box.left:,}"
        reason = f"{where} has {labelled} where the model is sure of {predicted}."
    return Suspect(image=sample.name, score=score, reason=reason, box=box)


def _picture(image: _Judged, box: Sequence[int], precision: Precision, catalog: Catalog) -> np.ndarray:
    """The image is predicted again, because the layers of all images would not fit in memory."""
    (seen,) = _inspect(image.model, precision, [image.sample], catalog)
    small_box = [side // seen.inspection.stride for side in box]
    return side_by_side(seen.inspection.layers, small_box, palette(catalog.classes))


def pick_next(
    run: Run, model: Segmenter, precision: Precision, catalog: Catalog, new: list[Sample]
) -> tuple[list[Pick], Pictures]:
    say(f"Ranking {count(len(new), 'unlabelled image')}.")
    labelled = catalog.samples[:: math.ceil(len(catalog.samples) / _MOST_LABELLED)]
    uncertainties, embeddings = [], []
    for seen in _inspect(model, precision, [*new, *labelled], catalog):
        uncertainties.append(seen.inspection.uncertainty)
        embeddings.append(seen.embedding)
    of_new, of_labelled = np.split(np.array(embeddings), [len(new)])
    images_by_class = np.sum([sample.pixels > 0 for sample in catalog.samples], axis=0)
    ranked = rank_for_labelling(np.array(uncertainties[: len(new)]), of_new, of_labelled, images_by_class)

    picks, pictures = [], {}
    for place, (index, score) in enumerate(ranked):
        name = None
        if place < _PICK_PICTURES:
            name = _picture_name(run, "next", place)
            pictures[name] = preview_of(new[index], model.card)["photo"]
        picks.append(Pick(image=new[index].name, score=score, picture=name))
    return picks, pictures


def _inspect(model: Segmenter, precision: Precision, samples: Sequence[Sample], catalog: Catalog) -> Iterator[_Seen]:
    """Each image as the model sees it."""
    family = model.family
    if family.has_tokens:  # Those of the training images are in the cache.
        predictor = Predictor(model.card, FeatureStore(model, ArrayCache(), precision).logits)
    else:
        predictor = Predictor.of(model, model.device)
        predictor.follow(model)  # For the hook.
    tile_means = []

    def note_mean(_: object, inputs: tuple[torch.Tensor, ...], output: Any) -> None:
        tile_means.append(family.deepest_features(inputs, output).float().mean((0, 2, 3)).cpu())

    with family.deepest_layer(model).register_forward_hook(note_mean), progress("Looking", len(samples)) as advance:
        for sample in samples:
            tile_means.clear()
            inspection = inspect_sample(predictor, sample, catalog.classes)
            yield _Seen(inspection, torch.stack(tile_means).mean(0).numpy())
            advance()


def _picture_name(run: Run, kind: str, place: int) -> str:
    return f"{run.review_pictures.name}/{kind}-{place + 1:02d}.jpg"
