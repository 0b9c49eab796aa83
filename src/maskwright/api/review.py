"""`review`: the labels most likely to be wrong."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from maskwright import kit
from maskwright.data.reading import read_for_model
from maskwright.data.splits.holdout import for_folds, max_folds
from maskwright.errors import FileError, MaskwrightError
from maskwright.inference.predictor import Predictor
from maskwright.io.colors import palette
from maskwright.io.previews import write_jpeg
from maskwright.io.sides import each_part
from maskwright.models.hub import find_model
from maskwright.models.segmenter import Segmenter
from maskwright.planning.planner import for_review
from maskwright.reports.examples import side_by_side
from maskwright.reports.pages import write_report
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import ModelConfig, refuse_anomaly_detector, refuse_volumes
from maskwright.schema.plan import Plan, Precision
from maskwright.schema.results import Review, Suspect
from maskwright.schema.run_folder import Run
from maskwright.schema.run_record import DataRecord
from maskwright.schema.sample import Sample
from maskwright.schema.window import Window
from maskwright.scoring.label_review import Conflict, Inspection, Pair, inspect_sample, label_error_scores
from maskwright.support.cache import ArrayCache
from maskwright.support.console import as_command, progress, say
from maskwright.support.files import PathLike, remove
from maskwright.training.evaluation import train_folds
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.fitting import Runtime
from maskwright.training.options import Options
from maskwright.training.run import lock_existing

Previews = dict[str, np.ndarray]
"""By their path under the run's folder."""
_SUSPECT_PREVIEWS = 24
_MAX_SAID = 10
_MIN_FOLDS = 2


@as_command
def review(
    run: PathLike,
    *,
    folds: int = 3,
    device: str = "auto",
    skip_bad: bool = False,
    module: "torch.nn.Module | None" = None,
) -> Review:
    """Rank the run's training labels, as they are now. The run's report gets the result.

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
        refuse_anomaly_detector(config, "`review`")
        catalog = read_for_model(config, DataRecord.load(folder.data), None, DataOptions(skip_bad=skip_bad))
        catalog.refuse_slides("`review`")
        catalog = for_folds(catalog, _MIN_FOLDS)
        catalog = replace(catalog, samples=catalog.split("train"))

        runtime = Runtime.of(local_device, options, time.monotonic())
        suspects, previews = find_suspects(folder, catalog, for_review(plan), folds, runtime)
        review = Review(suspects=tuple(suspects))
        _write(folder, review, previews)
    _tell(folder, review)
    return review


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
            name = f"{run.review_pictures.name}/suspect-{rank + 1:02d}.jpg"
            previews[name] = _preview(image, pair, plan.precision, catalog)
            suspect = suspect.replace(picture=name)
        suspects.append(suspect)
    return suspects, previews


def _judge(run: Run, catalog: Catalog, plan: Plan, folds: int, runtime: Runtime) -> list[_Judged]:
    folds = min(folds, max_folds(catalog.samples))
    if folds < 2:
        say("A review needs at least two independent images.")
        return []
    judged = []
    with tempfile.TemporaryDirectory() as temporary:
        for samples, _, model, _ in train_folds(run, Path(temporary), catalog, plan, folds, runtime):
            model.to(runtime.device)
            held_out = [part for sample in samples for part in each_part(sample)]
            for sample, seen in zip(held_out, _inspect(model, plan.precision, held_out, catalog), strict=True):
                judged.append(_Judged(sample, model, seen.conflicts()))
    return judged


def _suspect(image: _Judged, score: float, pair: Pair | None, names: Sequence[str]) -> Suspect:
    sample = image.sample
    if pair is None:
        return Suspect(image=sample.name, score=score, reason="The model agrees with the label.", box=None)
    conflict = image.conflicts[pair]
    top, left, height, width = conflict.box
    box = Window(top, left, min(height, sample.height - top), min(width, sample.width - left)).inside(sample.window)
    labelled, predicted = (f"no {names[max(pair)]}" if index == IGNORE else names[index] for index in pair)
    has = "has" if pair.labelled == IGNORE else "is labelled"
    reason = f"{conflict.area:.1%} of the image {has} {labelled}, where the model is sure of {predicted}."
    if sample.side:
        where = f"The {sample.side.cut.kind} at row {box.top:,}, column {box.left:,}"
        reason = f"{where} has {labelled} where the model is sure of {predicted}."
    return Suspect(image=sample.name, score=score, reason=reason, box=box)


def _preview(image: _Judged, pair: Pair, precision: Precision, catalog: Catalog) -> np.ndarray:
    """The image is predicted again, because the layers of all images would not fit in memory."""
    (seen,) = _inspect(image.model, precision, [image.sample], catalog)
    small_box = [side // seen.stride for side in image.conflicts[pair].box]
    colors = palette(catalog.classes)
    if seen.overlapping:  # Only the class in doubt is shown.
        seen, colors = seen.of_class(max(pair)), np.pad(colors[[max(pair)]], [(1, 0), (0, 0)])
    return side_by_side(seen.layers, small_box, colors)


def _inspect(
    model: Segmenter, precision: Precision, samples: Sequence[Sample], catalog: Catalog
) -> Iterator[Inspection]:
    """Each image as the model sees it."""
    if model.family.has_tokens:  # Those of the training images are in the cache.
        predictor = Predictor(model.config, FeatureStore(model, ArrayCache(), precision).logits)
    else:
        predictor = Predictor.of(model, model.device)
    with progress("Reviewing", len(samples)) as advance:
        for sample in samples:
            yield inspect_sample(predictor, sample, catalog.classes)
            advance()


def _write(run: Run, review: Review, previews: Previews) -> None:
    for earlier in run.pictures():
        remove(earlier)
    for name, preview in previews.items():
        write_jpeg(run.folder / name, preview)
    review.save(run.review)
    write_report(run, run.report)


def _tell(run: Run, review: Review) -> None:
    if review.suspects:
        say("Labels that are most likely wrong:")
    for suspect in review.suspects[:_MAX_SAID]:
        say(f"  {suspect.score:5.1f}  {suspect.image}: {suspect.reason}")
    say(f"They are shown in {run.report}, and the full ranking is in {run.review}.")
