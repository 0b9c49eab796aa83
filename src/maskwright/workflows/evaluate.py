"""`evaluate`: read the data for a model, choose the samples, and count its predictions against their labels."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from maskwright import kit
from maskwright.datasets.for_model import read_for_model
from maskwright.datasets.splits.selection import held_out_split, samples_of
from maskwright.distributed.process_group import join_process_group
from maskwright.errors import MaskwrightError, some
from maskwright.models.segmenter import find_model
from maskwright.prediction.loading import ModelOptions, is_onnx, open_model, say_device
from maskwright.runs.folder import Run
from maskwright.runs.history import find_record, model_to_score
from maskwright.runs.record import DataRecord
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.sample import SPLITS, UNLABELLED, Sample
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_samples
from maskwright.scoring.request import ScoringRequest
from maskwright.support.console import say
from maskwright.support.files import PathLike, write_csv
from maskwright.workflows.folds import CountedFold, pool_folds, saved_folds
from maskwright.workflows.held_out import described


class SavedModel(NamedTuple):
    path: Path
    """A model folder, or an ONNX file."""
    record: DataRecord | None
    """Of its run's data, if it still lies in a run."""

    @property
    def data_root(self) -> str | None:
        return self.record.root if self.record else None


def locate_model(run: Path) -> SavedModel:
    if is_onnx(run):
        return SavedModel(run, None)
    folder = find_model(run)
    return SavedModel(folder, find_record(folder))


def evaluate_model(
    model: SavedModel,
    data: PathLike | None,
    options: DataOptions,
    request: ScoringRequest,
    model_options: ModelOptions,
    device: str,
) -> Scores:
    """Without `data`, on the run's own."""
    path, record = model
    with join_process_group(device) as local_device:
        # An ONNX file must be opened for its card. A run's weights wait for the samples, which decide on the model.
        predictor = open_model(path, local_device, model_options).predictor if is_onnx(path) else None
        card = predictor.card if predictor else Card.in_folder(path)
        catalog = read_for_model(card, record, data, options)

        split = _split_to_score(catalog, request.split, is_run_data=data is None)
        if data is None and record:
            _check_complete(catalog, record, split, skip_bad=options.skip_bad)
        samples = samples_of(catalog, split)

        def count_with(folder: Path, scored: Sequence[Sample]) -> ScoreAccumulator:
            with_copied_module = replace(model_options, module=copy.deepcopy(model_options.module))
            opened = predictor or open_model(folder, local_device, with_copied_module).predictor
            say_device(opened, local_device)
            return count_samples(opened, scored, catalog.classes, request.boundaries, unscored=catalog.unscored)

        run = Run(path.parent)
        is_by_folds = data is None and request.split is None and path == run.model and not catalog.split("test")
        folds = saved_folds(run, catalog) if is_by_folds else []
        if folds:
            counted = (
                CountedFold(fold.split("val"), fold.split("train"), count_with(its_run.model, fold.split("val")))
                for fold, its_run in folds
            )
            scores, accumulator = pool_folds(run, catalog, counted)
        else:
            path = model_to_score(path, samples) if data is None else path
            accumulator = count_with(path, samples)
            scores = described(accumulator.scores(), path, samples, catalog, record)
        if scores.verdicts:
            as_scored = scores.verdicts.as_scored.replace(**asdict(model_options.postprocessing))
            scores = scores.replace(verdicts=scores.verdicts.replace(as_scored=as_scored))
        table = request.per_image
        if table is not None:
            kit.on_first(lambda: write_csv(table, accumulator.by_image().table()))
    say(str(scores))
    return scores


def _split_to_score(catalog: Catalog, named: str | None, *, is_run_data: bool) -> str:
    if named:
        return SPLITS.get(named, named)
    return held_out_split(catalog) if is_run_data else "all"


def _check_complete(catalog: Catalog, record: DataRecord, split: str, *, skip_bad: bool) -> None:
    """The run's images in this split must all be there still. Those that have changed get a warning."""
    digests = {sample.name: sample.digest for sample in catalog.samples}
    labelled = {name: its_split for name, its_split in record.splits.items() if its_split != UNLABELLED}
    expected = [name for name, its_split in labelled.items() if split in (its_split, "all")]
    gone = [name for name in expected if name not in digests]
    if gone and not skip_bad:
        raise MaskwrightError(
            f"These images of the run are gone from {catalog.root}: {some(gone)}. Use --skip-bad to go on."
        )
    changed = [name for name in expected if name in digests and digests[name] != record.digests[name]]
    if changed:
        say(f"  warning: these images or their labels have changed since training: {some(changed)}.")
