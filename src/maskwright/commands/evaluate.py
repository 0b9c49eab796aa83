"""`evaluate` scores a model, and `score` scores masks."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from maskwright.commands.flags import DataFlags, data_options
from maskwright.datasets.for_model import read_for_model
from maskwright.datasets.layout.path_words import SPLITS
from maskwright.datasets.predictions import read_mask_pairs
from maskwright.datasets.reading import tell
from maskwright.datasets.splits.selection import held_out_split, samples_of
from maskwright.distributed.launcher import in_processes
from maskwright.errors import FileError, MaskwrightError, some
from maskwright.runs.folder import DataRecord
from maskwright.runs.history import described, find_record, model_to_score
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Precision
from maskwright.schema.sample import UNLABELLED
from maskwright.schema.scores import Scores
from maskwright.support.console import progress, say
from maskwright.support.files import PathLike, write_csv

if TYPE_CHECKING:
    import torch


@in_processes
def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    per_image: PathLike | None = None,
    boundaries: bool = False,
    spacing: str | float | Sequence[float] | None = None,
    tolerance: float | None = None,
    tta: bool = False,
    device: str = "auto",
    processes: int = 1,
    precision: Precision = "fp32",
    module: "torch.nn.Module | None" = None,
    **flags: Unpack[DataFlags],
) -> Scores:
    """Score a model at the labels' own size: on the run's held-out images, or on all of `data`, unless a split is named.

    `run` may be an ONNX file. `per_image` names a CSV file. `module` is a fresh copy of your own, if the run trained one.
    """
    from maskwright import kit
    from maskwright.distributed.process_group import join_process_group
    from maskwright.models.segmenter import find_model
    from maskwright.prediction.loading import is_onnx, open_model
    from maskwright.scoring.boundaries import BoundaryMetrics
    from maskwright.scoring.counting import count_samples

    ruler = BoundaryMetrics.of(boundaries, spacing, tolerance)
    _check_table(per_image)
    path = Path(run) if is_onnx(Path(run)) else find_model(Path(run))
    record = None if is_onnx(path) else find_record(path)
    options = data_options(data or (record.root if record else None), flags)
    with join_process_group(device) as found:
        predictor = open_model(path, found, precision, None, tta=tta)[0] if is_onnx(path) else None
        catalog = read_for_model(predictor.card if predictor else Card.in_folder(path), record, data, options)
        split = SPLITS.get(split, split) if split else held_out_split(catalog) if data is None else "all"
        if data is None and record:
            _check_complete(catalog, record, split, skip_bad=options.skip_bad)
        samples = samples_of(catalog, split)
        path = model_to_score(path, samples) if data is None else path
        predictor = predictor or open_model(path, found, precision, copy.deepcopy(module), tta=tta)[0]
        tally = count_samples(predictor, samples, catalog.classes, ruler)
        scores = described(tally.scores(), path, samples, record)
        if per_image is not None:
            kit.on_first(lambda: write_csv(Path(per_image), tally.by_image().table()))
    say(str(scores))
    return scores


def _check_table(path: PathLike | None) -> None:
    """Only an earlier table of scores is replaced."""
    if path is not None and (file := Path(path)).exists():
        with file.open("rb") as stream:
            if not stream.read(32).startswith(b"image,miou,accuracy,"):
                raise FileError(file, "exists and is no table of scores. Give --per-image a new file.")


def _check_complete(catalog: Catalog, record: DataRecord, split: str, *, skip_bad: bool) -> None:
    now = {sample.name: sample.digest for sample in catalog.samples}
    names = [name for name, own in record.splits.items() if split in (own, "all") and own != UNLABELLED]
    if (gone := [name for name in names if name not in now]) and not skip_bad:
        raise MaskwrightError(
            f"These images of the run are gone from {catalog.root}: {some(gone)}. Use --skip-bad to go on."
        )
    if changed := [name for name in names if now.get(name, record.digests[name]) != record.digests[name]]:
        say(f"  warning: these images or their labels have changed since training: {some(changed)}.")


def score(
    predicted: PathLike,
    truth: PathLike,
    *,
    split: str | None = None,
    per_image: PathLike | None = None,
    boundaries: bool = False,
    spacing: str | float | Sequence[float] | None = None,
    tolerance: float | None = None,
    **flags: Unpack[DataFlags],
) -> Scores:
    """Score a folder of masks from any tool against a folder of true masks, or against a whole data set."""
    from maskwright.scoring.accumulator import ScoreAccumulator
    from maskwright.scoring.boundaries import BoundaryMetrics
    from maskwright.scoring.counting import count_mask

    ruler, options = BoundaryMetrics.of(boundaries, spacing, tolerance), data_options(truth, flags)
    _check_table(per_image)
    found = read_mask_pairs(Path(predicted), Path(truth), options, split)
    total = ScoreAccumulator(found.classes)
    with progress("Scoring", len(found.pairs)) as advance:
        for pair in found.pairs:
            try:
                total.add(count_mask(pair, found, ruler))
            except FileError as error:
                found.notes.error("mismatch", f"This file {error.cause}", Path(str(error.path)))
            advance()
    tell(found.notes.assumptions, found.notes.problems, skip_bad=options.skip_bad and bool(total.images))
    scores = total.scores().replace(split=split)
    if per_image is not None:
        write_csv(Path(per_image), total.by_image().table())
    say(str(scores))
    return scores
