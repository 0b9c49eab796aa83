"""`embed`: a model's features with their labels, and a linear probe on them."""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from maskwright.commands.flags import DataFlags, data_options
from maskwright.datasets.for_model import read_for_model
from maskwright.datasets.splits.holdout import shuffled_groups
from maskwright.datasets.splits.selection import samples_of
from maskwright.errors import FileError, MaskwrightError, count
from maskwright.runs.history import find_record
from maskwright.schema.card import Card
from maskwright.schema.classes import Classes
from maskwright.schema.record import Record
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Scores
from maskwright.support.console import say
from maskwright.support.files import PathLike, atomic

if TYPE_CHECKING:
    import torch

_MOST_PROBE_ROWS = 60_000


class EmbedResult(Record):
    file: Path
    rows: int
    width: int
    probe: Scores | None = None
    """Over the held-out rows. Its `pixels` count rows."""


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
    from maskwright import kit
    from maskwright.distributed.process_group import join_process_group
    from maskwright.models.segmenter import find_model, load_segmenter
    from maskwright.sampling.points import collect_points

    out = Path(out)
    if out.is_dir() or (out.exists() and not overwrite):
        raise FileError(out, "exists. Give --out a new file, or pass --overwrite.")
    if points < 1:
        raise MaskwrightError("--points must be at least 1.")
    folder = find_model(Path(run))
    if Card.in_folder(folder).model.head == "custom":
        raise MaskwrightError("`embed` does not know the encoder of your own module. Use kit.collect_features on it.")
    options = data_options(data, flags)
    with join_process_group(device) as found:
        model = load_segmenter(folder).to(found)
        catalog = read_for_model(model.card, find_record(folder), data, options)
        samples = samples_of(catalog, split or "all")
        features, labels, positions, owners = collect_points(model, catalog, samples, points)
        arrays = {
            "format": np.array(1),
            "features": features.numpy(),
            "labels": labels.numpy(),
            "files": np.array([sample.name for sample in owners]),
            "splits": np.array([sample.split for sample in owners]),
            "positions": positions.numpy(),
            "classes": np.array(catalog.classes.names),
        }
        kit.on_first(lambda: _write(out, arrays))
        say(f"Wrote {count(len(features), 'row')} of {features.shape[1]} features to {out}.")
        scores = _probe(features, labels, owners, catalog.classes) if probe else None
    return EmbedResult(file=out, rows=len(features), width=features.shape[1], probe=scores)


def _write(out: Path, arrays: dict[str, np.ndarray]) -> None:
    with atomic(out) as temporary, temporary.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def _probe(features: "torch.Tensor", labels: "torch.Tensor", owners: list[Sample], classes: Classes) -> Scores:
    import torch

    from maskwright import kit
    from maskwright.scoring.accumulator import ScoreAccumulator

    samples = list(dict.fromkeys(owners))
    split = next((name for name in ("test", "val") if any(sample.split == name for sample in samples)), None)
    fitted, held = {s for s in samples if s.split == "train"}, {s for s in samples if s.split == split}
    if not fitted or not held:
        split, held = None, {sample for group in shuffled_groups(samples)[::4] for sample in group}
        fitted = set(samples) - held
    if not fitted:
        raise MaskwrightError("--probe needs at least two distinct images: some to fit on, and some to score.")
    fit, test = (torch.tensor([row for row, sample in enumerate(owners) if sample in part]) for part in (fitted, held))
    fit = fit[:: len(fit) // _MOST_PROBE_ROWS + 1]
    layer = kit.linear_probe(features[fit], labels[fit], num_classes=len(classes))
    tally = ScoreAccumulator(classes)
    for rows in test.split(8192):
        tally.matrix.update(layer(features[rows].float()).argmax(1), labels[rows])
    note = f"A linear probe, fitted on {count(len(fitted), 'other image')} and scored at the sampled pixels only. The encoder may have trained on these images."
    scores = tally.scores().replace(images=len(held), split=split, note=note)
    say(str(scores))
    return scores
