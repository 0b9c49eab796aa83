"""`embed`: a model's features with their labels, and a linear probe on them."""

from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
import torch

from maskwright import kit
from maskwright.api.flags import DataFlags, data_options
from maskwright.data.reading import read_for_model
from maskwright.data.splits.holdout import samples_of, shuffled_groups
from maskwright.errors import MaskwrightError, count
from maskwright.models.families import family_of
from maskwright.models.hub import find_model
from maskwright.models.segmenter import load_segmenter
from maskwright.models.targets import ClassTarget
from maskwright.schema.classes import Classes
from maskwright.schema.model_config import ModelConfig, refuse_overlap, refuse_volumes
from maskwright.schema.results import EmbedResult
from maskwright.schema.run_record import find_record
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.support.console import say
from maskwright.support.files import PathLike, atomic, check_new_file
from maskwright.training.distributed.process_group import join_process_group
from maskwright.training.embeddings import collect_points

_FORMAT = 1
_MAX_PROBE_ROWS = 60_000
"""Bounds the time and memory of the fit."""
_PROBE_BATCH = 8192
_HOLD_OUT_EVERY = 4
"""Where the data has no splits, the probe is scored on a quarter of the images."""


def embed(
    run: PathLike,
    data: PathLike | None = None,
    *,
    out: PathLike,
    probe: bool = False,
    points: int = 64,
    split: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    **flags: Unpack[DataFlags],
) -> EmbedResult:
    """Write the encoder's features at `points` labelled pixels of each tile to the NumPy archive `out`.

    It holds `features` [rows, width], and for each row `labels` (class indices), `files`, `splits` and
    `positions` (row and column), and the names of the `classes`. `probe` scores a linear classifier on them.
    """

    check_new_file(Path(out), overwrite=overwrite)
    if points < 1:
        raise MaskwrightError("--points must be at least 1.")
    options = data_options(data, flags)
    out, split = Path(out), split or "all"

    folder = find_model(Path(run))
    config = ModelConfig.in_folder(folder)
    refuse_volumes(config, "`embed`")
    refuse_overlap(config.classes, "`embed`", "this model", "Use a model whose classes do not.")
    if family_of(config.model).needs_module:
        raise MaskwrightError("`embed` does not know the encoder of your own module. Use kit.collect_features on it.")
    with join_process_group(device) as local_device:
        model = load_segmenter(folder).to(local_device)
        catalog = read_for_model(model.config, find_record(folder), data, options)
        catalog.refuse_slides("`embed`")
        samples = samples_of(catalog, split)
        if catalog.cuts and split == "all":  # Each row then has the split of its part.
            samples = (*catalog.split("train"), *catalog.split("val"), *catalog.split("test"))
        rows = _Rows(*collect_points(model, catalog, samples, points))
        kit.on_first(lambda: _write_archive(out, rows, catalog.classes))
        number, width = rows.features.shape
        say(f"Wrote {count(number, 'row')} of {width} features to {out}.")
        scores = _score_probe(rows, catalog.classes) if probe else None
    return EmbedResult(file=out, rows=number, width=width, probe=scores)


class _Rows(NamedTuple):
    """One for each sampled pixel."""

    features: torch.Tensor
    labels: torch.Tensor
    positions: torch.Tensor
    samples: list[Sample]

    def numbers_in(self, chosen: set[Sample]) -> torch.Tensor:
        return torch.tensor([row for row, sample in enumerate(self.samples) if sample in chosen])


class _ProbeSplit(NamedTuple):
    fitted: set[Sample]
    held_out: set[Sample]
    name: str | None
    """Of the data's split that is held out, if it is one."""


def _write_archive(out: Path, rows: _Rows, classes: Classes) -> None:
    with atomic(out) as temporary, temporary.open("wb") as stream:
        np.savez(
            stream,
            allow_pickle=False,
            format=np.array(_FORMAT),
            features=rows.features.numpy(),
            labels=rows.labels.numpy(),
            files=np.array([sample.name for sample in rows.samples]),
            splits=np.array([sample.split for sample in rows.samples]),
            positions=rows.positions.numpy(),
            classes=np.array(classes.names),
        )


def _split_for_probe(samples: list[Sample]) -> _ProbeSplit:
    """Train against test, or else against val. Without these, a fraction of the groups is held out."""
    train = {sample for sample in samples if sample.split == "train"}
    for name in ("test", "val"):
        held_out = {sample for sample in samples if sample.split == name}
        if train and held_out:
            return _ProbeSplit(train, held_out, name)
    held_out = {sample for group in shuffled_groups(samples)[::_HOLD_OUT_EVERY] for sample in group}
    return _ProbeSplit(set(samples) - held_out, held_out, None)


def _score_probe(rows: _Rows, classes: Classes) -> Scores:
    split = _split_for_probe(list(dict.fromkeys(rows.samples)))
    if not split.fitted:
        raise MaskwrightError("--probe needs at least two distinct images: some to fit on, and some to score.")
    fitted = rows.numbers_in(split.fitted)
    fitted = fitted[:: len(fitted) // _MAX_PROBE_ROWS + 1]
    classifier = kit.linear_probe(rows.features[fitted], rows.labels[fitted], num_classes=len(classes))

    accumulator = ScoreAccumulator(ClassTarget(classes))
    for batch in rows.numbers_in(split.held_out).split(_PROBE_BATCH):
        predicted = classifier(rows.features[batch].float()).argmax(1)
        accumulator.matrix.update(predicted, rows.labels[batch])
    note = (
        f"A linear probe, fitted on {count(len(split.fitted), 'other image')} and scored at the sampled pixels only. "
        "The encoder may have trained on these images."
    )
    scores = accumulator.scores().replace(images=len(split.held_out), split=split.name, note=note)
    say(str(scores))
    return scores
