"""What a command that trains has in hand once it has joined the other processes."""

import copy
import time
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn

from maskwright import kit
from maskwright.models.backends import allow_repeatable_products, describe_device
from maskwright.models.hub import WeightsUnavailable
from maskwright.models.presets import download
from maskwright.schema.plan import ModelSpec
from maskwright.training.options import Options


@dataclass
class Clock:
    """The time that counts against the budget."""

    started: float
    """On the monotonic clock. A download moves it on."""

    def elapsed(self) -> float:
        return time.monotonic() - self.started


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    options: Options
    clock: Clock
    untrained_module: nn.Module | None
    """A copy of the user's module as it was passed, since training changes that in place."""

    @classmethod
    def of(cls, device: torch.device, options: Options, started: float) -> Self:
        allow_repeatable_products()
        return cls(device, options, Clock(started), copy.deepcopy(options.module))

    @property
    def hardware(self) -> str:
        """Such as `2 CPU cores` or `8 x NVIDIA H100`."""
        times = f"{kit.world_size()} x " if kit.world_size() > 1 else ""
        return times + describe_device(self.device)

    def for_fold(self) -> Self:
        """With a fresh module, and without the user's sink, which expects the steps of one run."""
        options = replace(self.options, module=copy.deepcopy(self.untrained_module), sink=None)
        return replace(self, options=options)


def download_off_the_clock(spec: ModelSpec, clock: Clock) -> None:
    """Every process must call. If one cannot download, all raise."""
    started, failure = time.monotonic(), None
    try:
        seconds = download(spec)
    except WeightsUnavailable as error:
        seconds, failure = time.monotonic() - started, str(error)
    durations, failures = zip(*kit.gather((seconds, failure)), strict=True)
    clock.started += max(durations)
    if any(failures):
        raise WeightsUnavailable(next(filter(None, failures)))
