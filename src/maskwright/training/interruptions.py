"""What ends a stage early: divergence, a lack of memory, or a signal to any process."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.families.base import Family
from maskwright.schema.plan import Stage
from maskwright.schema.run_folder import Run
from maskwright.support.console import command_line
from maskwright.support.signals import StopRequest

_SECONDS_BETWEEN_VOTES = 0.5
_MAX_GROWTH = 2
"""Of the steps between votes, from one vote to the next."""


def diverged(what: str, run: Run, step: int) -> MaskwrightError:
    return MaskwrightError(
        f"{what} is not finite at step {step}. The checkpoints in {run.checkpoints} are intact. "
        f"Train into another --out with --init {run.folder}, and with a lower learning rate "
        "(--set stages.NAME.rate=...) or with --set precision=fp32."
    )


def out_of_memory(run: Run, step: int, stage: Stage, family: Family, micro_batch: int | None) -> MaskwrightError:
    at_once = micro_batch or math.ceil(stage.batch / kit.world_size())
    fewer = at_once // 2
    if stage.is_on_tokens or fewer < family.least_batch(stage):
        remedy = f"train into another --out with a smaller model.tile or stages.{stage.name}.crop (--set)."
    else:
        remedy = f"resume with a smaller micro-batch: {command_line('resume', run.to_resume, micro_batch=fewer)}"
    return MaskwrightError(
        f"Out of memory after step {step}. The run's checkpoints are intact. Free some memory, or {remedy}"
    )


@contextmanager
def naming_unrepeatable() -> Iterator[None]:
    """torch's refusal starts with the name of the operation."""
    try:
        yield
    except RuntimeError as error:
        if "deterministic implementation" not in str(error):
            raise
        operation, _, _ = str(error).partition(" ")
        raise MaskwrightError(
            f"{operation} cannot be repeated exactly on this device. "
            "Choose another --model, or leave out --deterministic."
        ) from None


class StopVote:
    """Every process must call each method at the same steps."""

    def __init__(self, request: StopRequest) -> None:
        self._request = request
        self._interval = 1
        self._waited = 0
        self._last_vote = monotonic()

    def after_step(self) -> int:
        """The number of the signal that any process has had, or 0 if there is none or no vote is due."""
        self._waited += 1
        if self._waited < self._interval and kit.world_size() > 1:
            return 0
        return self.now()

    def now(self) -> int:
        step_seconds = (monotonic() - self._last_vote) / max(self._waited, 1)
        signals, speeds = zip(*kit.gather((self._request.number, step_seconds)), strict=True)
        fitting = int(_SECONDS_BETWEEN_VOTES / max(*speeds, 1e-6))
        self._interval = min(fitting, _MAX_GROWTH * max(self._interval, 1))
        self._waited, self._last_vote = 0, monotonic()
        return max(signals)
