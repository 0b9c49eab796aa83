"""`review`: the labels most likely to be wrong, and the images most worth labelling next."""

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from maskwright import kit
from maskwright.data.reading import read_for_model, unlabelled_images
from maskwright.data.splits.holdout import for_folds, max_folds
from maskwright.errors import FileError, MaskwrightError, count
from maskwright.inference.predictor import Predictor
from maskwright.io.colors import palette
from maskwright.io.previews import preview_of, write_jpeg
from maskwright.io.sides import each_part
from maskwright.models.hub import find_model
from maskwright.models.segmenter import Segmenter, load_segmenter, place
from maskwright.planning.planner import for_review
from maskwright.reports.examples import side_by_side
from maskwright.reports.pages import write_report
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.model_config import ModelConfig, refuse_volumes
from maskwright.schema.plan import Plan, Precision
from maskwright.schema.results import Pick, Review, Suspect
from maskwright.schema.run_folder import Run
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window
from maskwright.scoring.active_learning import rank_for_labelling
from maskwright.scoring.label_review import Conflict, Inspection, Pair, inspect_sample, label_error_scores
from maskwright.support.cache import ArrayCache
from maskwright.support.console import progress, say
from maskwright.support.files import PathLike, remove
from maskwright.training.evaluation import train_folds
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.fitting import Runtime
from maskwright.training.options import Options
from maskwright.training.run import lock_existing

Previews = dict[str, np.ndarray]
"""By their path under the run's folder."""
_SUSPECT_PREVIEWS = 24
_PICK_PREVIEWS = 12
_MAX_LABELLED = 200
"""New images are compared with about this many labelled ones."""
_MAX_SAID = 10
_MIN_FOLDS = 2


def review(
    run: PathLike,
    unlabelled: PathLike | None = None,
    *,
    folds: int = 3,
    device: str = "auto",
    skip_bad: bool = False,
    module: "torch.nn.Module | None" = None,
) -> Review:
    """Rank the run's training labels, as they are now, and the images in `unlabelled`. The run's report gets the result.

    Each label is judged by one of `folds` quick models, which did not train on it. `module` is as in `load`.
    """
    if folds < 2:
        raise MaskwrightError("--folds must be at least 2.")

    options = Options(device=device, module=module)
    folder = Run(find_model(Path(run)).parent)
    if not folder.data.is_file():
        raise FileError(run, "is a model without its run, so its labels are unknown. Pass the run's folder.")
    with ExitStack() as locks, kit.process_group(options.device) as local_device:
        if kit.world_size() > 1:
            raise MaskwrightError("`review` runs in one process. Start it without torchrun.")
        lock_existing(folder, locks)
        config, plan = ModelConfig.in_folder(folder.model), Plan.load(folder.plan)
        refuse_volumes(config, "`review`")
        catalog = read_for_model(config, DataRecord.load(folder.data), None, DataOptions(skip_bad=skip_bad))
        new = [] if unlabelled is None else unlabelled_images(unlabelled, catalog, skip_bad=skip_bad)
        catalog = for_folds(catalog, _MIN_FOLDS)
        catalog = replace(catalog, samples=catalog.split("train"))

        runtime = Runtime.of(local_device, options, time.monotonic())
        suspects, previews = find_suspects(folder, catalog, for_review(plan), folds, runtime)
        picks: list[Pick] = []
        if new:
            model = place(load_segmenter(folder.model, module), local_device)
            picks, pick_previews = pick_next(folder, model, plan.precision, catalog, new)
            previews |= pick_previews
        review = Review(suspects=tuple(suspects), label_next=tuple(picks))
        _write(folder, review, previews)
    _tell(folder, review)
    return review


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
) -> tuple[list[Suspect], Previews]:
    judged = _judge(run, catalog, plan, folds, runtime)
    errors = label_error_scores([image.conflicts for image in judged])
    ranked = sorted(zip(judged, errors, strict=True), key=lambda item: (-item[1].score, item[0].sample.title))
    suspects, previews = [], {}
    for rank, (image, (score, pair)) in enumerate(ranked):
        suspect = _suspect(image, score, pair, catalog.classes.names)
        if pair and rank < _SUSPECT_PREVIEWS:
            name = _preview_name(run, "suspect", rank)
            previews[name] = _preview(image, image.conflicts[pair].box, plan.precision, catalog)
            suspect = suspect.replace(picture=name)
        suspects.append(suspect)
    return suspects, previews


