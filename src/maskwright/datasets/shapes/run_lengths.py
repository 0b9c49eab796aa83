"""Run lengths in a CSV file, as Kaggle's competitions have them: a row for each image, object or class."""

import numpy as np

from maskwright.datasets.shapes import run_table
from maskwright.datasets.shapes.base import Candidate, Region, ShapeFile, ShapeFormat, own_tables
from maskwright.datasets.shapes.fields import Table, plain
from maskwright.datasets.shapes.tables import read_records
from maskwright.rasters.drawing import Runs
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Shape
from maskwright.schema.spec import LabelFormat


def _read_run_lengths(file: Candidate, settings: LabelFormat, _: Notes) -> ShapeFile:
    column = settings.run_column
    records = read_records(file, {plain(column)})
    runs = [_runs(run_table.numbers_in(row, column), settings) for row in records.rows]
    entries = run_table.entries_of(records, column, runs)
    return ShapeFile(
        file.path,
        [Region(Shape("", "runs", entry.runs), entry.runs.area, entry.image) for entry in entries if entry.runs],
        images={entry.image: entry.size for entry in entries},
        tables=[Table(file.path, [entry.attributes for entry in entries if entry.runs])],
    )


def _runs(numbers: np.ndarray, settings: LabelFormat) -> Runs | None:
    """With gaps, a last one up to the end of the image may follow the last run."""
    lengths = numbers[1::2]
    if settings.run_starts == "gaps":
        starts = np.cumsum(numbers)[1::2] - lengths
    elif len(numbers) % 2:
        raise ValueError("a row has a start without a length")
    else:
        starts = numbers[::2] - int(settings.run_starts)
    if (starts < 0).any():
        raise ValueError("a run starts at 0, although pixels are said to count from 1")
    return Runs(starts, lengths, down_columns=settings.run_order != "rows") if len(lengths) else None


RUN_LENGTHS = ShapeFormat(
    run_table.is_run_table, _read_run_lengths, own_tables, lists_images=True, comes_second=lambda _: True
)
