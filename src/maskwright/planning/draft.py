"""The input of the planner's rules, and the draft that they return."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from maskwright.planning.machine import Speed
from maskwright.schema.plan import Augment, ModelSpec, Stage
from maskwright.schema.profile import Profile

Reasons = dict[str, str]
"""Why each choice was made, by topic, in the order in which a plan prints them."""


@dataclass(frozen=True)
class Given:
    """What is settled before the time is shared out."""

    profile: Profile
    speed: Speed
    cache_bytes: int
    fixed: frozenset[str]
    """The fields of the model's spec that must stay as they are."""
    augment: Augment
    validations: int
    """How often the last stage is validated."""
    most_scale: float = math.inf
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
    detail_views: int | None = None
    most_views: int = 0
    encoding_seconds: float = 0.0
    """For the views of the training images."""
    augment: Augment | None = None
    """In place of the one that was given."""
