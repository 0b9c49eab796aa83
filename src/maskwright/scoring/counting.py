"""Counting predictions against labels, at the labels' own size."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from maskwright import kit
from maskwright.datasets.predictions import Comparison, MaskPair
from maskwright.errors import FileError
from maskwright.prediction.model import Predictor
from maskwright.rasters.labels import read_indices
from maskwright.rasters.previews import Preview, as_photo
from maskwright.rasters.raster import Raster, open_raster
from maskwright.rasters.sample_reader import SampleReader
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.sample import Sample
from maskwright.schema.scores import ImageCounts
from maskwright.schema.window import Window
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.boundaries import MOST_PIXELS, BoundaryMetrics
from maskwright.support.console import progress

_EXAMPLE_SIDE = 520
Pairs = Iterable[tuple[Window, np.ndarray, np.ndarray]]
"""Windows with their predicted and true indices."""


def _count(
    pairs: Pairs, image: Raster, classes: Classes, ruler: BoundaryMetrics | None, **names: str
) -> ScoreAccumulator:
    if ruler and image.whole.area > MOST_PIXELS:
        raise FileError(
            image.path, f"has over {MOST_PIXELS:,} pixels, the limit for boundary scores. Cut it into tiles."
        )
    tally, whole = ScoreAccumulator(classes), Preview(image.height, image.width, max(image.whole))
    for window, predicted, labels in pairs:
        tally.matrix.update(predicted, labels)
        if ruler:
            whole.add(window, predicted=predicted, truth=labels)
    counts = tally.matrix.compute(all_processes=False)
    tally.images.append(
        ImageCounts(
            right=tuple(counts.intersection.tolist()),
            true=tuple(counts.target_area.tolist()),
            predicted=tuple(counts.predicted_area.tolist()),
            boundaries=ruler.measure(**whole.layers, classes=len(classes)) if ruler else (),
            **names,
        )
    )
    return tally


def _predicted(
    predictor: Predictor,
    reader: SampleReader,
    classes: Classes,
    preview: Preview | None,
) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
    # Predicting a class that this call ignores is a miss, and gives that class no score.
    scored = np.array([at if at in classes.table.values() else IGNORE for at in range(len(classes))], np.int16)
    for part, predicted in predictor.parts(reader.image):
        labels = reader.labels(part.window, part.pixels)
        if preview:
            preview.add(part.window, photo=as_photo(part.pixels, predictor.card), truth=labels, predicted=predicted)
        yield part.window, np.append(scored, IGNORE)[predicted] if IGNORE in scored else predicted, labels


def count_samples(
    predictor: Predictor,
    samples: Sequence[Sample],
    classes: Classes,
    ruler: BoundaryMetrics | None = None,
    *,
    examples: bool = False,
) -> ScoreAccumulator:
    """Every process must call. Each counts its share, and all get the whole."""
    own, total = kit.shard(samples), ScoreAccumulator(classes)
    with progress("Scoring", len(own)) as advance:
        for sample in own:
            preview = Preview(sample.height, sample.width, _EXAMPLE_SIDE) if examples and sample.pixels.any() else None
            with SampleReader.of(sample, classes, predictor.card.bands) as reader:
                pairs = _predicted(predictor, reader, classes, preview)
                tally = _count(
                    pairs, reader.image, classes, ruler, name=sample.name, group=sample.group, digest=sample.digest
                )
            if preview:
                tally.examples[sample.name] = preview.layers
            total.add(tally)
            advance()
    return total.gathered()


def count_mask(pair: MaskPair, comparison: Comparison, ruler: BoundaryMetrics | None) -> ScoreAccumulator:
    """One predicted mask against its label."""
    classes = comparison.classes
    with open_raster(pair.predicted) as guess, SampleReader(pair.truth, classes, comparison.bands) as truth:
        frame = truth.image
        if guess.whole != frame.whole:
            sizes = f"is {guess.height}x{guess.width} (height x width), but its label is {frame.height}x{frame.width}"
            raise FileError(pair.predicted, f"{sizes}. Predict at the labels' own size.")
        pairs = (
            (window, read_indices(guess, comparison.predicted_classes, window), truth.labels(window))
            for window in truth.blocks()
        )
        return _count(pairs, frame, classes, ruler, name=pair.name, group=pair.group, digest="")
