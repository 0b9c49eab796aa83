"""Every setting of a run. A plan holds no "auto": the same plan on the same data gives the same model."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from maskwright.errors import MaskwrightError
from maskwright.schema.record import OMITTED, Record, explain
from maskwright.schema.volume import VolumeSpec

MIN_MICRONS, MAX_MICRONS = 1e-4, 1e4
MIN_DOWNSAMPLE, MAX_DOWNSAMPLE = 1 / 8, 1024
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CUSTOM = "custom"
"""The `head` of a user's own module, and its name as a `model`."""
ANOMALY = "anomaly"
"""The `head` of an anomaly detector, and the class that it finds."""
_USUAL_WARMUP = {"head": 0.03, "detail": 0.03, "whole": 0.06}
_USUAL_DECAY = 0.7
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
CropSide = Annotated[int, Field(ge=1, le=1024)]
Precision = Literal["fp32", "bf16", "fp16"]
PredictionPrecision = Literal["auto", "fp32", "bf16", "fp16"]
PRECISION_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
MAX_BENDS = 32
REFIT_SUFFIX = "-refit"
_OWN_IN_A_REFIT = ("name", "refit", "steps", "warmup", "hold", "bends", "end_rate")
"""In all else, a refit goes on as the stage that it is named after."""
MIN_BLOCKS = 3
"""A head reads the tokens of this many blocks."""


def resolve_precision(asked: PredictionPrecision) -> Precision:
    """`auto` is float32, the only one that gives the same masks on every machine and in an ONNX file."""
    if asked not in get_args(PredictionPrecision):
        raise ValueError(f"precision is {asked!r}; choose from {', '.join(get_args(PredictionPrecision))}")
    return "fp32" if asked == "auto" else asked


def _migrated_precision(stored: object) -> object:
    """Models, plans and checkpoints of format 2 may name a shorter one."""
    return "fp32" if stored in ("bf16", "int8") else stored


def strides_in(side: int, scale: float, stride: int) -> int:
    """How many fit a scaled side best. It counts in whole numbers, so that an exported model rounds as this does."""
    unit = 1000 * stride
    return max(1, (side * round(1000 * scale) + unit // 2) // unit)


class EncoderInfo(Record):
    """What an encoder says about itself: all that planning needs, and that builds it again as it was."""

    name: str
    stride: Annotated[int, Field(ge=1, le=256)]
    """The side of a token, in pixels at scale 1."""
    width: Count
    """How many features a token has."""
    levels: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1)]
    """The indices of the blocks or stages whose features make up a token."""
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD
    """Its normalisation in pretraining, of RGB from 0 to 1."""
    input_size: Annotated[int, Field(ge=1, le=8192)] | None = None
    """The side of the only images that its network takes, or None if that takes any."""
    repository: str | None = None
    """Where the Hugging Face Hub has its pretrained weights."""
    blocks: Annotated[int, Field(ge=0)] = 0
    """How many blocks it runs, if `model.blocks` can leave some out; else 0."""

    def grid(self, height: int, width: int, scale: float) -> tuple[int, int]:
        """The rows and columns of tokens for a window of pixels."""
        return strides_in(height, scale, self.stride), strides_in(width, scale, self.stride)


