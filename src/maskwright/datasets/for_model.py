"""Reading data for a trained model."""

import os
from dataclasses import replace
from pathlib import Path

from maskwright.datasets.reading import read_data
from maskwright.datasets.scan.bands import find_band
from maskwright.errors import MaskwrightError
from maskwright.runs.history import run_data
from maskwright.runs.record import DataRecord
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.support.files import PathLike


def read_for_model(card: Card, record: DataRecord | None, data: PathLike | None, options: DataOptions) -> Catalog:
    """`data`, or else the run's own. The run's own data is read with the run's flags and has the run's splits."""
    asked = tuple(find_band(text, card.bands.count, card.bands.names) for text in options.bands)
    if asked and asked != card.bands.chosen:
        raise MaskwrightError("--bands cannot be changed after training: the model reads the bands that it trained on.")
    if data is None:
        if record is None:
            raise MaskwrightError(
                "This model does not know where its training data is. Name the data's folder after it."
            )
        data = run_data(record, None)[0]
    if record is None or os.path.realpath(data) != os.path.realpath(record.root):
        return read_data(data, options, card)
    stored = record.options.replace(
        classes=record.options.classes if Path(record.options.classes or "").is_file() else None
    )
    # Without the file that renamed the classes, the names beside the masks would contradict the model's.
    by_value = stored.classes != record.options.classes
    catalog = read_data(data, stored.replace(**options.model_dump(exclude_defaults=True)), card, by_value=by_value)
    return replace(catalog, samples=tuple(map(record.as_split, catalog.samples)))
