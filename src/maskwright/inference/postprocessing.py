"""From a network's outputs to a mask: the threshold, the minimum size, confidence and instances."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from maskwright.errors import MaskwrightError
from maskwright.inference.adaptation import can_resample, zoom_for
from maskwright.inference.evidence import Evidence
from maskwright.inference.slides import glass_index
from maskwright.inference.watershed import InstanceFinder
from maskwright.io.images import missing_in, read_pixels
from maskwright.io.pyramid import Level
from maskwright.io.raster import Raster, Read
from maskwright.io.scratch import Scratch, SparseArray, SparseScratch
from maskwright.models.targets import LEVELS, Target, target_of
from maskwright.schema.classes import IGNORE
from maskwright.schema.model_config import ModelConfig, PostProcessingConfig, require_background
from maskwright.schema.window import Window, window_of
from maskwright.support.arrays import Array, checked, fetch, namespace, on_host
from maskwright.tiler import Blended

_CONFIDENCES = np.dtype([("own", np.uint8), ("background", np.uint8)])
_FEW_CHANNELS = 4
"""The host takes so many outputs as fast as a GPU hands them over, for thresholds, confidence and instances."""


@dataclass(frozen=True)
class PostProcessing:
    """`--threshold` and `--min-size`: how much it takes for a pixel to leave the background. None is the model's own."""

    threshold: float | None = None
    min_size: int | None = None

    def __post_init__(self) -> None:
        threshold, min_size = self.threshold, self.min_size
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise MaskwrightError(f"--threshold is a probability from 0 to 1, such as 0.9, and not {threshold!r}.")
        if min_size is not None and (not isinstance(min_size, Integral) or min_size < 0):
            raise MaskwrightError(f"--min-size is a whole number of pixels, such as 20, and not {min_size!r}.")

    def __str__(self) -> str:
        """As flags. It is empty if none is set."""
        flags = [f"--threshold {self.threshold}"] if self.threshold is not None else []
        if self.min_size and self.min_size > 1:
            flags.append(f"--min-size {self.min_size}")
        return " ".join(flags)

    def identity(self, config: ModelConfig) -> str:
        """Differs between flags that give this model other masks. Ledgers store it."""
        return f"{self} of any size" if config.postprocessing and self.min_size in (0, 1) else str(self)

    def settings(self, config: ModelConfig, zoom: float = 1.0) -> PostProcessingConfig:
        """The model's own, under these flags, for an image that it sees `zoom` times as large.

        With a threshold, that alone says how sure the model must be. With a least size, that alone says what is kept.
        """
        settings = config.postprocessing or PostProcessingConfig()
        if self.threshold is not None:
            settings = settings.replace(threshold=float(self.threshold), min_confidence=0)
        if self.min_size is not None:
            return settings.replace(min_size=int(self.min_size), largest_only=())
        return settings.replace(min_size=round(settings.min_size / zoom**2)) if can_resample(zoom) else settings

    def thresholds(self, config: ModelConfig) -> list[float] | None:
        """For classes that overlap: the probability from which a pixel has each, under these flags."""
        if not config.classes.overlap:
            return None
        threshold = self.settings(config).threshold
        if threshold is None and config.thresholds:
            return list(config.thresholds)
        return [0.5 if threshold is None else threshold] * len(config.classes)

    def check(self, config: ModelConfig) -> None:
        if str(self):
            require_background(config, str(self))


def _nested(masks: np.ndarray, nesting: Iterable[Sequence[int]]) -> np.ndarray:
    """Each region takes in those that lie inside it, or else the label map would contradict the masks."""
    for inner, outer in nesting:
        masks[outer] |= masks[inner]
    return masks


