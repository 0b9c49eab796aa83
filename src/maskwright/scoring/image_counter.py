"""All that is counted in one image, part by part."""

from maskwright.errors import FileError
from maskwright.models.targets import Target
from maskwright.prediction.masks import Part
from maskwright.rasters.display.previews import Preview
from maskwright.rasters.display.three_planes import ThreePlanes
from maskwright.rasters.sample_reader import SampleReader
from maskwright.rasters.volume_rasters import VolumeRaster, shape_of
from maskwright.schema.scores import Boundaries, ImageCounts, PartOf
from maskwright.scoring.accumulator import ScoreAccumulator
from maskwright.scoring.boundaries import MOST_PIXELS, BoundaryMetrics
from maskwright.scoring.objects import Matching, Numbers, ObjectMatcher


class ImageCounter:
    def __init__(
        self,
        truth: SampleReader,
        target: Target,
        boundaries: BoundaryMetrics | None,
        preview: Preview | ThreePlanes | None = None,
    ) -> None:
        image = truth.image
        if boundaries and isinstance(image, VolumeRaster):
            boundaries = boundaries.for_volume(image.spacing)
        elif boundaries and image.whole.area > MOST_PIXELS:
            raise FileError(
                image.path, f"has over {MOST_PIXELS:,} pixels, the limit for boundary scores. Cut it into tiles."
            )
        self._truth, self._boundaries, self._preview = truth, boundaries, preview
        self._shape = shape_of(image)
        self._counted = ScoreAccumulator(target)
        self._full_size = Preview(image.height, image.width, side=max(image.height, image.width))
        self._matcher = ObjectMatcher() if target.has_instances else None

    def add(self, part: Part) -> None:
        labels = self._truth.labels(part.window, part.pixels if part.pixels.size else None)
        layers = {"truth": labels, "predicted": part.indices}
        self._counted.matrix.update(part.indices, labels)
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
    ) -> ScoreAccumulator:
        """A part of a scene brings its `matching`, since objects reach beyond it."""
        counted = self._counted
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
        predicted, truth = (self._full_size.layers[name].reshape(self._shape) for name in ("predicted", "truth"))
        return self._boundaries.measure(predicted, truth, len(self._counted.classes))
