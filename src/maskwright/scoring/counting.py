"""Counting a model's predictions, or masks from files, against labels at the labels' own size."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from maskwright.data import notes
from maskwright.data.loader import tell_of_headers
from maskwright.data.mask_pairs import Comparison, MaskPair
from maskwright.data.scan import check_same_place
from maskwright.errors import FileError
from maskwright.inference.evidence import Evidence
from maskwright.inference.postprocessing import Part
from maskwright.inference.predictor import Predictor
from maskwright.inference.watershed import InstanceFinder
from maskwright.io.masks import region_of, stored_codes
from maskwright.io.opening import open_raster
from maskwright.io.previews import photo_for, start_preview
from maskwright.io.pyramid import Level, mask_on
from maskwright.io.raster import Raster
from maskwright.io.sample_reader import SampleReader
from maskwright.io.scratch import Scratch
from maskwright.io.sides import has_labels_in
from maskwright.io.volume import VolumeRaster, on_grid_of
from maskwright.models.targets import Target, target_for
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.sample import Label, Sample, Sources
from maskwright.schema.window import Window
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.boundaries import BoundaryMetrics
from maskwright.scoring.image_counter import Asked, ImageCounter, as_records, count_parts, record_type, without
from maskwright.scoring.slides import count_slide, scored_reader
from maskwright.scoring.verdicts import THRESHOLDS, has_trade_off
from maskwright.support.busy_cores import yielding_busy_cores
from maskwright.support.console import progress
from maskwright.support.processes import shard


def target_of_labels(classes: Classes, sources: Iterable[Sources]) -> Target:
    """For all of them together, since an image without a label file holds no objects either."""
    return target_for(classes, instances=any(one.has_objects for one in sources))


def count_samples(
    predictor: Predictor,
    samples: Sequence[Sample],
    classes: Classes,
    boundaries: BoundaryMetrics | None = None,
    *,
    report_of: Sequence[Sample] = (),
    unscored: Collection[int] = (),
    thresholds: Sequence[float] = (),
    warn: bool = True,
) -> ScoreAccumulator:
    """Every process must call. Each counts its shard, and all get the whole.

    `report_of` has all the samples of a report, if these are among them. It needs examples, and verdicts with other flags.
    `unscored` are classes that this call ignores. Predicting one is a miss, and gives that class no score.
    """
    target = target_of_labels(classes, (sample.sources for sample in report_of or samples))
    thresholds = thresholds or (THRESHOLDS if has_trade_off(report_of, classes) else ())
    asked = Asked(target, boundaries, unscored, bool(report_of), thresholds)
    own = shard(samples)
    total = ScoreAccumulator(target)
    with yielding_busy_cores(), progress("Scoring", len(own)) as advance:
        opened = ((sample, SampleReader.of(sample, classes, predictor.config.bands)) for sample in own)
        for sample, reader in predictor.ahead(opened, lambda pair: None if pair[0].slide else pair[1].image):
            with reader:
                is_in_parts = sample.side is not None and sample.side.parts
                count = _count_scene if is_in_parts else _count_sample
                is_slide = sample.slide and not sample.sources.downsample
                total.add((count_slide if is_slide else count)(predictor, sample, reader, asked))
            advance()
    if warn:
        predictor.print_warnings(samples=samples)
    if predictor.config.temperature is None:  # Its confidence claims to be no probability.
        total.reliability.fill(0)
    return total.gathered()


def _count_sample(predictor: Predictor, sample: Sample, reader: SampleReader, asked: Asked) -> ScoreAccumulator:
    image, config = reader.image, predictor.config
    preview = start_preview(image, config) if asked.examples and sample.pixels.any() else None
    counter = ImageCounter(reader, asked.target, asked.boundaries, preview, asked.unscored)
    evidence = Evidence(image, predictor.target, with_regions=bool(asked.thresholds))
    for part in asked.mask(predictor, evidence.watch(predictor.parts(image)), image):
        if preview:
            preview.add(part.window, photo=photo_for(preview, part.pixels, config))
        counter.add(part)
        evidence.add_mask(part)
    return counter.finish_image(sample, evidence, asked.thresholds, reader.all_labels)


def _count_scene(predictor: Predictor, scene: Sample, reader: SampleReader, asked: Asked) -> ScoreAccumulator:
    """The held-out parts are cut from the mask that the whole scene gets, and each is counted as an image is."""
    assert scene.side is not None
    is_matched_whole = asked.target.has_instances  # Instances reach beyond the parts that they are scored in.
    with closing(Scratch(scene.width, record_type(asked.target))) as mask:
        predictions = predictor.parts(
            reader.image, needed=None if is_matched_whole else partial(has_labels_in, scene.side)
        )
        for part in asked.mask(predictor, predictions, reader.image):
            mask.write(part.window, as_records(part, asked.target))
        return count_parts(scene, reader, mask.read, asked, predictor.config)


def count_mask(
    pair: MaskPair, comparison: Comparison, target: Target, boundaries: BoundaryMetrics | None
) -> ScoreAccumulator:
    """One predicted mask against its label."""
    classes = comparison.classes
    with ExitStack() as stack:
        reader = stack.enter_context(scored_reader(pair.truth, target, comparison.bands, whole=bool(boundaries)))

        def opened(sources: Sources) -> SampleReader:
            predicted = stack.enter_context(SampleReader(sources, comparison.predicted_classes, None))
            _lay_on(reader, predicted)
            return predicted

        by_class = [opened(Sources((), Label(path))) if path else None for path in pair.by_class]
        predicted = next(filter(None, by_class), None) or opened(pair.predicted)

        def of_class(own: SampleReader | None, window: Window) -> np.ndarray:
            if own is None:
                return np.zeros((window.height, window.width), np.int16)
            return own.labels(window) if comparison.are_ours else region_of(own.image, window).astype(np.int16)

        def read(window: Window) -> np.ndarray:
            if by_class:
                return np.stack([of_class(own, window) for own in by_class])
            return comparison.predicted_classes.masks(predicted.labels(window))

        counter = ImageCounter(reader, target, boundaries, unscored=comparison.unscored)
        parts: Iterable[Part] = (without(comparison.unscored, Part(one, read(one)), target) for one in reader.blocks())
        for part in _with_objects(parts, pair, predicted, reader.image, classes) if target.has_instances else parts:
            counter.add(part)
        return counter.finish(name=pair.name, group=pair.group, digest="")


def _lay_on(reader: SampleReader, predicted: SampleReader) -> None:
    predicted.move_onto(reader.image, "label")
    image, mask = reader.image, predicted.image
    if isinstance(mask, VolumeRaster):
        _tell_of_move(mask)
    if mask.whole != image.whole:
        sizes = f"is {mask.height}x{mask.width} (height x width), but its label is {image.height}x{image.width}"
        raise FileError(mask.path, f"{sizes}. Predict at the labels' own size.")
    if reader.label.file is not None:
        check_same_place(reader.label.file, mask, "label")
    check_same_place(image, mask, "image")


def _with_objects(
    parts: Iterable[Part], pair: MaskPair, predicted: SampleReader, image: Raster, classes: Classes
) -> Iterator[Part]:
    """As the mask numbers them, or else as `predict` did beside it, or else its connected regions."""
    if pair.predicted.has_objects:
        yield from (part._replace(objects=predicted.numbers(part.window, part.indices)) for part in parts)
    elif pair.numbered:
        with open_raster(pair.numbered) as file:
            numbered = on_grid_of(image, mask_on(image, file), "label")
            for part in parts:
                yield part._replace(objects=stored_codes(numbered, part.window) * (part.indices != IGNORE))
    else:
        with InstanceFinder(image, classes.background, IGNORE if isinstance(image, Level) else None) as finder:
            for part in parts:
                finder.add(part.window, part.indices)
            finder.find()
            yield from (Part(window, indices, objects=numbers) for window, indices, numbers in finder.strips())


def _tell_of_move(mask: VolumeRaster) -> None:
    if mask.was_resampled:
        notes.assume("Predictions on another grid than their labels are resampled to it, by position.")
    tell_of_headers({mask.path: mask.warnings})
