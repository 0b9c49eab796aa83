"""Counting predictions against labels, at the labels' own size."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from maskwright.data import notes
from maskwright.data.loader import tell_of_headers
from maskwright.data.mask_pairs import Comparison, MaskPair
from maskwright.data.scan import check_same_place
from maskwright.errors import FileError
from maskwright.inference.evidence import Evidence
from maskwright.inference.postprocessing import Part, Prediction, Wanted, mask_parts
from maskwright.inference.predictor import Predictor
from maskwright.inference.slides import for_model, glass_index
from maskwright.inference.watershed import InstanceFinder
from maskwright.io.geo import millilitres_of_voxel
from maskwright.io.masks import region_of, stored_codes
from maskwright.io.opening import open_raster
from maskwright.io.previews import Preview, ThreePlanes, as_layer, class_mask, photo_for, start_preview
from maskwright.io.pyramid import Level, mask_on
from maskwright.io.raster import Raster
from maskwright.io.sample_reader import Read, SampleReader
from maskwright.io.scratch import Scratch, SparseScratch
from maskwright.io.sides import at_level, each_part, has_labels_in, under
from maskwright.io.volume import VolumeRaster, on_grid_of, shape_of
from maskwright.models.targets import Target, target_for
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.sample import Label, Sample, Sources
from maskwright.schema.scores import Boundaries, ImageCounts, PartOf
from maskwright.schema.window import Window
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.boundaries import MAX_PIXELS, BoundaryMetrics
from maskwright.scoring.calibration import reliability
from maskwright.scoring.matching import InstanceMatcher, Matching, Numbers, PartAssignment
from maskwright.scoring.slides import scored_reader, what_is_scored
from maskwright.scoring.verdicts import THRESHOLDS, has_trade_off
from maskwright.support.console import progress
from maskwright.support.processes import shard

_MAX_OBJECT_SIDE = 256
"""So far around a slide's labels is predicted too, so that the objects that reach them are whole."""


