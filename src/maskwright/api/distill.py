"""`distill`: a small convolutional model that learns from a run's predictions and from the labels."""

import os
from datetime import timedelta
from pathlib import Path
from time import monotonic

from maskwright.errors import MaskwrightError
from maskwright.planning.distillation import DEFAULT_TIME
from maskwright.planning.inputs import parse_time
from maskwright.schema.request import Request
from maskwright.schema.results import TrainResult
from maskwright.schema.run_folder import Run
from maskwright.support.console import as_command
from maskwright.support.files import PathLike
from maskwright.training.distributed.launcher import in_processes
from maskwright.training.options import Options


@in_processes
@as_command
def distill(
    run: PathLike,
    unlabelled: PathLike | None = None,
    *,
    out: PathLike,
    time: str | float | timedelta | None = None,
    steps: int | None = None,
    model: str = "auto",
    seed: int = 0,
    device: str = "auto",
    processes: int = 1,
    workers: int | None = None,
    micro_batch: int | None = None,
    compile: bool = False,
    profile: bool = False,
    score: bool = True,
    skip_bad: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
) -> TrainResult:
    """Train a fast model on the run's data and on the images in `unlabelled`, and save it in the run `out`.

    The options are those of `train`. `time` covers the teacher's predictions too, and is ten minutes by default.
    """
    started = monotonic()
    options = Options(
        device=device, workers=workers, micro_batch=micro_batch, compile=compile, profile=profile, score=score
    )
    if steps is not None and (time is not None or steps < 1):
        raise MaskwrightError("Give either --time, or --steps of at least 1.")
    seconds = None
    if steps is None:
        seconds = parse_time(DEFAULT_TIME if time is None else time)
    request = Request(model=model, seconds=seconds, steps=steps, changes={"seed": seed})
    new_images = None if unlabelled is None else os.path.abspath(unlabelled)

    from maskwright.training.run import distill_run

    return distill_run(
        Path(run), Run(Path(out)), new_images, request, options, started=started, skip_bad=skip_bad, overwrite=overwrite
    )
