"""Counting predictions against labels, at the labels' own size."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwright import kit
from maskwright.datasets.predictions import Comparison, MaskPair
from maskwright.datasets.scan.fit import check_same_place
from maskwright.errors import FileError
from maskwright.objects.finding import ObjectFinder
from maskwright.objects.scratch import Scratch
from maskwright.prediction.masks import Part, Parts, Wanted, mask_parts
from maskwright.prediction.predictor import Predictor
from maskwright.rasters.display.previews import photo_for, start_preview
from maskwright.rasters.labels import stored_codes
from maskwright.rasters.raster import Raster, open_raster
from maskwright.rasters.sample_reader import SampleReader
from maskwright.rasters.volume_rasters import VolumeRaster, on_grid_of
from maskwright.schema.catalog import Notes
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.sample import Sample, Sources
from maskwright.schema.scores import PartOf
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.boundaries import BoundaryMetrics
from maskwright.scoring.homes import Homes
from maskwright.scoring.image_counter import ImageCounter
from maskwright.scoring.objects import Matching, Numbers, ObjectMatcher
from maskwright.scoring.verdicts import RegionSizes, has_trade_off
from maskwright.support.console import progress
from maskwright.tiling.tiler import everywhere

_PREDICTED = np.dtype([("index", np.int16), ("object", np.int32)])


class _Asked(NamedTuple):
    classes: Classes
    boundaries: BoundaryMetrics | None
    unscored: Collection[int]
    objects: bool
    examples: bool
    trade_off: bool


def are_objects(sources: Iterable[Sources]) -> bool:
    """For all of them together, since an image without a label file holds no objects either."""
    return any(one.has_objects for one in sources)


def count_samples(
    predictor: Predictor,
    samples: Sequence[Sample],
    classes: Classes,
    boundaries: BoundaryMetrics | None = None,
    *,
    report_of: Sequence[Sample] = (),
    unscored: Collection[int] = (),
) -> ScoreAccumulator:
    """Every process must call. Each counts its share, and all get the whole.

    `report_of` has all the samples of a report, if these are among them. It needs examples, and verdicts with other flags.
    `unscored` are classes that this call ignores. Predicting one is a miss, and gives that class no score.
    """
    objects = are_objects(sample.sources for sample in report_of or samples)
    asked = _Asked(
        classes, boundaries, unscored, objects, bool(report_of), has_trade_off(report_of, classes.background)
    )
    share = kit.shard(samples)
    total = ScoreAccumulator(classes)
    with progress("Scoring", len(share)) as advance:
        for sample in share:
            with SampleReader.of(sample, classes, predictor.card.bands) as reader:
                is_in_parts = sample.side is not None and sample.side.parts
                total.add((_count_scene if is_in_parts else _count_sample)(predictor, sample, reader, asked))
            advance()
    predictor.warn_of_scales()
    return total.gathered()


def _count_sample(predictor: Predictor, sample: Sample, reader: SampleReader, asked: _Asked) -> ScoreAccumulator:
    image, card = reader.image, predictor.card
    preview = start_preview(image, card) if asked.examples and sample.pixels.any() else None
    counter = ImageCounter(reader, asked.classes, asked.boundaries, preview, objects=asked.objects)
    sizes = RegionSizes(image, asked.classes.background) if asked.trade_off else None
    parts = _watched(predictor.parts(image), sizes)
    for part in mask_parts(parts, image, card, predictor.caution, Wanted(objects=asked.objects)):
        if preview:
            preview.add(part.window, photo=photo_for(preview, part.pixels, card))
        counter.add(_without(asked.unscored, part))
    largest = sizes.largest(reader.all_labels() != IGNORE) if sizes else ()
    return counter.finish(name=sample.name, group=sample.kin.unit, digest=sample.digest, largest_regions=largest)


def _count_scene(predictor: Predictor, scene: Sample, reader: SampleReader, asked: _Asked) -> ScoreAccumulator:
    """The held-out parts are cut from the mask that the whole scene gets, and each is counted as an image is."""
    assert scene.side is not None
    card, total = predictor.card, ScoreAccumulator(asked.classes)
    with closing(Scratch(scene.width, _PREDICTED)) as mask:
        parts = predictor.parts(reader.image, needed=everywhere if asked.objects else scene.side.has_labels_in)
        for part in mask_parts(parts, reader.image, card, predictor.caution, Wanted(objects=asked.objects)):
            predicted = np.zeros(part.indices.shape, _PREDICTED)
            predicted["index"], predicted["object"] = part.indices, part.objects if asked.objects else 0
            mask.write(part.window, predicted)

        matchings = _match_by_part(scene, reader, mask, asked) if asked.objects else [None] * len(scene.side.parts)
        for sample, matching in zip(scene.each_part(), matchings, strict=True):
            reader.turn_to(sample)
            preview = start_preview(reader.image, card) if asked.examples else None
            counter = ImageCounter(reader, asked.classes, asked.boundaries, preview, objects=asked.objects)
            for window in reader.blocks():
                predicted, pixels = mask.read(window.inside(sample.window)), reader.pixels(window)
                if preview:
                    preview.add(window, photo=photo_for(preview, pixels, card))
                part = Part(window, predicted["index"].copy(), pixels, objects=predicted["object"])
                counter.add(_without(asked.unscored, part))
            origin = PartOf(scene=scene.name, kind=scene.side.cut.kind)
            total.add(
                counter.finish(
                    name=sample.title, group=sample.kin.unit, digest=sample.digest, part_of=origin, matching=matching
                )
            )
    return total


def _match_by_part(scene: Sample, reader: SampleReader, mask: Scratch, asked: _Asked) -> Iterable[Matching]:
    """Objects are matched whole, over all of the scene, and then dealt to its held-out parts."""
    assert scene.side is not None
    cut, matcher, true_homes, found_homes = scene.side.cut, ObjectMatcher(), Homes(), Homes()
    reader.turn_to(replace(scene, side=None))
    for window in reader.blocks():
        predicted, labels = mask.read(window), reader.labels(window)
        found = _without(asked.unscored, Part(window, predicted["index"].copy(), objects=predicted["object"].copy()))
        true = reader.numbers(window, labels)
        matcher.add(Numbers(true, labels), Numbers(found.objects, found.indices))
        parts = cut.under(window, cut.part_of_cells)
        true_homes.add(true, parts)
        found_homes.add(found.objects, parts)
    matching = matcher.match()
    return (matching.in_part(part, true_homes, found_homes) for part in scene.side.parts)


def _watched(parts: Parts, sizes: RegionSizes | None) -> Parts:
    for blended, likeliest in parts:
        if sizes:
            sizes.add(blended, likeliest)
        yield blended, likeliest


def _without(unscored: Collection[int], part: Part) -> Part:
    if unscored:
        is_unscored = np.isin(part.indices, list(unscored))
        part.indices[is_unscored] = IGNORE
        if part.objects.size:
            part.objects[is_unscored] = 0
    return part


def count_mask(
    pair: MaskPair, comparison: Comparison, boundaries: BoundaryMetrics | None, *, objects: bool
) -> ScoreAccumulator:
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
        counter = ImageCounter(reader, classes, boundaries, objects=objects)
        parts: Iterable[Part] = (Part(window, predicted.labels(window)) for window in reader.blocks())
        for part in _with_objects(parts, pair, predicted, image, classes) if objects else parts:
            counter.add(part)
        return counter.finish(name=pair.name, group=pair.group, digest="")


def _with_objects(
    parts: Iterable[Part], pair: MaskPair, predicted: SampleReader, image: Raster, classes: Classes
) -> Iterator[Part]:
    """As the mask numbers them, or else as `predict` did beside it, or else its connected regions."""
    if are_objects([pair.predicted]):
        yield from (part._replace(objects=predicted.numbers(part.window, part.indices)) for part in parts)
    elif pair.numbered:
        with open_raster(pair.numbered) as file:
            numbered = on_grid_of(image, file, "label")
            for part in parts:
                yield part._replace(objects=stored_codes(numbered, part.window) * (part.indices != IGNORE))
    else:
        with ObjectFinder(image, classes.background) as finder:
            for part in parts:
                finder.add(part.window, part.indices)
            finder.find()
            yield from (Part(window, indices, objects=numbers) for window, indices, numbers in finder.strips())


def _tell_of_move(mask: VolumeRaster, notes: Notes) -> None:
    if mask.was_resampled:
        notes.assume("Predictions on another grid than their labels are resampled to it, by position.")
    for doubt in mask.doubts:
        notes.warn("geometry", doubt, mask.path)
