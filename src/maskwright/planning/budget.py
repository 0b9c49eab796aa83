"""Time budgets."""

import re
from datetime import timedelta

from maskwright.errors import MaskwrightError
from maskwright.planning.measures import total_pixels
from maskwright.schema.profile import Profile
from maskwright.schema.request import Request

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
_MOST_SECONDS = 1e8

_MINUTES_BELOW_MEGAPIXELS = {5: 2, 30: 5, 300: 10}
_MOST_DEFAULT_MINUTES = 30

_USABLE_SHARE = 0.98
"""Checkpoints take the rest."""
_SETUP_SECONDS = 1.5
"""To build the model and to save it."""
_LEAST_USABLE_SECONDS = 0.5


def parse_time(time: str | float | timedelta) -> float:
    """Seconds, from `90s`, `10m`, `1h30m`, `1:30:00`, a timedelta or a Python number of seconds."""
    if isinstance(time, timedelta):
        seconds = time.total_seconds()
    elif isinstance(time, str):
        seconds = _seconds_in(time.strip().lower())
    else:
        seconds = float(time)
    if not 0 < seconds < _MOST_SECONDS:
        raise MaskwrightError(f"--time {time} is not a length of time with a unit. Write it like 90s, 10m or 1h30m.")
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
    return 60.0 * _MOST_DEFAULT_MINUTES


def usable(seconds: float) -> float:
    """Less what building the model, checkpoints and saving take."""
    return max(_USABLE_SHARE * seconds - _SETUP_SECONDS, _LEAST_USABLE_SECONDS)
