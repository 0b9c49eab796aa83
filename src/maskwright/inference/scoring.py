"""Counting predictions against labels, at the labels' own size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from maskwright import kit
from maskwright.console import progress
from maskwright.errors import FileError
from maskwright.inference.boundaries import MOST_PIXELS, Ruler
from maskwright.inference.model import Predictor
from maskwright.inference.tally import Tally
from maskwright.rasters.images import read_image
from maskwright.rasters.labels import open_label, read_indices
from maskwright.rasters.previews import Preview, as_photo
from maskwright.rasters.raster import Raster, open_raster
from maskwright.schema.catalog import Label, Sample
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.scores import ImageCounts
from maskwright.schema.window import Window, blocks

_EXAMPLE_SIDE = 520
Pairs = Iterable[tuple[Window, np.ndarray, np.ndarray]]
"""Windows with their predicted and true indices."""


def _count(pairs: Pairs, image: Raster, classes: Classes, ruler: Ruler | None, **names: str) -> Tally:
    if ruler and image.whole.area > MOST_PIXELS:
        raise FileError(
            image.path, f"has over {MOST_PIXELS:,} pixels, the limit for boundary scores. Cut it into tiles."
        )
    tally, whole = Tally(classes), Preview(image.height, image.width, max(image.whole))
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
    image: Raster,
    truth: Callable[[Window], np.ndarray],
    classes: Classes,
    preview: Preview | None,
) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
    # Predicting a class that this call ignores is a miss, and gives that class no score.
    scored = np.array([at if at in classes.table.values() else IGNORE for at in range(len(classes))], np.int16)
    for part, predicted in predictor.parts(image):
        labels = truth(part.window)
        labels[predicted == IGNORE] = IGNORE  # The image has no data there.
        if preview:
            preview.add(part.window, photo=as_photo(part.pixels, predictor.card), truth=labels, predicted=predicted)
        yield part.window, np.append(scored, IGNORE)[predicted] if IGNORE in scored else predicted, labels


def count_samples(
    predictor: Predictor,
    samples: Sequence[Sample],
    classes: Classes,
    ruler: Ruler | None = None,
    *,
    examples: bool = False,
) -> Tally:
    """Every process must call. Each counts its share, and all get the whole."""
    own, total = kit.shard(samples), Tally(classes)
    with progress("Scoring", len(own)) as advance:
        for sample in own:
            preview = Preview(sample.height, sample.width, _EXAMPLE_SIDE) if examples and sample.pixels.any() else None
            with open_raster(sample.image) as image, open_label(sample.label, image, classes) as truth:
                pairs = _predicted(predictor, image, truth, classes, preview)
                tally = _count(pairs, image, classes, ruler, name=sample.name, group=sample.group, digest=sample.digest)
            if preview:
                tally.examples[sample.name] = preview.layers
            total.add(tally)
            advance()
    return total.gathered()


def count_mask(
    predicted: Path,
    truth: Label,
    image: Path | None,
    readings: tuple[Classes, Classes],
    ruler: Ruler | None,
    **names: str,
) -> Tally:
    """One predicted mask. `readings` are the classes for the prediction and for the truth."""
    with ExitStack() as stack:
        guess = stack.enter_context(open_raster(predicted))
        frame = stack.enter_context(open_raster(image or truth.path))
        if guess.whole != frame.whole:
            sizes = f"is {guess.height}x{guess.width} (height x width), but its label is {frame.height}x{frame.width}"
            raise FileError(predicted, f"{sizes}. Predict at the labels' own size.")
        read = stack.enter_context(open_label(truth, frame, readings[1]))

        def pair(window: Window) -> tuple[Window, np.ndarray, np.ndarray]:
            labels = read(window)
            if image and (missing := read_image(frame, window)[1]) is not None:
                labels[missing] = IGNORE
            return window, read_indices(guess, readings[0], window), labels

        return _count(map(pair, blocks(frame.height, frame.width)), frame, readings[1], ruler, digest="", **names)
