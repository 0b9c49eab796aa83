"""`evaluate`: a model's scores on labelled data."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Unpack

from maskwright.api.devices import model_device
from maskwright.api.flags import DataFlags, data_options
from maskwright.data.reading import read_for_model
from maskwright.data.splits.holdout import held_out_split, samples_of
from maskwright.errors import MaskwrightError, some
from maskwright.inference.model import ModelOptions, is_onnx, open_model, say_device
from maskwright.inference.postprocessing import PostProcessing
from maskwright.models.hub import find_model
from maskwright.schema.catalog import Catalog
from maskwright.schema.model_config import ModelConfig, require_background
from maskwright.schema.plan import PredictionPrecision
from maskwright.schema.run_folder import Run
from maskwright.schema.run_record import DataRecord, find_record, model_to_score
from maskwright.schema.sample import SPLITS, UNLABELLED, Sample
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_samples
from maskwright.scoring.provenance import described
from maskwright.scoring.request import ScoringRequest
from maskwright.scoring.verdicts import FINE_THRESHOLDS, at_miss_rate, check_miss_rate
from maskwright.support.console import as_command, say
from maskwright.support.files import PathLike, write_csv
from maskwright.support.processes import on_first
from maskwright.training.distributed.launcher import in_processes

if TYPE_CHECKING:
    from torch import nn


@in_processes
@as_command
def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    per_image: PathLike | None = None,
    boundaries: bool = False,
    spacing: str | float | Sequence[float] | None = None,
    tolerance: float | None = None,
    threshold: float | None = None,
    min_size: int | None = None,
    mpp: float | None = None,
    miss_rate: float | None = None,
    tta: bool = False,
    device: str = "auto",
    processes: int = 1,
    precision: PredictionPrecision = "auto",
    module: "nn.Module | None" = None,
    **flags: Unpack[DataFlags],
) -> Scores:
    """Score a model at the labels' own size: on the run's held-out images, or on all of `data`, unless a split is named.

    `run` may be an ONNX file. `per_image` names a CSV file. `module` is a fresh copy of your own, if the run trained one.
    `threshold`, `min_size` and `mpp` are those of `predict`. `miss_rate` finds the two with the fewest false alarms at that rate.
    """

    request = ScoringRequest.from_flags(split, per_image, boundaries, spacing, tolerance)
    model = locate_model(Path(run))
    options = data_options(data or model.data_root, flags, request.voxel)
    model_options = ModelOptions(precision, tta, module, PostProcessing(threshold, min_size), mpp)

    path, record = model
    with model_device(Path(run), device, shares_work=True) as local_device:
        # An ONNX file must be opened for its config. A run's weights wait for the samples, which decide on the model.
        predictor = open_model(path, local_device, model_options).predictor if is_onnx(path) else None
        config = predictor.config if predictor else ModelConfig.in_folder(path)
        catalog = read_for_model(config, record, data, options)

        split = _split_to_score(catalog, request.split, is_run_data=data is None)
        if data is None and record:
            _check_complete(catalog, record, split, skip_bad=options.skip_bad)
        samples = samples_of(catalog, split)

        if miss_rate is not None:
            require_background(config, "--miss-rate")
            check_miss_rate(miss_rate, samples, catalog.classes)
        thresholds = () if miss_rate is None else FINE_THRESHOLDS

        def count_with(folder: Path, scored: Sequence[Sample]) -> ScoreAccumulator:
            with_copied_module = replace(model_options, module=copy.deepcopy(model_options.module))
            opened = predictor or open_model(folder, local_device, with_copied_module).predictor
            say_device(opened, local_device)
            return count_samples(
                opened, scored, catalog.classes, request.boundaries, unscored=catalog.unscored, thresholds=thresholds
            )

        is_by_folds = data is None and request.split is None and not catalog.split("test")
        by_folds = _by_folds(path, catalog, count_with) if is_by_folds else None
        if by_folds:
            scores, accumulator = by_folds
        else:
            path = model_to_score(path, samples) if data is None else path
            accumulator = count_with(path, samples)
            scores = described(accumulator.scores(), path, samples, catalog, record)
        if scores.verdicts:
            applied = (predictor or model_options).postprocessing.settings(config)
            as_scored = scores.verdicts.as_scored.replace(threshold=applied.threshold, min_size=applied.min_size)
            point = (
                None if miss_rate is None else at_miss_rate(accumulator.images, catalog.classes.background, miss_rate)
            )
            scores = scores.replace(verdicts=scores.verdicts.replace(as_scored=as_scored, at_miss_rate=point))
        table = request.per_image
        if table is not None:
            on_first(lambda: write_csv(table, accumulator.by_image().table()))
    say(str(scores))
    return scores


def _by_folds(
    model: Path, catalog: Catalog, count_with: Callable[[Path, Sequence[Sample]], ScoreAccumulator]
) -> tuple[Scores, ScoreAccumulator] | None:
    """The cross-validated scores of a run's model, if the run has its folds."""
    from maskwright.training.evaluation import CountedFold, pool_folds, saved_folds  # It imports torch.

    run = Run(model.parent)
    folds = saved_folds(run, catalog) if model == run.model else []
    counted = (
        CountedFold(fold.split("val"), fold.split("train"), count_with(its_run.model, fold.split("val")))
        for fold, its_run in folds
    )
    return pool_folds(run, catalog, counted) if folds else None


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
