"""Counting predictions against labels, at the labels' own size."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from maskwright import kit
from maskwright.console import progress
from maskwright.errors import FileError
from maskwright.inference.model import Predictor
from maskwright.rasters.images import read_image
from maskwright.rasters.labels import open_label, read_indices
from maskwright.rasters.raster import open_raster
from maskwright.schema.catalog import Label, Sample
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.scores import ClassScore, Scores
from maskwright.schema.window import blocks


def new_matrix(classes: Classes) -> kit.ConfusionMatrix:
    return kit.ConfusionMatrix(len(classes), ignore_index=IGNORE)


def to_scores(metrics: kit.Metrics, classes: Classes, images: int) -> Scores:
    by_class = zip(classes.items, metrics.iou, metrics.dice, metrics.target_area.tolist(), strict=True)
    return Scores(
        images=images,
        miou=metrics.miou,
        mean_dice=metrics.mean_dice,
        accuracy=metrics.accuracy,
        classes=tuple(
            ClassScore(name=c.name, value=c.value, iou=iou, dice=dice, pixels=n) for c, iou, dice, n in by_class
        ),
        confusion=tuple(map(tuple, metrics.counts.tolist())),
        unpredicted=tuple(metrics.unpredicted.tolist()),
    )


def count_samples(
    predictor: Predictor, samples: Sequence[Sample], classes: Classes, matrix: kit.ConfusionMatrix
) -> None:
    """Add this process's share of the samples to `matrix`."""
    own = kit.shard(samples)
    # Predicting a class that this call ignores is a miss, and gives that class no score.
    scored = np.array(
        [index if index in classes.table.values() else IGNORE for index in range(len(classes))] + [IGNORE]
    )
    with progress("Scoring", len(own)) as advance:
        for sample in own:
            with open_raster(sample.image) as image, open_label(sample.label, image, classes) as truth:
                for window, predicted in predictor.strips(image):
                    labels = truth(window)
                    labels[predicted == IGNORE] = IGNORE  # The image has no data there.
                    matrix.update(scored.astype(np.int16)[predicted] if IGNORE in scored[:-1] else predicted, labels)
            advance()


def score_samples(predictor: Predictor, samples: Sequence[Sample], classes: Classes) -> Scores:
    """Every process must call."""
    matrix = new_matrix(classes)
    count_samples(predictor, samples, classes, matrix)
    return to_scores(matrix.compute(), classes, len(samples))


def count_mask(
    predicted: Path, truth: Label, image: Path | None, readings: tuple[Classes, Classes], matrix: kit.ConfusionMatrix
) -> None:
    """Add one predicted mask to `matrix`. `readings` are the classes for the prediction and for the truth."""
    with ExitStack() as stack:
        guess = stack.enter_context(open_raster(predicted))
        frame = stack.enter_context(open_raster(image or truth.path))
        if guess.whole != frame.whole:
            sizes = f"is {guess.height}x{guess.width} (height x width), but its label is {frame.height}x{frame.width}"
            raise FileError(predicted, f"{sizes}. Predict at the labels' own size.")
        read = stack.enter_context(open_label(truth, frame, readings[1]))
        for window in blocks(frame.height, frame.width):
            labels = read(window)
            if image and (missing := read_image(frame, window)[1]) is not None:
                labels[missing] = IGNORE
            matrix.update(read_indices(guess, readings[0], window), labels)
