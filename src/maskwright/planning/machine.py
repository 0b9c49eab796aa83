"""What the planner knows about the machine, and the defaults that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from maskwright.models.encoders import token_grid
from maskwright.models.families import family_of
from maskwright.schema.plan import ModelPrecision, ModelSpec, Precision, Stage
from maskwright.schema.profile import Size

_GPU_WORKERS = 4
"""Enough to keep a GPU fed. On a CPU, workers would only take cores from training."""

_NOMINAL_STEP = 0.09
_NOMINAL_ENCODED_TOKEN = 3e-4
_NOMINAL_HEAD_TOKEN = 1.2e-5
_NOMINAL_TRANSFORMER_PIXEL = 4e-6
_NOMINAL_CONVOLUTION_PIXEL = 7e-7


Trial = Callable[[ModelSpec, tuple[int, ...]], dict[int, float]]
"""The mIoU that an encoder's tokens give with each number of blocks. Empty if it cannot be tried."""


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
    int8: bool = False
    """Whether it multiplies bytes faster than floats, and exactly."""
    predict: Callable[[ModelSpec, Size], float] = field(kw_only=True)
    """Seconds for an image of this size."""
    trial: Trial | None = None
    """None where a plan must not depend on the machine."""


def choose_precision(*, gpu: bool, native_bf16: bool) -> Precision:
    """bfloat16 where all hardware computes in it, float16 on older GPUs, and else float32."""
    if native_bf16:
        return "bf16"
    return "fp16" if gpu else "fp32"


def model_precision(spec: ModelSpec, machine: Machine) -> ModelPrecision:
    """A model predicts in the precision that it trains in. A user's own module is left in float32."""
    family = family_of(spec)
    if machine.int8 and family.trains_on_tokens and family.has_int8():
        return "int8"
    return "bf16" if machine.precision == "bf16" and not family.needs_module else "fp32"


def default_workers(*, gpu: bool) -> int:
    """Loader workers change no batch, so their number is no part of a plan."""
    return _GPU_WORKERS if gpu else 0
