"""The counts of one image, or of each held-out part of a scene, from the windows of its mask."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwright.errors import FileError
from maskwright.inference.evidence import Evidence
from maskwright.inference.postprocessing import Part, Prediction, Wanted, mask_parts
from maskwright.inference.predictor import Predictor
from maskwright.io.geo import millilitres_of_voxel
from maskwright.io.previews import Preview, ThreePlanes, as_layer, class_mask, photo_for, start_preview
from maskwright.io.raster import Raster, Read
from maskwright.io.sample_reader import SampleReader
from maskwright.io.sides import each_part, under
from maskwright.io.volume import VolumeRaster, shape_of
from maskwright.models.targets import Target
from maskwright.schema.classes import IGNORE
from maskwright.schema.counts import ImageCounts, PartOf
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Boundaries
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.boundaries import MAX_PIXELS, BoundaryMetrics
from maskwright.scoring.calibration import reliability
from maskwright.scoring.matching import InstanceMatcher, Matching, Numbers, PartAssignment


class ImageCounter:
    def __init__(
        self,
        truth: SampleReader,
        target: Target,
        boundaries: BoundaryMetrics | None,
        preview: Preview | ThreePlanes | None = None,
        unscored: Collection[int] = (),
    ) -> None:
        self._unscored = unscored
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
        target = self._counted.target
        labels = target.classes.masks(self._truth.labels(part.window, part.pixels if part.pixels.size else None))
        if self._unscored:
            target.leave_out(labels, self._unscored)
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
                labelled=counted.target.labelled_by_class(metrics),
            )
        )
        if self._preview:
            layers = counted.examples[name] = self._preview.layers
            if matching:
                layers["fates"] = matching.fates(layers["true_objects"], layers["predicted_objects"])
        return counted

    def finish_image(
        self, sample: Sample, evidence: Evidence, thresholds: Sequence[float], read_labels: Callable[[], np.ndarray]
    ) -> ScoreAccumulator:
        """With its verdict at each of the thresholds. The labels are on the grid of the evidence."""
        is_image_level = sample.sources.has_image_level_label
        is_labelled = read_labels() != IGNORE if thresholds and not is_image_level else None
        return self.finish(
            name=sample.name,
            group=sample.membership.unit,
            digest=sample.digest,
            largest_regions=tuple(evidence.largest_region(threshold, is_labelled) for threshold in thresholds),
            evidence=evidence,
            flagged=evidence.flagged if is_image_level else None,
        )

    def _measure_boundaries(self) -> tuple[Boundaries, ...]:
        if not self._boundaries:
            return ()
        layers, found = self._full_size.layers, []
        for index in range(len(self._counted.classes)):
            predicted, truth = (class_mask(layers[name], index).reshape(self._shape) for name in ("predicted", "truth"))
            found.append(self._boundaries.measure(predicted, truth, 1))
        return tuple(found)


class Asked(NamedTuple):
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
        return (without(self.unscored, part, self.target) for part in parts)


def record_type(target: Target) -> np.dtype:
    by_class = target.class_axis
    return np.dtype([("index", np.int16, by_class), ("object", np.int32), ("confidence", np.uint8, by_class)])


def as_records(part: Part, target: Target) -> np.ndarray:
    records = np.zeros(part.indices.shape[-2:], record_type(target))
    records["object"] = part.objects if target.has_instances else 0
    _field(records, "index")[:], _field(records, "confidence")[:] = part.indices, part.confidence
    return records


def count_parts(scene: Sample, reader: SampleReader, read: Read, asked: Asked, config: ModelConfig) -> ScoreAccumulator:
    """`read` gives the records of the scene's mask."""
    assert scene.side is not None
    total, origin = ScoreAccumulator(asked.target), PartOf(scene=scene.name, kind=scene.side.cut.kind)
    matchings = _match_by_part(scene, reader, read) if asked.target.has_instances else [None] * len(scene.side.parts)
    for sample, matching in zip(each_part(scene), matchings, strict=True):
        counter, group = count_window(sample, reader, read, asked, config), sample.membership.unit
        total.add(
            counter.finish(name=sample.title, group=group, digest=sample.digest, part_of=origin, matching=matching)
        )
    return total


def count_window(sample: Sample, reader: SampleReader, read: Read, asked: Asked, config: ModelConfig) -> ImageCounter:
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


def without(unscored: Collection[int], part: Part, target: Target) -> Part:
    if unscored:
        target.leave_out(part.indices, unscored)
        if part.objects.size:
            part.objects[part.indices == IGNORE] = 0
    return part