class ModelSpec(Record):
    """An architecture. A family says which fields go together."""

    encoder: str | None = None
    head: str | None = None
    """On cached features: `conv`, or `tokens` (an MLP) for sparse labels."""
    pretrained: bool = False
    scale: Annotated[float, Field(ge=0.02, le=8)] = 1.0
    """The input zoom of a frozen encoder or of `compact`."""
    detail: Annotated[tuple[Annotated[int, Field(ge=1, le=2048)], ...], Field(max_length=7)] = ()
    """The detail network's channels at each level; empty for none. Setting it keeps that stage in a short run."""
    tile: Annotated[int, Field(ge=16, le=8192)] = 512
    overlap: Annotated[int, Field(ge=0)] = 32
    """The sliding window's tile and overlap, in pixels."""
    blocks: Annotated[int, Field(ge=MIN_BLOCKS)] | None = None
    """How many of a transformer's blocks are kept, or None for all."""
    precision: Annotated[Literal["fp32"], BeforeValidator(_migrated_precision)] = "fp32"
    """What it predicts in unless told otherwise."""
    volume: VolumeSpec | None = None
    """None for a model of images."""
    objects: bool = False
    """Whether it also predicts a distance map, which tells touching instances apart."""
    guided: bool = False
    """Whether a guided filter moves the edges of a transformer's answer to those of the image."""
    encoder_info: EncoderInfo | None = OMITTED
    """Stored only for an encoder under a token head that is not built in."""
    bank: Annotated[int, Field(ge=1, le=1 << 17)] | None = OMITTED
    """How many tokens the memory bank of an anomaly detector has."""
    microns: Annotated[float, Field(ge=MIN_MICRONS, le=MAX_MICRONS)] | None = OMITTED
    """If it trained on slides: the side of the pixels that it sees of any slide that states its own."""
    downsample: Annotated[float, Field(ge=MIN_DOWNSAMPLE, le=MAX_DOWNSAMPLE)] | None = OMITTED
    """If it trained on slides: how many pixels of level 0 that side is, in a slide that states none."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overlap >= self.tile:
            raise ValueError(f"an overlap of {self.overlap} must be less than the tile of {self.tile}")
        return self

    def migrated(self, stored_format: int) -> Self:
        """Up to format 2, `compact` paid no heed to its scale."""
        if stored_format > 2:
            return self
        volume = self.volume and self.volume.replace(may_have_itk_spacing=True)
        return self.replace(volume=volume, scale=1.0 if self.head == "compact" else self.scale)

    @property
    def detects_anomalies(self) -> bool:
        return self.head == ANOMALY

    @property
    def is_3d(self) -> bool:
        return self.volume is not None and not self.volume.in_slices

    @property
    def takes_slices(self) -> bool:
        return self.volume is not None and self.volume.in_slices


class Augment(Record):
    mirror: bool = True
    turn: bool = False
    """Horizontal flips, and rotations."""
    warp: Fraction = 0.5
    zoom: Fraction = 0.2
    """The fraction of the crops that get an affine transform, and the log of its largest zoom."""
    light: Fraction = 0.2
    """Colour jitter. Like `warp` and `zoom`, it skips cached views, so setting it keeps the stage `detail`."""
    rare: Fraction = 0.5
    """The fraction of the crops that are aimed at a class."""
    tilt: Annotated[float, Field(ge=0, le=180)] = 0.0


class DecaySegment(NamedTuple):
    """A straight part of a schedule: from the step `start` on, the learning rate decays as if the stage had `length` steps."""

    start: int
    length: int


class Stage(Record):
    """`head` and `detail` train that part alone, on cached features. `whole` trains end to end, on pixels."""

    name: str
    kind: Literal["head", "detail", "whole"]
    steps: Count
    batch: Count
    """Over all processes: in tokens for a head, and otherwise in crops of `crop` pixels a side."""
    crop: Annotated[int, Field(ge=8, le=4096)] = 128
    patch: tuple[CropSide, CropSide, CropSide] | None = None
    """For a 3-D network, in place of `crop`."""
    window: Annotated[int, Field(ge=1, le=64)] = 1
    """For a head, in place of `crop`: the side of the squares of tokens that make up a batch."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of the features that a head does not see in each window."""
    unlabelled: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    """The fraction of a batch from unlabelled images. Its pseudo-labels are a head's own confident answers, or a teacher's."""
    rate: Amount
    encoder_rate: Amount = 0.0
    """The peak learning rates. An `encoder_rate` of 0 freezes the encoder."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon applies to the hidden layers outside the encoder."""
    weight_decay: Amount = 0.05
    end_rate: Fraction = 0.0
    """The last learning rate, as a fraction of the peak."""
    dice: Amount = 1.0
    """The weight of the Dice loss beside cross-entropy."""
    balance: Fraction = 0.0
    """Class weights are frequency to the power `-balance`."""
    refit: bool = False
    """Whether it also trains on the validation images."""
    warmup: Fraction | None = None
    hold: Fraction | None = None
    """The fractions of the steps after which the learning rate has peaked, and starts to decay. None is the usual."""
    bends: Annotated[
        tuple[tuple[Fraction, Annotated[float, Field(ge=0, le=1e9)]], ...], Field(max_length=MAX_BENDS)
    ] = ()
    """Where the length changed during the decay, and what it was until then. Both are fractions of the steps."""

    @property
    def is_on_tokens(self) -> bool:
        """Whether its batches are windows of cached tokens, and not crops of pixels."""
        return self.kind == "head"

    @property
    def is_end_to_end(self) -> bool:
        return self.kind == "whole"

    @property
    def takes_custom_loss(self) -> bool:
        """A head on single tokens keeps its own loss, since a user's expects maps."""
        return not self.is_on_tokens or self.window > 1

    @property
    def crop_shape(self) -> tuple[int, ...]:
        return self.patch or (self.crop, self.crop)

    @property
    def windows(self) -> int:
        """In a head's batch, which counts tokens."""
        return math.ceil(self.batch / self.window**2)

    @property
    def batch_pixels(self) -> int:
        return self.batch * math.prod(self.crop_shape)

    @property
    def warmup_steps(self) -> int:
        return round(self.steps * (_USUAL_WARMUP[self.kind] if self.warmup is None else self.warmup))

    @property
    def hold_steps(self) -> int:
        """The warm-up counts among them. A refit usually has none."""
        if self.hold is not None:
            return min(round(self.hold * self.steps), self.steps - 1)
        return 0 if self.refit else self.steps - max(1, round(_USUAL_DECAY * self.steps))

    @property
    def segments(self) -> list[DecaySegment]:
        """In order."""
        segments, start = [], self.hold_steps
        for at, length in self.bends:
            change, end = round(at * self.steps), round(length * self.steps)
            if start < change < min(end, self.steps):
                segments.append(DecaySegment(start, end))
                start = change
        return [*segments, DecaySegment(start, self.steps)]

    def with_lr_times(self, factor: float) -> Self:
        return self.replace(rate=self.rate * factor, encoder_rate=self.encoder_rate * factor)