class ImageCounter:
    def __init__(
        self,
        truth: SampleReader,
        target: Target,
        boundaries: BoundaryMetrics | None,
        preview: Preview | ThreePlanes | None = None,
        unscored: Collection[int] = (),
    ) -> None:
        self._unscored = list(unscored)
        image = truth.image
        if boundaries and isinstance(image, VolumeRaster):
            boundaries = boundaries.for_volume(image.spacing)
        elif boundaries and image.whole.area > MAX_PIXELS:
            raise FileError(
                image.path, f"has over {MAX_PIXELS:,} pixels, the limit for boundary scores. Cut it into tiles."
            )
        self._truth, self._boundaries, self._preview = truth, boundaries, preview
        self._shape = shape_of(image)
        self._counted = ScoreAccumulator(target)
        self._full_size = Preview(image.height, image.width, side=max(image.height, image.width))
        self._matcher = InstanceMatcher() if target.has_instances else None

    def add(self, part: Part) -> None:
        classes = self._counted.classes
        labels = classes.masks(self._truth.labels(part.window, part.pixels if part.pixels.size else None))
        if classes.overlap:
            labels[self._unscored] = IGNORE
        self._counted.matrix.update(part.indices, labels)
        is_shown = self._boundaries or self._preview
        layers = {"truth": as_layer(labels), "predicted": as_layer(part.indices)} if is_shown else {}
        if part.confidence.size:
            counts = (labels != IGNORE) & (part.indices != IGNORE)
            self._counted.reliability += reliability(part.confidence[counts] / 100, (part.indices == labels)[counts])
        if self._boundaries:
            self._full_size.add(part.window, **layers)
        if self._matcher:
            numbers = self._truth.numbers(part.window, labels)
            self._matcher.add(Numbers(numbers, labels), Numbers(part.objects, part.indices))
            layers |= {"true_objects": numbers, "predicted_objects": part.objects}
        if self._preview:
            self._preview.add(part.window, **layers)

    def finish(
        self,
        *,
        name: str,
        group: str,
        digest: str,
        largest_regions: tuple[int, ...] = (),
        part_of: PartOf | None = None,
        matching: Matching | None = None,
        evidence: Evidence | None = None,
        flagged: bool | None = None,
    ) -> ScoreAccumulator:
        """A part of a scene brings its `matching`, since objects reach beyond it."""
        counted = self._counted
        if self._truth.labelled:  # Each pixel of a slide's level stands for a square of level 0.
            area = round(self._truth.sources.downsample or 1) ** 2
            state = counted.matrix.state_dict()
            counted.matrix.load_state_dict(state | {"counts": state["counts"] * area})
            counted.reliability *= area
        metrics = counted.matrix.compute(all_processes=False)
        if self._matcher and not matching:
            matching = self._matcher.match()
        counted.images.append(
            ImageCounts(
                name=name,
                group=group,
                digest=digest,
                right=tuple(metrics.intersection.tolist()),
                true=tuple(metrics.target_area.tolist()),
                predicted=tuple(metrics.predicted_area.tolist()),
                boundaries=self._measure_boundaries(),
                is_volume=len(self._shape) == 3,
                objects=matching.counts() if matching else None,
                largest_regions=largest_regions,
                part_of=part_of,
                confidence=evidence.confidence if evidence else None,
                score=evidence.score() if evidence else None,
                unfamiliar=evidence.unfamiliar if evidence else None,
                flagged=flagged,
                voxel_millilitres=millilitres_of_voxel(self._truth.image),
                labelled=tuple(metrics.counts.sum((1, 2)).tolist()) if counted.classes.overlap else (),
            )
        )
        if self._preview:
            layers = counted.examples[name] = self._preview.layers
            if matching:
                layers["fates"] = matching.fates(layers["true_objects"], layers["predicted_objects"])
        return counted

    def _measure_boundaries(self) -> tuple[Boundaries, ...]:
        if not self._boundaries:
            return ()
        layers, classes = [self._full_size.layers[name] for name in ("predicted", "truth")], self._counted.classes

        def measure(metrics: BoundaryMetrics, index: int) -> Boundaries:
            predicted, truth = (
                (class_mask(one, index) if classes.overlap else one).reshape(self._shape) for one in layers
            )
            return metrics.measure(predicted, truth, 1 if classes.overlap else index)

        return tuple(measure(self._boundaries, index) for index in range(len(classes)))


class _Asked(NamedTuple):
    target: Target
    """Of the labels."""
    boundaries: BoundaryMetrics | None
    unscored: Collection[int]
    examples: bool
    thresholds: Sequence[float]
    """At which verdicts are tried."""

    def mask(self, predictor: Predictor, predictions: Iterable[Prediction], image: Raster) -> Iterator[Part]:
        """With all that the labels' scores need."""
        wanted = Wanted(confidence=True, objects=self.target.has_instances)
        parts = mask_parts(predictions, image, predictor.config, predictor.postprocessing, wanted)
        return (_without(self.unscored, part) for part in parts)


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
    asked = _Asked(target, boundaries, unscored, bool(report_of), thresholds)
    own = shard(samples)
    total = ScoreAccumulator(target)
    with progress("Scoring", len(own)) as advance:
        opened = ((sample, SampleReader.of(sample, classes, predictor.config.bands)) for sample in own)
        for sample, reader in predictor.ahead(opened, lambda pair: None if pair[0].slide else pair[1].image):
            with reader:
                is_in_parts = sample.side is not None and sample.side.parts
                count = _count_scene if is_in_parts else _count_sample
                is_slide = sample.slide and not sample.sources.downsample
                total.add((_count_slide if is_slide else count)(predictor, sample, reader, asked))
            advance()
    if warn:
        predictor.print_warnings()
    if predictor.config.temperature is None:  # Its confidence claims to be no probability.
        total.reliability.fill(0)
    return total.gathered()


