"""How a plan is carried out. None of this is stored, so each command that goes on with a run may choose anew."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from maskwright.errors import MaskwrightError

if TYPE_CHECKING:
    from maskwright.training.stage import Loss


@dataclass(frozen=True)
class Options:
    workers: int | None = None
    micro_batch: int | None = None
    compile: bool = False
    profile: bool = False
    loss: "Loss | None" = None
    sink: Callable[[int, dict[str, float]], None] | None = None

    def __post_init__(self) -> None:
        for flag, value, least in (("--workers", self.workers, 0), ("--micro-batch", self.micro_batch, 1)):
            if value is not None and value < least:
                raise MaskwrightError(f"{flag} must be at least {least}.")
