"""`score`: the scores of masks from any tool."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from maskwright.commands.flags import DataFlags, data_options
from maskwright.schema.scores import Scores
from maskwright.scoring.request import ScoringRequest
from maskwright.support.files import PathLike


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
    from maskwright.workflows.score import score_masks

    request = ScoringRequest.from_flags(split, per_image, boundaries, spacing, tolerance)
    return score_masks(Path(predicted), Path(truth), data_options(truth, flags, request.voxel), request)
