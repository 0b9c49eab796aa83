"""Noticing files that change during a run. They would be cached under the hash of their old content."""

from collections.abc import Iterable
from pathlib import Path

from maskwright.errors import FileError
from maskwright.schema.sample import Sample
from maskwright.volumes.opening import files_of


class Stamps:
    def __init__(self, samples: Iterable[Sample]) -> None:
        self._stamps = {path: _stamp(path) for path in {path for sample in samples for path in sample.sources.files}}

    def check(self, sample: Sample) -> None:
        for path in sample.sources.files:
            if _stamp(path) != self._stamps[path]:
                raise FileError(path, "changed during the run. Start again with --overwrite.")


def _stamp(path: Path) -> list[tuple[int, int]]:
    return [(status.st_mtime_ns, status.st_size) for status in map(Path.stat, files_of(path))]