def _count_sample(predictor: Predictor, sample: Sample, reader: SampleReader, asked: _Asked) -> ScoreAccumulator:
    image, config = reader.image, predictor.config
    preview = start_preview(image, config) if asked.examples and sample.pixels.any() else None
    counter = ImageCounter(reader, asked.target, asked.boundaries, preview, asked.unscored)
    evidence = Evidence(image, config.classes, with_regions=bool(asked.thresholds))
    for part in asked.mask(predictor, evidence.watch(predictor.parts(image)), image):
        if preview:
            preview.add(part.window, photo=photo_for(preview, part.pixels, config))
        counter.add(part)
        evidence.add_mask(part)
    is_image_level = sample.sources.has_image_level_label
    is_labelled = reader.all_labels() != IGNORE if asked.thresholds and not is_image_level else None
    largest = tuple(evidence.largest_region(threshold, is_labelled) for threshold in asked.thresholds)
    unit, flagged = sample.membership.unit, evidence.flagged if is_image_level else None
    return counter.finish(
        name=sample.name, group=unit, digest=sample.digest, largest_regions=largest, evidence=evidence, flagged=flagged
    )


def _count_scene(predictor: Predictor, scene: Sample, reader: SampleReader, asked: _Asked) -> ScoreAccumulator:
    """The held-out parts are cut from the mask that the whole scene gets, and each is counted as an image is."""
    assert scene.side is not None
    is_matched_whole = asked.target.has_instances  # Instances reach beyond the parts that they are scored in.
    with closing(Scratch(scene.width, _record_type(asked.target.classes))) as mask:
        predictions = predictor.parts(
            reader.image, needed=None if is_matched_whole else partial(has_labels_in, scene.side)
        )
        for part in asked.mask(predictor, predictions, reader.image):
            mask.write(part.window, _as_records(part, asked.target))
        return _count_parts(scene, reader, mask.read, asked, predictor.config)


def _count_slide(predictor: Predictor, slide: Sample, full: SampleReader, asked: _Asked) -> ScoreAccumulator:
    """What is near its labels is predicted as `predict` does it, and counted as `score` counts that mask."""
    config, classes, is_image_level = predictor.config, asked.target.classes, slide.sources.has_image_level_label
    level = for_model(full.image, config)
    assert isinstance(level, Level)
    scored = what_is_scored(full, asked.target, whole=bool(asked.boundaries))
    settings = predictor.postprocessing.settings(config)
    margin = max(settings.min_size, _MAX_OBJECT_SIDE * (asked.target.has_instances or settings.drops_instances))

    side = None if margin else at_level(slide, level.downsample).side

    def is_needed(tile: Window) -> bool:
        if is_image_level or settings.largest_only:
            return True
        return scored.is_near(tile, level.downsample, margin) and (not side or has_labels_in(side, tile))

    glass = np.zeros((), _record_type(classes))
    glass["index"], glass["confidence"] = glass_index(config.classes), 100
    evidence = Evidence(level, config.classes, with_regions=bool(asked.thresholds))
    with closing(SparseScratch(level.whole, glass)) as mask:
        for part in asked.mask(predictor, evidence.watch(predictor.parts(level, needed=is_needed)), level):
            mask.write(part.window, _as_records(part, asked.target))
            evidence.add_mask(part)

        scene = at_level(slide, scored.downsample)
        rows, columns = level.under_centres(scene.window[2:], scored.downsample)

        def read(window: Window) -> np.ndarray:
            found = mask.take(rows[window.slices[0]], columns[window.slices[1]])
            return np.full((window.height, window.width), glass) if found is None else found

        reader = full.at(scored.downsample).turn_to(scene)
        reader.labelled = scored.labelled
        if slide.side and slide.side.parts:
            return _count_parts(scene, reader, read, asked, config)
        scene = replace(scene, window=scored.box(scene.window))
        counter = _count_window(scene, reader, read, asked, config)
    is_labelled = None
    if asked.thresholds and not is_image_level:
        is_labelled = full.at(level.downsample).all_labels() != IGNORE
    return counter.finish(
        name=slide.name,
        group=slide.membership.unit,
        digest=slide.digest,
        largest_regions=tuple(evidence.largest_region(threshold, is_labelled) for threshold in asked.thresholds),
        evidence=evidence,
        flagged=evidence.flagged if is_image_level else None,
    )


