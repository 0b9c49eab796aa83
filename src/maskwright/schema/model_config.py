"""A saved model's config."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from maskwright.errors import MaskwrightError, count, some
from maskwright.schema.classes import HEX_COLOR, IGNORE, Classes, Value, code_of
from maskwright.schema.plan import Fraction, ModelSpec
from maskwright.schema.record import OMITTED, Record
from maskwright.schema.spec import Bands
from maskwright.schema.volume import NEIGHBOURS

CONFIG_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
_DTYPE = re.compile("float|u?int(8|16|32|64)")
_RANGE_IN_DEVIATIONS = 3
STATISTICS = 30
"""How many numbers describe an image."""


class PostProcessingConfig(Record):
    """How a model's outputs become a mask and objects. The defaults are those of a model that stores none."""

    threshold: Fraction | None = None
    """As `--threshold`. None takes the likeliest class."""
    min_size: Annotated[int, Field(ge=0)] = 0
    """As `--min-size`."""
    merge_threshold: Fraction = 0.88
    """A saddle at this fraction of the lower peak, or above, is a dent in one instance and no gap between two."""
    min_confidence: Fraction = 0.0
    """An instance becomes background if its pixels' mean probability of not being that is lower."""
    largest_only: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """The indices of the classes of which only the largest connected component is kept."""
    validation_objects: Annotated[int, Field(ge=0)] = 0
    """How many these were fitted on."""

    @property
    def drops_instances(self) -> bool:
        return self.min_size > 1 or self.min_confidence > 0 or bool(self.largest_only)

    def __str__(self) -> str:
        if self.largest_only:
            return f"keeps only the largest connected component of {count(len(self.largest_only), 'class')}, which validated better."
        settings = [f"--threshold {self.threshold}"] * (self.threshold is not None) + [f"--min-size {self.min_size}"]
        if not self.validation_objects:
            return f"{', '.join(settings)}, which is below the smallest object in training."
        settings.append(f"watershed merge threshold {self.merge_threshold}")
        if self.min_confidence:
            settings.append(f"minimum object confidence {self.min_confidence}")
        return f"{', '.join(settings)}; fitted on {count(self.validation_objects, 'validation object')}."


Shift = Literal["values", "blur", "scale", "content"]
"""How an image can differ from those of training."""


class ShiftDetector(Record):
    """A linear classifier of an image's statistics. Above 0, the image is unfamiliar for this reason."""

    reason: Shift
    weights: Annotated[tuple[float, ...], Field(min_length=STATISTICS, max_length=STATISTICS)]
    bias: float


class TrainingSummary(Record):
    """What new images are compared with. `inference/familiarity.py` says what the numbers are."""

    descriptions: Annotated[tuple[tuple[float, ...], ...], Field(min_length=1, max_length=4096)]
    """A few statistics of each of some training images."""
    groups: tuple[int, ...]
    """For each of those. Relatives share a number."""
    detectors: tuple[ShiftDetector, ...] = ()
    margins: tuple[float, ...] = ()
    """The values of the constant margins that training images have."""
    pixel_sizes: tuple[PositiveFloat, PositiveFloat] | None = None
    """The least and the most metres on a pixel's side, if all training images state it."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The height and width, if many training images all have the same."""
    has_empty_images: bool = True
    """Whether a training image has no class but the background, as a good part has."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.groups) != len(self.descriptions) or {len(row) for row in self.descriptions} != {STATISTICS}:
            raise ValueError(f"each of the descriptions needs {STATISTICS} numbers, and an entry in groups")
        return self


class ModelConfig(Record):
    """`model.json`: with the weights, all that prediction needs."""

    FORMAT: ClassVar[int] = 3

    model: ModelSpec
    classes: Classes
    bands: Bands
    mean: tuple[float, ...]
    std: tuple[float, ...]
    value_range: tuple[float, float] | None = None
    """Where the chosen bands' values lay in the training images, but for outliers."""
    mirror: bool = True
    """Whether it trained on mirrored images."""
    turn: bool = False
    """Whether it trained on turned images."""
    postprocessing: PostProcessingConfig | None = OMITTED
    """Stored only where something was fitted or asked for."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] | None = OMITTED
    """Logits are divided by it before the softmax. None if the model is not calibrated."""
    thresholds: tuple[Annotated[float, Field(gt=0, lt=1)], ...] | None = OMITTED
    """For classes that overlap: the probability from which a pixel has each. None is 0.5 for all."""
    training: TrainingSummary | None = OMITTED
    """None for a model from before version 0.3."""

    def migrated(self, stored_format: int) -> Self:
        """Format 1 has no value range, so it is estimated from the mean and the deviation."""
        model = self.model.migrated(stored_format)
        if stored_format > 1:
            return self.replace(model=model)
        mean, reach = np.array(self.mean), _RANGE_IN_DEVIATIONS * np.array(self.std)
        ends = np.array([(mean - reach).min(), (mean + reach).max()])
        if self.bands.dtype != "float":
            ends = ends.clip(np.iinfo(self.bands.dtype).min, np.iinfo(self.bands.dtype).max)
        return self.replace(model=model, value_range=tuple(ends.tolist()))

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        return cls.load(folder / CONFIG_FILE)

    @property
    def has_background(self) -> bool:
        """Among several classes, the value 0 may be the sky, unless it fills whole images or lies between instances."""
        if self.classes.empty_label == IGNORE:
            return False
        is_sure = self.classes.overlap or len(self.classes) == 2 or self.classes.sure_background != IGNORE
        return is_sure or self.model.objects or self.training is None or self.training.has_empty_images

    @property
    def expects_foreground(self) -> bool:
        """As a model of an organ does: no training volume was empty, so an empty mask is a failure."""
        return bool(self.model.volume and self.training and not self.training.has_empty_images)

    @property
    def gives_verdicts(self) -> bool:
        return self.has_background and not self.expects_foreground

    @property
    def channels(self) -> int:
        """Of the network's input."""
        return channels_of(self.model, self.bands)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not len(self.mean) == len(self.std) == self.channels or min(self.std) <= 0:
            raise ValueError("mean and std need one number for each chosen band, and std must be above 0")
        if self.model.volume and len(self.model.volume.ct) != len(self.bands.chosen):
            raise ValueError("model.volume.ct needs an entry for each chosen band")
        if self.postprocessing and self.classes.empty_label == IGNORE:
            raise ValueError("postprocessing needs a background among the classes")
        if self.thresholds and not (self.classes.overlap and len(self.thresholds) == len(self.classes)):
            raise ValueError("thresholds needs classes that overlap, and a number for each")
        _check_bands(self.bands)
        _check_classes(self.classes)
        return self


