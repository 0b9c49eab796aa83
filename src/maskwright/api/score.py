"""`score`: the scores of masks from any tool."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from maskwright.api.flags import DataFlags, data_options
from maskwright.data import notes
from maskwright.data.mask_pairs import read_mask_pairs
from maskwright.data.reading import tell
from maskwright.errors import FileError
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_mask, target_of_labels
from maskwright.scoring.request import ScoringRequest
from maskwright.support.console import progress, say
from maskwright.support.files import PathLike, write_csv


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

    request = ScoringRequest.from_flags(split, per_image, boundaries, spacing, tolerance)
    options = data_options(truth, flags, request.voxel)
    with notes.collecting(Path(truth)) as noted:
        comparison = read_mask_pairs(Path(predicted), Path(truth), options, request.split)
        target = target_of_labels(comparison.classes, (pair.truth for pair in comparison.pairs))
        accumulator = ScoreAccumulator(target)
        if target.has_instances and not all(pair.numbered or pair.predicted.has_objects for pair in comparison.pairs):
            notes.assume(
                "Each connected region of a prediction is one object. `predict --objects` can tell more apart."
            )
        with progress("Scoring", len(comparison.pairs)) as advance:
            for pair in comparison.pairs:
                try:
                    accumulator.add(count_mask(pair, comparison, target, request.boundaries))
                except FileError as error:
                    notes.error("mismatch", f"This file {error.cause}", Path(str(error.path)))
                advance()
    can_skip_errors = options.skip_bad and bool(accumulator.images)
    tell(noted.assumptions, noted.problems, skip_bad=can_skip_errors)

    scores = accumulator.scores().replace(split=request.split)
    if request.per_image is not None:
        write_csv(request.per_image, accumulator.by_image().table())
    say(str(scores))
    return scores