def _record_type(classes: Classes) -> np.dtype:
    by_class = (len(classes),) if classes.overlap else ()
    return np.dtype([("index", np.int16, by_class), ("object", np.int32), ("confidence", np.uint8, by_class)])


def _as_records(part: Part, target: Target) -> np.ndarray:
    records = np.zeros(part.indices.shape[-2:], _record_type(target.classes))
    records["object"] = part.objects if target.has_instances else 0
    _field(records, "index")[:], _field(records, "confidence")[:] = part.indices, part.confidence
    return records


def _count_parts(
    scene: Sample, reader: SampleReader, read: Read, asked: _Asked, config: ModelConfig
) -> ScoreAccumulator:
    """`read` gives the records of the scene's mask."""
    assert scene.side is not None
    total, origin = ScoreAccumulator(asked.target), PartOf(scene=scene.name, kind=scene.side.cut.kind)
    matchings = _match_by_part(scene, reader, read) if asked.target.has_instances else [None] * len(scene.side.parts)
    for sample, matching in zip(each_part(scene), matchings, strict=True):
        counter, group = _count_window(sample, reader, read, asked, config), sample.membership.unit
        total.add(
            counter.finish(name=sample.title, group=group, digest=sample.digest, part_of=origin, matching=matching)
        )
    return total


def _count_window(sample: Sample, reader: SampleReader, read: Read, asked: _Asked, config: ModelConfig) -> ImageCounter:
    reader.turn_to(sample)
    windows = reader.blocks()
    preview = start_preview(reader.image, config) if asked.examples and windows else None
    counter = ImageCounter(reader, asked.target, asked.boundaries, preview, asked.unscored)
    for window in windows:
        predicted = read(window.inside(sample.window))
        pixels = reader.pixels(window) if preview or not reader.labelled else np.empty(0)
        if preview:
            preview.add(window, photo=photo_for(preview, pixels, config))
        indices, confidence = _field(predicted, "index").copy(), _field(predicted, "confidence")
        counter.add(Part(window, indices, pixels, confidence, predicted["object"]))
    if isinstance(preview, Preview):
        preview.fill_rest(photo=255, truth=IGNORE, predicted=IGNORE)
    return counter


def _field(records: np.ndarray, name: str) -> np.ndarray:
    """A view, with any axis of classes first."""
    return np.moveaxis(records[name], (0, 1), (-2, -1))


def _match_by_part(scene: Sample, reader: SampleReader, read: Read) -> Iterable[Matching]:
    """Objects are matched whole, over all of the scene, and then assigned to its held-out parts."""
    assert scene.side is not None
    cut, matcher, true_parts, found_parts = scene.side.cut, InstanceMatcher(), PartAssignment(), PartAssignment()
    reader.turn_to(replace(scene, side=None))
    for window in reader.blocks():
        predicted, labels = read(window), reader.labels(window)
        true = reader.numbers(window, labels)
        matcher.add(Numbers(true, labels), Numbers(predicted["object"], predicted["index"]))
        parts = under(cut, window, cut.part_of_cells)
        true_parts.add(true, parts)
        found_parts.add(predicted["object"], parts)
    matching = matcher.match()
    return (matching.in_part(part, true_parts, found_parts) for part in scene.side.parts)


def _without(unscored: Collection[int], part: Part) -> Part:
    if unscored and part.indices.ndim > 2:
        part.indices[list(unscored)] = IGNORE
    elif unscored:
        is_unscored = np.isin(part.indices, list(unscored))
        part.indices[is_unscored] = IGNORE
        if part.objects.size:
            part.objects[is_unscored] = 0
    return part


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
        parts: Iterable[Part] = (_without(comparison.unscored, Part(one, read(one))) for one in reader.blocks())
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