class Teacher(Record):
    """The model that a student learns from."""

    model: str | None = None
    """The folder of one that has trained already."""
    blocks: Annotated[int, Field(ge=0)]
    """How many blocks of images it predicts."""
    weight: Amount = 1.0
    """Of its predictions in the loss."""
    plan: "Plan | None" = None
    """Of one that the run trains first."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.model is None) == (self.plan is None) or (self.plan and (self.plan.teacher or self.plan.init)):
            raise ValueError("a teacher needs either a model, or a plan without a teacher or an init")
        return self


class StageTimes(Record):
    """In seconds: to get ready, for the steps, and to validate."""

    before: Amount = 0.0
    steps: Annotated[float, Field(gt=0)]
    after: Amount = 0.0
    """Planned seconds before, during and after a stage's steps."""


class Timing(Record):
    """How the planner shared out a time budget. The run that it planned for fits its lengths to this as it goes."""

    stages: dict[str, StageTimes]
    encoding: Amount = 0.0
    """Seconds to encode the views of the training images, or for the predictions of a teacher that the run trains."""
    most_views: Annotated[int, Field(ge=0)] = 0


class Plan(Record):
    FORMAT: ClassVar[int] = 3

    model: ModelSpec
    stages: Annotated[tuple[Stage, ...], Field(min_length=1, max_length=64)]
    augment: Augment = Augment()
    cached_views: Annotated[int, Field(ge=0)] = 0
    view: Annotated[int, Field(ge=8, le=8192)] | None = None
    """The side of the random crops that are the cached views, in pixels. None for the tiles of a grid."""
    unlabelled_views: Annotated[int, Field(ge=0)] = 0
    """How many views of unlabelled images are cached, beside the `cached_views` of labelled ones."""
    detail_views: Count | None = None
    """How many of the cached views a detail network trains on, if memory cannot hold the head's answers for all."""
    fill: bool = False
    """Whether a classifier that is fitted to sparse labels gives pseudo-labels to the rest of the cached views."""
    validation_tiles: Annotated[int, Field(ge=0)] = 16
    validations: Annotated[int, Field(ge=0)] = 4
    """How many tiles validation scores, and how often it runs in the last stage."""
    validates_objects: bool = False
    """Whether a model of objects is validated by its object F1, and not by its mIoU."""
    checkpoint_every: Count = 1000
    precision: Precision = "fp32"
    """Of training. `bf16` and `fp16` are mixed precision."""
    deterministic: bool = False
    init: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    teacher: Teacher | None = None
    device: str | None = None
    """What the run started on."""
    seconds: Amount | None = None
    timing: Timing | None = None
    reasons: dict[str, str] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [stage.name for stage in self.stages]
        if len(set(names)) < len(names):
            raise ValueError("two stages have the same name")
        refits = [stage.refit for stage in self.stages]
        if refits != sorted(refits) or refits[0]:
            raise ValueError("refit stages must follow the others")
        return self

    def migrated(self, stored_format: int) -> Self:
        return self.replace(model=self.model.migrated(stored_format))

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def last_before_refit(self) -> Stage:
        return [stage for stage in self.stages if not stage.refit][-1]

    @property
    def takes_unlabelled(self) -> bool:
        """Whether validation judges a stage with unlabelled images."""
        return any(stage.unlabelled for stage in self.stages)

    def is_taught(self, stage: Stage) -> bool:
        """A teacher that is there for unlabelled images serves only the stages that take those."""
        return self.teacher is not None and (stage.unlabelled > 0 or not self.takes_unlabelled)

    def with_stage(self, stage: Stage) -> Self:
        """In place of the one of that name."""
        return self.replace(stages=tuple(stage if old.name == stage.name else old for old in self.stages))

    def differences(self, other: "Plan") -> list[str]:
        """The dotted keys of the settings that would train differently."""
        ours, theirs = self._settings(), other._settings()
        return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]

    def _settings(self) -> dict[str, Any]:
        content = self.model_dump(exclude={"reasons", "device", "seconds", "timing", "checkpoint_every"})
        content["stages"] = {stage["name"]: stage | {"place": place} for place, stage in enumerate(content["stages"])}
        return _by_dotted_key(content)

    def override(self, changes: Mapping[str, Any]) -> "Plan":
        """Set fields by dotted keys, such as `model.scale` or `stages.head.steps`. Text is read as JSON if it is that.

        A stage's refit follows its changes, unless they name the refit's own field too.
        """
        if changes.get("model.precision", "fp32") != "fp32":
            raise MaskwrightError("model.precision is always fp32. For another, pass --precision when you predict.")
        content = self.model_dump(mode="json")
        for key, value in (dict(_for_refits(content, changes)) | dict(changes)).items():
            holder, field = _find_field(content, key)
            holder[field] = parse_value(value)
            content["reasons"][key] = f"{holder[field]}, as asked."
        try:
            return Plan.model_validate(content)
        except ValidationError as error:
            raise MaskwrightError(f"--set gives a plan that is not valid: {explain(error)}.") from None


