"""What to tell the user when a stage fails."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.families.base import Family
from maskwright.runs.folder import Run
from maskwright.schema.plan import Stage
from maskwright.support.shell import command_line


def diverged(what: str, run: Run, step: int) -> MaskwrightError:
    return MaskwrightError(
        f"{what} is not finite at step {step}. The checkpoints in {run.checkpoints} are sound. "
        f"Train into another --out with --init {run.folder}, and with a lower rate "
        "(--set stages.NAME.rate=...) or with --set precision=fp32."
    )


def out_of_memory(run: Run, step: int, stage: Stage, family: Family, micro_batch: int | None) -> MaskwrightError:
    at_once = micro_batch or math.ceil(stage.batch / kit.world_size())
    fewer = at_once // 2
    if stage.is_on_tokens or fewer < family.least_batch(stage):
        remedy = "train into another --out with a smaller model.tile or stages.NAME.crop (--set)."
    else:
        remedy = f"go on with fewer crops at once: {command_line('resume', run.folder, micro_batch=fewer)}"
    return MaskwrightError(
        f"Out of memory after step {step}. The run's checkpoints are sound. Free some memory, or {remedy}"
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