class Prediction:
    """A network's blended outputs over a region, as its target decodes them."""

    def __init__(self, blended: Blended, target: Target) -> None:
        self._blended, self.target = blended, target
        self.box, self.pixels = blended.box, blended.pixels
        self.unfamiliar: str | None = None
        """Why its image is unlike those of training. Empty if it is like them, and None if the model cannot tell."""
        self._decoded: Array = None
        self._probabilities: Array = None

    @staticmethod
    def start_fetching(predictions: Sequence["Prediction"]) -> Callable[[], None]:
        """Let a GPU decode them and send them to the host. Calling the result waits for all of them at once."""
        with_sums = [one for one in predictions if one.target.channels <= _FEW_CHANNELS]
        fetched = fetch([*(one._decode() for one in predictions), *(one._blended.sums for one in with_sums)])

        def finish() -> None:
            arrays = iter(fetched())
            for one in predictions:
                one._decoded = next(arrays)
            for one in with_sums:
                one._blended = one._blended._replace(sums=namespace(one._blended.sums).from_numpy(next(arrays)))

        return finish

    def _decode(self) -> Array:
        return self.target.decode(
            self.logits() if self.target.is_multi_label else self.target.class_logits(self._blended.sums)
        )

    @property
    def window(self) -> Window:
        return window_of(self.box)

    @cached_property
    def indices(self) -> np.ndarray:
        """The likeliest mask, with IGNORE where the image has no data."""
        return self._with_gaps(checked(self._decode() if self._decoded is None else self._decoded))

    def mask(self, threshold: float | None) -> np.ndarray:
        if threshold is None:
            return self.indices
        return self._with_gaps(self.target.decode_at(self.probabilities(), threshold))

    def _with_gaps(self, mask: np.ndarray) -> np.ndarray:
        mask = _nested(mask, self.target.classes.nesting)
        missing = missing_in(self._blended.pixels)
        if missing is not None:
            mask[..., missing] = IGNORE
        return mask

    def logits(self) -> Array:
        return self.target.class_logits(self._blended.mean())

    def probabilities(self) -> Array:
        """They are shared: do not change them."""
        if self._probabilities is None:
            self._probabilities = self.target.probabilities(self.logits())
        return self._probabilities

    def background(self) -> np.ndarray:
        return self.target.background(self.probabilities())

    def foreground_levels(self) -> np.ndarray:
        """uint8: each pixel's probability of not being background, out of LEVELS."""
        return (LEVELS * (1 - self.background())).round().astype(np.uint8)

    def distances(self) -> np.ndarray | None:
        return self.target.distances(self._blended.mean())


class Wanted(NamedTuple):
    """What a Part needs beside its classes."""

    confidence: bool = False
    objects: bool = False
    evidence: bool = False

    @classmethod
    def by_any(cls, wishes: Iterable["Wanted"]) -> "Wanted":
        return cls(*map(any, zip(*wishes, strict=True)))


class Part(NamedTuple):
    """A window of a mask. An image's parts hold each pixel once. With objects, they are whole rows or slices in order.

    A slide's leave out most of the glass, and with objects they are the rows of one box after the other.

    Where classes overlap, `indices`, `confidence` and `objects` start with an axis of classes: each is a mask of 0 and 1.
    """

    window: Window
    indices: np.ndarray
    """int16 class indices, and IGNORE where the image has no data."""
    pixels: np.ndarray = np.empty(0)
    confidence: np.ndarray = np.empty(0)
    """uint8: the probability of each pixel's class, in percent."""
    objects: np.ndarray = np.empty(0)
    """int32 numbers, in the order in which they first appear."""
    object_counts: tuple[int, ...] = ()
    """In the whole image: one number, or one for each of the classes that overlap."""
    evidence: Evidence | None = None
    """Of the whole image, once its last part has come."""
    min_size: int = 0
    """That was applied."""

    @property
    def object_count(self) -> int:
        return sum(self.object_counts)

    def of_class(self, index: int) -> "Part":
        """One of the classes that overlap, as a part of an ordinary mask with the classes `Classes.binary(index)`."""
        return self._replace(
            indices=self.indices[index],
            confidence=self.confidence[index] if self.confidence.size else self.confidence,
            objects=self.objects[index] if self.objects.size else self.objects,
            object_counts=self.object_counts[index : index + 1],
        )


