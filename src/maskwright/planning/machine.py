"""What the planner knows about the machine, and the defaults that follow from it."""

from dataclasses import dataclass
from typing import Protocol

from maskwright.models.families import family_of
from maskwright.schema.plan import ModelSpec, Precision, Stage

_GPU_WORKERS = 4
"""Enough to keep a GPU fed. On a CPU, workers would only take cores from training."""

_NOMINAL_STEP = 0.09
_NOMINAL_ENCODED_TOKEN = 3e-4
_NOMINAL_HEAD_TOKEN = 1.2e-5
_NOMINAL_TRANSFORMER_PIXEL = 4e-6
_NOMINAL_CONVOLUTION_PIXEL = 7e-7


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
        rows, columns = spec.grid(height, width)
        return _NOMINAL_ENCODED_TOKEN * rows * columns

    def step(self, spec: ModelSpec, stage: Stage) -> float:
        if stage.kind == "head":
            return _NOMINAL_HEAD_TOKEN * stage.batch
        pixels = stage.batch * stage.crop**2
        if stage.kind == "whole" and family_of(spec).has_tokens:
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


def choose_precision(*, gpu: bool, native_bf16: bool) -> Precision:
    """bfloat16 where all hardware computes in it, float16 on older GPUs, and else float32."""
    if native_bf16:
        return "bf16"
    return "fp16" if gpu else "fp32"


def default_workers(*, gpu: bool) -> int:
    """Loader workers change no batch, so their number is no part of a plan."""
    return _GPU_WORKERS if gpu else 0
