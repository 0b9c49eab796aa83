"""What `evaluate` and `score` are asked to score."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from maskwright.errors import FileError
from maskwright.schema.volume import Spacing, parse_spacing, voxel_spacing
from maskwright.scoring.boundaries import BoundaryMetrics
from maskwright.support.files import PathLike, optional_path

_TABLE_START = (b"image,miou,accuracy,", b"image,miou,multi-label accuracy,")
"""How `ImageScores.table` begins."""


@dataclass(frozen=True)
class ScoringRequest:
    split: str | None
    per_image: Path | None
    """A CSV file for each image's scores."""
    boundaries: BoundaryMetrics | None
    voxel: Spacing | None = None
    """A spacing of three sides, which is also how volumes are read."""

    @classmethod
    def from_flags(
        cls,
        split: str | None,
        per_image: PathLike | None,
        boundaries: bool,
        spacing: str | float | Sequence[float] | None,
        tolerance: float | None,
    ) -> Self:
        """A spacing or a tolerance asks for boundary scores too."""
        metrics = None
        if boundaries or spacing is not None or tolerance is not None:
            metrics = BoundaryMetrics.from_flags(spacing, tolerance)
        if per_image is not None:
            _check_replaceable(Path(per_image))
        return cls(
            split,
            optional_path(per_image),
            metrics,
            voxel_spacing(spacing) if len(parse_spacing(spacing)) == 3 else None,
        )


def _check_replaceable(table: Path) -> None:
    """Only an earlier table of scores is replaced."""
    if not table.exists():
        return
    with table.open("rb") as stream:
        if not stream.read(max(map(len, _TABLE_START))).startswith(_TABLE_START):
            raise FileError(table, "exists and is no table of scores. Give --per-image a new file.")
