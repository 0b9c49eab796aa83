"""`score`: pair predicted masks with their labels, and count each pair."""

from pathlib import Path

from maskwright.datasets.predictions import read_mask_pairs
from maskwright.datasets.reading import tell
from maskwright.errors import FileError
from maskwright.schema.catalog import DataOptions
from maskwright.schema.scores import Scores
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.counting import count_mask, target_of_labels
from maskwright.scoring.request import ScoringRequest
from maskwright.support.console import progress, say
from maskwright.support.files import write_csv


def score_masks(predicted: Path, truth: Path, options: DataOptions, request: ScoringRequest) -> Scores:
    comparison = read_mask_pairs(predicted, truth, options, request.split)
    notes = comparison.notes
    target = target_of_labels(comparison.classes, (pair.truth for pair in comparison.pairs))
    accumulator = ScoreAccumulator(target)
    if target.has_instances and not all(pair.numbered or pair.predicted.has_objects for pair in comparison.pairs):
        notes.assume("Each connected region of a prediction is one object. `predict --objects` can tell more apart.")
    with progress("Scoring", len(comparison.pairs)) as advance:
        for pair in comparison.pairs:
            try:
                accumulator.add(count_mask(pair, comparison, target, request.boundaries))
            except FileError as error:
                notes.error("mismatch", f"This file {error.cause}", Path(str(error.path)))
            advance()
    can_skip_errors = options.skip_bad and bool(accumulator.images)
    tell(notes.assumptions, notes.problems, skip_bad=can_skip_errors)

    scores = accumulator.scores().replace(split=request.split)
    if request.per_image is not None:
        write_csv(request.per_image, accumulator.by_image().table())
    say(str(scores))
    return scores