def refuse_volumes(config: ModelConfig, what: str) -> None:
    if config.model.volume:
        raise MaskwrightError(
            f"{what} cannot take volumes, which this model trained on. It works on 2-D pictures only."
        )


def require_background(config: ModelConfig, what: str) -> None:
    if not config.has_background:
        raise MaskwrightError(
            f"{what} turns pixels into background, and this model has none among {some(config.classes.names)}. "
            "Leave it out. If one of those is the background, name it `background` with --classes and train again."
        )


def refuse_overlap(classes: Classes, what: str, whose: str, remedy: str) -> None:
    if classes.overlap:
        raise MaskwrightError(f"{what} gives each pixel one class, and the classes of {whose} overlap. {remedy}")


def refuse_anomaly_detector(config: ModelConfig, what: str) -> None:
    if config.model.detects_anomalies:
        raise MaskwrightError(
            f"{what} needs a model that learned from labels, and this one was trained with --anomaly."
        )


def channels_of(spec: ModelSpec, bands: Bands) -> int:
    return len(bands.chosen) * (NEIGHBOURS if spec.takes_slices else 1)


def _check_bands(bands: Bands) -> None:
    for band in bands.chosen:
        if not 0 <= band < bands.count:
            raise ValueError(f"bands.chosen holds {band}, but the bands are 0 to {bands.count - 1}")
    if len(bands.names) not in (0, bands.count):
        raise ValueError(f"bands.names needs a name for each of the {bands.count} bands, or none")
    if not _DTYPE.fullmatch(bands.dtype):
        raise ValueError(f"bands.dtype is {bands.dtype!r}, and not a type such as uint8, int16 or float")


def _check_classes(classes: Classes) -> None:
    """Any of these faults would give masks in which a value means something else."""
    if not classes.items:
        raise ValueError("classes.items is empty")
    taken = {_checked_code(classes.void, classes, "classes.void"): "classes.void"}
    for item in classes.items:
        owner = f"the class {item.name!r}"
        first = taken.setdefault(_checked_code(item.value, classes, owner), owner)
        if first is not owner:
            raise ValueError(f"{first} and {owner} have the same value, {item.value}")
        if not HEX_COLOR.fullmatch(item.color):
            raise ValueError(f"{owner} has the color {item.color!r}, and not one such as #804080")
    for code, index in classes.table.items():
        if not IGNORE <= index < classes.label_count:
            raise ValueError(
                f"classes.table gives {code} the index {index}, but the classes are 0 to {classes.label_count - 1}"
            )
    if classes.combinations is not None:
        members = {index for combination in classes.combinations for index in combination}
        if classes.combinations[:1] != ((),) or not members <= set(range(len(classes))):
            raise ValueError("classes.combinations must start with an empty one, and hold indices of classes")


def _checked_code(value: Value, classes: Classes, owner: str) -> int:
    is_color = isinstance(value, str) and bool(HEX_COLOR.fullmatch(value))
    is_number = isinstance(value, int) and abs(value) < 2**31
    if not (is_color if classes.reading == "color" and not classes.overlap else is_number):
        raise ValueError(
            f"{owner} has the value {value!r}, which does not fit masks that are read by {classes.reading}"
        )
    return code_of(value)
