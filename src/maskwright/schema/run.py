"""Every path in a run folder, and the record of the data that the run was trained on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.record import Record


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def plan(self) -> Path:
        return self.folder / "plan.json"

    @property
    def data(self) -> Path:
        return self.folder / "data.json"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def held_out_model(self) -> Path:
        """The model from before a refit, which never saw the validation images."""
        return self.folder / "model-before-refit"

    @property
    def scores(self) -> Path:
        return self.folder / "scores.json"

    @property
    def folds(self) -> Path:
        return self.folder / "folds"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def contents(self) -> list[Path]:
        """All that training writes, in the order to remove it in."""
        logs = [self.log, self.folder / "metrics.jsonl", self.folder / "tensorboard"]
        return [self.scores, self.model, self.held_out_model, self.folds, self.checkpoints, *logs, self.plan, self.data]


class DataRecord(Record):
    """`data.json`: where the data was, how it was read, and each image's split and content."""

    root: str
    options: DataOptions
    splits: dict[str, str]
    digests: dict[str, str]
    reading: str
    """A hash of the classes and bands."""
    request: dict[str, str]
    """The other flags that shaped the run, so that only the same command continues it."""

    @classmethod
    def of(cls, catalog: Catalog, request: dict[str, str]) -> "DataRecord":
        reading = catalog.classes.model_dump_json() + catalog.bands.model_dump_json()
        return cls(
            root=str(catalog.root),
            options=catalog.options,
            splits={sample.name: sample.split for sample in catalog.samples},
            digests={sample.name: sample.digest for sample in catalog.samples},
            reading=hashlib.sha256(reading.encode()).hexdigest()[:32],
            request=request,
        )
