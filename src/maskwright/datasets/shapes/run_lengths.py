"""Run lengths in a CSV file, as Kaggle's competitions have them: a row for each image, object or class."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from maskwright.datasets.shapes import run_table
from maskwright.datasets.shapes.base import Candidate, ShapeFormat, small_over_large
from maskwright.datasets.shapes.columns import Table, name_classes, plain
from maskwright.datasets.shapes.drawings import Drawings, Pairing
from maskwright.datasets.shapes.run_order import Order, find_order
from maskwright.datasets.shapes.tables import read_records
from maskwright.rasters.drawing import Runs
from maskwright.schema.catalog import Notes
from maskwright.schema.sample import Label, Shape


class RunLengths(ShapeFormat):
    def __init__(self, files: list[Path], drawings: Drawings, notes: Notes, class_field: str | None) -> None:
        super().__init__(files, drawings, notes, class_field)
        self._entries: dict[Path, list[run_table.Entry]] = {}
        self._stated: dict[Path, bool] = {}

    def claims(self, file: Candidate) -> bool:
        return run_table.is_run_table(file)

    def comes_second(self, file: Candidate) -> bool:
        return True

    def read(self, file: Candidate) -> None:
        if "submission" in file.path.stem.lower():
            self.notes.leave_out("submission(s), with predictions and not labels", file.path)
            return
        records = read_records(file, run_table.RUN_COLUMNS)
        column = run_table.run_column(records)
        if column is None:
            self.notes.leave_out("table(s) with no run in the column of run lengths", file.path)
            return
        runs = self._runs(file.path, [run_table.numbers_in(row, column) for row in records.rows])
        self._entries[file.path] = run_table.entries_of(records, column, runs)
        if plain(column) in run_table.STATED_ORDERS:
            self._stated[file.path] = run_table.STATED_ORDERS[plain(column)]

    def _runs(self, path: Path, rows: list[np.ndarray]) -> list[Runs | None]:
        name = self.notes.name(path)
        if run_table.are_gaps(rows):
            self.notes.assume(f"In {name}, each run's start is counted from the end of the run before it.")
            return [run_table.from_gaps(numbers) if len(numbers) > 1 else None for numbers in rows]
        if any(len(numbers) % 2 for numbers in rows):
            raise ValueError("a row has a start without a length")
        first_pixel = 0 if any((numbers[::2] == 0).any() for numbers in rows) else 1
        self.notes.assume(f"The runs in {name} count pixels from {first_pixel}. Small masks are drawn over large ones.")
        return [Runs(numbers[::2] - first_pixel, numbers[1::2]) if len(numbers) else None for numbers in rows]

    def finish(self) -> None:
        drawn = {path: [entry for entry in entries if entry.runs] for path, entries in self._entries.items()}
        tables = [Table(path, [entry.attributes for entry in entries]) for path, entries in drawn.items()]
        for path, names in zip(drawn, name_classes(tables, self.class_field, self.notes), strict=True):
            shapes = defaultdict(list)
            for entry, name in zip(drawn[path], names, strict=True):
                assert entry.runs is not None
                shapes[entry.image].append((Shape(name, "runs", entry.runs), entry.runs.area))
            sizes = {entry.image: entry.size for entry in self._entries[path]}
            labels = {image: Label(path, small_over_large(shapes[image]), size) for image, size in sizes.items()}
            self.drawings.listed[path] = labels
            self.drawings.last_steps.append(partial(self._settle, path))

    def _settle(self, path: Path, pairing: Pairing) -> None:
        """Give the runs their order."""
        pairs = pairing.labels_from(path)
        if not pairs:
            return
        for image, label in pairs.items():
            pairing.candidates[image] = [rival for rival in pairing.candidates[image] if rival is not label]
        order = Order(self._stated[path], "its header says") if path in self._stated else find_order(pairs)
        self._report(path, order)
        for image, label in pairs.items():
            pairing.candidates[image].append(order.applied_to(label))

    def _report(self, path: Path, order: Order) -> None:
        if order.reason:
            direction = "down the columns" if order.down_columns else "along the rows"
            self.notes.assume(f"The runs in {self.notes.name(path)} go {direction}, as {order.reason}.")
            return
        message = (
            "Neither the runs nor the images show their order, so they are read down the columns, as is usual. "
            "Look at the labels. If they are mirrored along the diagonal, call their column `rle_by_rows`; "
            "if not, `rle_by_columns`."
        )
        self.notes.warn("order", message, path)
