"""The planner's inputs (the machine, its speeds and the time budget), and the draft that its rules return."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple, Protocol

from maskwright.errors import MaskwrightError
from maskwright.models.encoders import token_grid
from maskwright.models.families import family_of
from maskwright.planning.profile import total_pixels
from maskwright.schema.plan import Augment, ModelSpec, Precision, Stage
from maskwright.schema.profile import Profile, Size
from maskwright.schema.request import Request

_NOMINAL_STEP = 0.09
_NOMINAL_ENCODED_TOKEN = 3e-4
_NOMINAL_HEAD_TOKEN = 1.2e-5
_NOMINAL_TRANSFORMER_PIXEL = 4e-6
_NOMINAL_CONVOLUTION_PIXEL = 7e-7
Trial = Callable[[ModelSpec, tuple[int, ...]], dict[int, float]]
"""The mIoU that an encoder's tokens give with each number of blocks. Empty if it cannot be tried."""
_UNITS = {
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hr": 3600,
    "hour": 3600,
    "d": 86400,
    "day": 86400,
}
_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*"
_MAX_SECONDS = 1e8
_MINUTES_BELOW_MEGAPIXELS = {5: 2, 30: 5, 300: 10}
_MAX_DEFAULT_MINUTES = 30
_USABLE_FRACTION = 0.98
"""Checkpoints take the rest."""
_SETUP_SECONDS = 1.5
"""To build the model and to save it."""
_MIN_USABLE_SECONDS = 0.5
Reasons = dict[str, str]
"""Why each choice was made, by topic, in the order in which a plan prints them."""


class Speed(Protocol):
    """Seconds on this machine. A first answer may take a probe, so `left` shrinks with the questions."""

    def encode(self, spec: ModelSpec, height: int, width: int) -> float:
        """To run the encoder on one tile."""

    def step(self, spec: ModelSpec, stage: Stage) -> float:
        """For one training step."""

    def left(self) -> float:
        """Of the budget, now."""


class NominalSpeed:
    """Fixed figures, near a small laptop's, so that a plan for `--steps` is the same on every machine."""

    def __init__(self, steps: int) -> None:
        self._seconds = _NOMINAL_STEP * steps

    def encode(self, spec: ModelSpec, height: int, width: int) -> float:
        rows, columns = token_grid(spec, height, width)
        return _NOMINAL_ENCODED_TOKEN * rows * columns

    def step(self, spec: ModelSpec, stage: Stage) -> float:
        if stage.is_on_tokens:
            return _NOMINAL_HEAD_TOKEN * stage.batch
        pixels = stage.batch_pixels
        if family_of(spec).recomputes_tokens(stage):
            return pixels * (_NOMINAL_TRANSFORMER_PIXEL * spec.scale**2)
        return pixels * _NOMINAL_CONVOLUTION_PIXEL

    def left(self) -> float:
        return self._seconds


@dataclass(frozen=True)
class Machine:
    speed: Speed
    precision: Precision
    cache_bytes: int
    """The room in the disk cache."""
    processes: int = 1
    gpus: int = 0
    """Over all processes. 0 too where a plan must not depend on the machine."""
    predict: Callable[[ModelSpec, Size], float] = field(kw_only=True)
    """Seconds for an image of this size."""
    trial: Trial | None = None
    """None where a plan must not depend on the machine."""


def choose_precision(*, gpu: bool, native_bf16: bool) -> Precision:
    """bfloat16 where all hardware computes in it, float16 on older GPUs, and else float32."""
    if native_bf16:
        return "bf16"
    return "fp16" if gpu else "fp32"


def parse_time(time: str | float | timedelta) -> float:
    """Seconds, from `90s`, `10m`, `1h30m`, `1:30:00`, a timedelta or a Python number of seconds."""
    if isinstance(time, timedelta):
        seconds = time.total_seconds()
    elif isinstance(time, str):
        seconds = _seconds_in(time.strip().lower())
    else:
        seconds = float(time)
    if not 0 < seconds < _MAX_SECONDS:
        raise MaskwrightError(f"--time {time} is not a duration with a unit. Write it like 90s, 10m or 1h30m.")
    return seconds


def _seconds_in(text: str) -> float:
    """0 for text that is no length of time."""
    clock = re.fullmatch(r"(\d+):(\d\d):(\d\d)", text)
    if clock:
        hours, minutes, seconds = map(int, clock.groups())
        return 3600 * hours + 60 * minutes + seconds
    if not re.fullmatch(f"({_PART})+", text):
        return 0
    parts = [(float(number), _singular(unit)) for number, unit in re.findall(_PART, text)]
    if any(unit not in _UNITS for _, unit in parts):
        return 0
    return sum(number * _UNITS[unit] for number, unit in parts)


def _singular(unit: str) -> str:
    """`hours` is `hour`, but `ms` is not `m`."""
    return unit if len(unit) < 3 else unit.removesuffix("s")


def budget_seconds(request: Request, profile: Profile) -> float | None:
    """The time that the run may take, or None if it is given in steps."""
    if request.steps is not None:
        return None
    return default_seconds(total_pixels(profile.sizes)) if request.seconds is None else request.seconds


def default_seconds(pixels: int) -> float:
    """Two minutes for a handful of small images, and up to half an hour for a large set."""
    megapixels = pixels / 1e6
    for limit, minutes in _MINUTES_BELOW_MEGAPIXELS.items():
        if megapixels < limit:
            return 60.0 * minutes
    return 60.0 * _MAX_DEFAULT_MINUTES


def usable(seconds: float) -> float:
    """Less what building the model, checkpoints and saving take."""
    return max(_USABLE_FRACTION * seconds - _SETUP_SECONDS, _MIN_USABLE_SECONDS)


@dataclass(frozen=True)
class PlannerInput:
    """What is settled before the time is shared out."""

    profile: Profile
    speed: Speed
    cache_bytes: int
    fixed: frozenset[str]
    """The fields of the model's spec that must stay as they are."""
    augment: Augment
    validations: int
    """How often the last stage is validated."""
    max_scale: float = math.inf
    gpus: int = 0


class Overhead(NamedTuple):
    """The seconds that a stage takes before its steps, and to validate."""

    before: float = 0.0
    after: float = 0.0


@dataclass(frozen=True)
class Draft:
    """How the time is shared out."""

    spec: ModelSpec
    stages: list[Stage]
    validation_tiles: int
    reasons: Reasons
    overheads: dict[str, Overhead] = field(default_factory=dict)
    """By the name of the stage."""
    cached_views: int = 0
    view: int | None = None
    unlabelled_views: int = 0
    detail_views: int | None = None
    most_views: int = 0
    encoding_seconds: float = 0.0
    """For the views of the training images."""
    augment: Augment | None = None
    """In place of the one that was given."""
