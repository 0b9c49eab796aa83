"""Counting predictions against labels, at the labels' own size."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maskwright import kit
from maskwright.datasets.predictions import Comparison, MaskPair
from maskwright.datasets.scan.fit import check_same_place
from maskwright.errors import FileError
from maskwright.prediction.model import Predictor
from maskwright.rasters.previews import Preview, photo_for, start_preview
from maskwright.rasters.raster import Raster
from maskwright.rasters.sample_reader import SampleReader
from maskwright.rasters.three_planes import ThreePlanes
from maskwright.rasters.volume_rasters import VolumeRaster
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Boundaries, ImageCounts
from maskwright.schema.window import Window
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.boundaries import MOST_PIXELS, BoundaryMetrics
from maskwright.support.console import progress


class _Part(NamedTuple):
    """A window with its predicted and true class indices."""

    window: Window
    predicted: np.ndarray
    truth: np.ndarray


def count_samples(
    predictor: Predictor,
    samples: Sequence[Sample],
    classes: Classes,
    boundaries: BoundaryMetrics | None = None,
    *,
    examples: bool = False,
    unscored: Collection[int] = (),
) -> ScoreAccumulator:
    """Every process must call. Each counts its share, and all get the whole.

    `unscored` are classes that this call ignores. Predicting one is a miss, and gives that class no score.
    """
    share = kit.shard(samples)
    total = ScoreAccumulator(classes)
    with progress("Scoring", len(share)) as advance:
        for sample in share:
            total.add(_count_sample(predictor, sample, classes, boundaries, unscored, example=examples))
            advance()
    predictor.warn_of_scales()
    return total.gathered()


def _count_sample(
    predictor: Predictor,
    sample: Sample,
    classes: Classes,
    boundaries: BoundaryMetrics | None,
    unscored: Collection[int],
    *,
    example: bool,
) -> ScoreAccumulator:
    with SampleReader.of(sample, classes, predictor.card.bands) as reader:
        preview = start_preview(reader.image, predictor.card) if example and sample.pixels.any() else None
        parts = _predicted_parts(predictor, reader, unscored, preview)
        counted = _count_image(
            parts, reader.image, classes, boundaries, name=sample.name, group=sample.group, digest=sample.digest
        )
    if preview:
        counted.examples[sample.name] = preview.layers
    return counted


def _predicted_parts(
    predictor: Predictor, reader: SampleReader, unscored: Collection[int], preview: Preview | ThreePlanes | None
) -> Iterator[_Part]:
    for blended, predicted in predictor.parts(reader.image):
        truth = reader.labels(blended.window, blended.pixels)
        if preview:
            photo = photo_for(preview, blended.pixels, predictor.card)
            preview.add(blended.window, photo=photo, truth=truth, predicted=predicted)
        if unscored:
            predicted[np.isin(predicted, list(unscored))] = IGNORE
        yield _Part(blended.window, predicted, truth)


def count_mask(pair: MaskPair, comparison: Comparison, boundaries: BoundaryMetrics | None) -> ScoreAccumulator:
    """One predicted mask against its label."""
    classes = comparison.classes
    with (
        SampleReader(pair.predicted, comparison.predicted_classes, None) as predicted,
        SampleReader(pair.truth, classes, comparison.bands) as reader,
    ):
        predicted.move_onto(reader.image, "label")
        image, mask = reader.image, predicted.image
        if isinstance(mask, VolumeRaster):
            _tell_of_move(mask, comparison.notes)
        if mask.whole != image.whole:
            sizes = f"is {mask.height}x{mask.width} (height x width), but its label is {image.height}x{image.width}"
            raise FileError(mask.path, f"{sizes}. Predict at the labels' own size.")
        if reader.label.file is not None:
            check_same_place(reader.label.file, mask, "label")
        check_same_place(image, mask, "image")
        parts = (_Part(window, predicted.labels(window), reader.labels(window)) for window in reader.blocks())
        return _count_image(parts, image, classes, boundaries, name=pair.name, group=pair.group, digest="")


def _tell_of_move(mask: VolumeRaster, notes: Notes) -> None:
    if mask.was_resampled:
        notes.assume("Predictions on another grid than their labels are resampled to it, by position.")
    for doubt in mask.doubts:
        notes.warn("geometry", doubt, mask.path)


def _count_image(
    parts: Iterable[_Part],
    image: Raster,
    classes: Classes,
    boundaries: BoundaryMetrics | None,
    *,
    name: str,
    group: str,
    digest: str,
) -> ScoreAccumulator:
    is_volume = isinstance(image, VolumeRaster)
    if boundaries and not is_volume and image.whole.area > MOST_PIXELS:
        raise FileError(
            image.path, f"has over {MOST_PIXELS:,} pixels, the limit for boundary scores. Cut it into tiles."
        )
    counted = ScoreAccumulator(classes)
    full_size = Preview(image.height, image.width, side=max(image.height, image.width))
    for part in parts:
        counted.matrix.update(part.predicted, part.truth)
        if boundaries:
            full_size.add(part.window, predicted=part.predicted, truth=part.truth)

    measured: tuple[Boundaries, ...] = ()
    if boundaries:
        predicted, truth = full_size.layers["predicted"], full_size.layers["truth"]
        if isinstance(image, VolumeRaster):
            boundaries = boundaries.for_volume(image.spacing)
            predicted, truth = predicted.reshape(image.grid.shape), truth.reshape(image.grid.shape)
        measured = boundaries.measure(predicted, truth, len(classes))
    metrics = counted.matrix.compute(all_processes=False)
    counted.images.append(
        ImageCounts(
            name=name,
            group=group,
            digest=digest,
            right=tuple(metrics.intersection.tolist()),
            true=tuple(metrics.target_area.tolist()),
            predicted=tuple(metrics.predicted_area.tolist()),
            boundaries=measured,
            is_volume=is_volume,
        )
    )
    return counted