def _judge(run: Run, catalog: Catalog, plan: Plan, folds: int, runtime: Runtime) -> list[_Judged]:
    folds = min(folds, max_folds(catalog.samples))
    if folds < 2:
        say("With one image no model can be trained without it, so its label cannot be judged.")
        return []
    judged = []
    with tempfile.TemporaryDirectory() as temporary:
        for samples, _, model, _ in train_folds(run, Path(temporary), catalog, plan, folds, runtime):
            model.to(runtime.device)
            held_out = [part for sample in samples for part in each_part(sample)]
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


def _preview(image: _Judged, box: Sequence[int], precision: Precision, catalog: Catalog) -> np.ndarray:
    """The image is predicted again, because the layers of all images would not fit in memory."""
    (seen,) = _inspect(image.model, precision, [image.sample], catalog)
    small_box = [side // seen.inspection.stride for side in box]
    return side_by_side(seen.inspection.layers, small_box, palette(catalog.classes))


def pick_next(
    run: Run, model: Segmenter, precision: Precision, catalog: Catalog, new: list[Sample]
) -> tuple[list[Pick], Previews]:
    say(f"Ranking {count(len(new), 'unlabelled image')}.")
    labelled = catalog.samples[:: math.ceil(len(catalog.samples) / _MAX_LABELLED)]
    uncertainties, embeddings = [], []
    for seen in _inspect(model, precision, [*new, *labelled], catalog):
        uncertainties.append(seen.inspection.uncertainty)
        embeddings.append(seen.embedding)
    of_new, of_labelled = np.split(np.array(embeddings), [len(new)])
    images_by_class = np.sum([sample.pixels > 0 for sample in catalog.samples], axis=0)
    ranked = rank_for_labelling(np.array(uncertainties[: len(new)]), of_new, of_labelled, images_by_class)

    picks, previews = [], {}
    for rank, (index, score) in enumerate(ranked):
        name = None
        if rank < _PICK_PREVIEWS:
            name = _preview_name(run, "next", rank)
            previews[name] = preview_of(new[index], model.config)["photo"]
        picks.append(Pick(image=new[index].name, score=score, picture=name))
    return picks, previews


def _inspect(model: Segmenter, precision: Precision, samples: Sequence[Sample], catalog: Catalog) -> Iterator[_Seen]:
    """Each image as the model sees it."""
    family = model.family
    if family.has_tokens:  # Those of the training images are in the cache.
        predictor = Predictor(model.config, FeatureStore(model, ArrayCache(), precision).logits)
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


def _preview_name(run: Run, kind: str, rank: int) -> str:
    return f"{run.review_pictures.name}/{kind}-{rank + 1:02d}.jpg"


def _write(run: Run, review: Review, previews: Previews) -> None:
    for earlier in run.pictures():
        remove(earlier)
    for name, preview in previews.items():
        write_jpeg(run.folder / name, preview)
    review.save(run.review)
    write_report(run, run.report)


def _tell(run: Run, review: Review) -> None:
    if review.suspects:
        say("Check these labels first:")
    for suspect in review.suspects[:_MAX_SAID]:
        say(f"  {suspect.score:5.1f}  {suspect.image}: {suspect.reason}")
    if review.label_next:
        say("Label these next:")
    for pick in review.label_next[:_MAX_SAID]:
        say(f"  {pick.score:5.2f}  {pick.image}")
    say(f"The whole ranking is in {run.review}, and the previews are in {run.report}.")
