"""How much validation is done during training."""

from typing import NamedTuple

from maskwright.errors import count
from maskwright.planning.draft import Given, Reasons
from maskwright.planning.measures import tile_sizes
from maskwright.schema.plan import ModelSpec, Stage

_SHORT_BUDGET = 100
"""In seconds. A shorter run is validated only at its end."""
_VALIDATIONS = 4
_TIME_SHARE = 0.03
_LEAST_TILES = 2
_MOST_TILES = 64
_FORWARD_SHARE = 0.4
"""Of a training step, what the forward pass alone takes."""


class Validation(NamedTuple):
    tiles: int
    seconds: float
    """For all tiles, over the whole run."""
    reasons: Reasons


def choose_validations(seconds: float) -> int:
    """How often the last stage is validated."""
    return 1 if seconds < _SHORT_BUDGET else _VALIDATIONS


def less_validation(seconds: float, validation: Validation | None = None) -> float:
    """Its whole share is set aside, so that the stages' time does not depend on how much of it is used."""
    return seconds - max(_TIME_SHARE * seconds, validation.seconds if validation else 0.0)


def forward_seconds(stage: Stage, step_seconds: float, area: float) -> float:
    """To predict a tile of this many pixels, judging by a training step."""
    return _FORWARD_SHARE * step_seconds * area / stage.batch_pixels


def plan_validation(
    given: Given, spec: ModelSpec, *, once: float, each_time: float, available: int | None = None
) -> Validation:
    """As many tiles as a small share of the time allows. A tile costs some seconds `once`, and some `each_time`."""
    tile_seconds = once + (given.validations + 1) * each_time
    affordable = int(_TIME_SHARE * given.speed.left() / tile_seconds)
    if available is None:
        available = len(tile_sizes(given.profile.validation_sizes, spec.tile, given.profile.bands))
    tiles = min(available, _MOST_TILES, max(_LEAST_TILES, affordable))
    reasons = {}
    if available:
        reasons["validation"] = (
            f"progress is checked on {tiles} of {count(available, 'tile')} that are set aside, to spend little time "
            "on it. The final scores use whole images."
        )
    return Validation(tiles, tiles * tile_seconds, reasons)