def mask_parts(
    predictions: Iterable[Prediction],
    image: Raster,
    config: ModelConfig,
    postprocessing: PostProcessing,
    wanted: Wanted,
) -> Iterator[Part]:
    """An image's mask after post-processing."""
    settings, evidence = postprocessing.settings(config, zoom_for(image, config)), None
    if wanted.evidence:
        evidence = Evidence(image, target_of(config), with_regions=settings.min_size > 1)
        predictions, wanted = evidence.watch(predictions), wanted._replace(confidence=True)
    if wanted.objects or settings.drops_instances:
        parts = _with_instances(predictions, image, config, settings, wanted)
    else:
        parts = _as_predicted(predictions, settings, wanted)
    for part in parts:
        if evidence:
            evidence.add_mask(part)
        yield part._replace(evidence=evidence, min_size=settings.min_size)


def _as_predicted(predictions: Iterable[Prediction], settings: PostProcessingConfig, wanted: Wanted) -> Iterator[Part]:
    for prediction in predictions:
        part = Part(prediction.window, prediction.mask(settings.threshold), prediction.pixels)
        if wanted.confidence:
            confidence = prediction.target.confidence(prediction.probabilities(), part.indices)
            part = part._replace(confidence=_in_percent(confidence))
        yield part


def _with_instances(
    predictions: Iterable[Prediction],
    image: Raster,
    config: ModelConfig,
    settings: PostProcessingConfig,
    wanted: Wanted,
) -> Iterator[Part]:
    """No part is final until the whole image is predicted, so they wait on disk. Classes that overlap each have a layer."""
    classes = config.classes
    background, layers = classes.empty_label, [settings]
    if classes.overlap:
        layers = [settings.replace(largest_only=(1,) * (at in settings.largest_only)) for at in range(len(classes))]

    def split(values: np.ndarray) -> np.ndarray:
        return values if classes.overlap else values[None]

    def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(arrays) if classes.overlap else arrays[0]

    with ExitStack() as stack:
        finders: list[InstanceFinder] = []
        glass = glass_index(classes) if isinstance(image, Level) else None
        for _ in layers:
            finder = InstanceFinder(image, background, glass, beside=finders, layers=len(layers))
            finders.append(stack.enter_context(finder))
        read: Read = partial(read_pixels, image, config.bands)
        confidences: list[Scratch | SparseScratch]
        if glass is None:
            first = stack.enter_context(closing(Scratch(image.width, _CONFIDENCES)))
            confidences = [first.below(layer * image.height) for layer in range(len(layers))]
        else:
            certain = np.array((100, 100), _CONFIDENCES)
            confidences = [stack.enter_context(closing(SparseScratch(image.whole, certain))) for _ in layers]
            read = SparseArray(image.whole, np.zeros(len(config.bands.chosen), np.uint8), finders[0].places, read).read
        for prediction in predictions:
            window, indices = prediction.window, prediction.mask(settings.threshold)
            distances = prediction.distances() if wanted.objects or settings.min_confidence else None
            levels = prediction.foreground_levels() if settings.min_confidence else np.zeros(indices.shape, np.uint8)
            for finder, mask, own_levels in zip(finders, split(indices), split(levels), strict=True):
                finder.add(window, mask, distances, own_levels)
            if wanted.confidence:
                of_mask = prediction.target.confidence(prediction.probabilities(), indices)
                both = np.empty(indices.shape, _CONFIDENCES)
                both["own"], both["background"] = _in_percent(of_mask), _in_percent(prediction.background())
                for scratch, own in zip(confidences, split(both), strict=True):
                    scratch.write(window, own)

        counts = tuple(map(InstanceFinder.find, finders, layers))
        for strips in zip(*map(InstanceFinder.strips, finders), strict=True):
            (window, *_), masks, numbers = zip(*strips, strict=True)
            mask = _nested(joined(masks), classes.nesting)  # An outer region may have lost its smaller components.
            part = Part(window, mask, read(window), objects=joined(numbers), object_counts=counts)
            if wanted.confidence:
                both = joined([scratch.read(window) for scratch in confidences])
                part = part._replace(confidence=np.where(part.indices == background, both["background"], both["own"]))
            yield part


def _in_percent(probabilities: Array) -> np.ndarray:
    return (100 * on_host(probabilities)).round().astype(np.uint8)
