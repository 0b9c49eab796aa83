"""Time budgets, and what a planner can ask about speed."""

import re
from datetime import timedelta
from typing import Protocol

from maskwright.errors import MaskwrightError
from maskwright.schema.plan import ModelSpec, Stage
from maskwright.schema.profile import Profile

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


def parse_time(time: str | float | timedelta) -> float:
    """Seconds, from `90s`, `10m`, `1h30m`, `1:30:00`, a timedelta or a Python number of seconds."""
    seconds = 0.0
    if isinstance(time, timedelta):
        seconds = time.total_seconds()
    elif not isinstance(time, str):
        seconds = float(time)
    elif clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", time.strip()):
        seconds = 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    elif re.fullmatch(f"({_PART})+", text := time.strip().lower()):
        parts = [(float(n), unit if len(unit) < 3 else unit.removesuffix("s")) for n, unit in re.findall(_PART, text)]
        seconds = sum(n * _UNITS[unit] for n, unit in parts) if all(unit in _UNITS for _, unit in parts) else 0
    if not 0 < seconds < 1e8:
        raise MaskwrightError(f"--time {time} is not a length of time with a unit. Write it like 90s, 10m or 1h30m.")
    return seconds


def default_seconds(profile: Profile) -> float:
    """Two minutes for a handful of small images, and up to half an hour for a large set."""
    megapixels = sum(height * width for height, width in profile.sizes) / 1e6
    return 60.0 * next(
        minutes for limit, minutes in ((5, 2), (30, 5), (300, 10), (float("inf"), 30)) if megapixels < limit
    )


class Speed(Protocol):
    """Seconds on this machine."""

    def encode(self, spec: ModelSpec, height: int, width: int) -> float:
        """To run the encoder on one tile."""

    def step(self, spec: ModelSpec, stage: Stage) -> float:
        """For one training step."""

    def left(self) -> float:
        """Of the budget, now."""


class NominalSpeed:
    """Fixed figures, near a small laptop's, so that a plan for `--steps` is the same on every machine."""

    def __init__(self, steps: int) -> None:
        self._seconds = 0.09 * steps

    def encode(self, spec: ModelSpec, height: int, width: int) -> float:
        rows, columns = spec.grid(height, width)
        return 3e-4 * rows * columns

    def step(self, spec: ModelSpec, stage: Stage) -> float:
        if stage.kind == "head":
            return 1.2e-5 * stage.batch
        return (
            stage.batch * stage.crop**2 * (4e-6 * spec.scale**2 if stage.kind == "whole" and spec.has_tokens else 7e-7)
        )

    def left(self) -> float:
        return self._seconds