def _by_dotted_key(content: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"model": {"scale": 1}}` as `{"model.scale": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in content.items():
        if isinstance(value, dict):
            flat |= _by_dotted_key(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _for_refits(content: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The changes to stages of a dumped plan, for their refits. Those keep their fraction of the learning rate."""
    for key, value in changes.items():
        of_stage, _, field = key.rpartition(".")
        in_refit = f"{of_stage}{REFIT_SUFFIX}.{field}"
        try:
            (stage, _), (refit, _) = _find_field(content, key), _find_field(content, in_refit)
        except MaskwrightError:
            continue
        if field.endswith("rate") and stage["rate"] and isinstance(value := parse_value(value), int | float):
            value *= refit["rate"] / stage["rate"]
        if field not in _OWN_IN_A_REFIT:
            yield in_refit, value


def _find_field(content: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The dict in a dumped plan that holds the field with this dotted key, and the field's name."""
    holder: Any = None
    value: Any = content
    name, are_stages = "", False
    for part in key.split("."):
        holder, are_stages, name = value, name == "stages" and isinstance(value, list), part
        choices = _choices(holder, are_stages=are_stages)
        if name not in choices:
            listed = ", ".join(choices) or "none"
            raise MaskwrightError(f"--set {key}: the plan has no {name!r} there. The choices are: {listed}.")
        value = choices[name]
    if are_stages:
        raise MaskwrightError(f"--set {key}: name a field of the stage, such as {key}.steps.")
    return holder, name


def _choices(holder: Any, *, are_stages: bool) -> dict[str, Any]:
    """What the next part of a dotted key may name."""
    if are_stages:
        return {stage["name"]: stage for stage in holder}
    if isinstance(holder, dict):
        return {name: value for name, value in holder.items() if name not in ("reasons", "device", "timing")}
    return {}


def parse_value(text: Any) -> Any:
    """The value of a `--set`: JSON if it is that, and else the text itself."""
    if not isinstance(text, str):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
