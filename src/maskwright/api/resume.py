"""`resume` goes on with a run that `train` or `distill` started."""

from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from maskwright.errors import FileError
from maskwright.schema.results import TrainResult
from maskwright.schema.run_folder import Run
from maskwright.support.console import as_command
from maskwright.support.files import PathLike
from maskwright.training.distributed.launcher import in_processes
from maskwright.training.options import Options

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.training.augmentation import AugmentFunction


@in_processes
@as_command
def resume(
    run: PathLike,
    data: PathLike | None = None,
    *,
    device: str = "auto",
    processes: int = 1,
    workers: int | None = None,
    micro_batch: int | None = None,
    compile: bool = False,
    profile: bool = False,
    score: bool = True,
    verbose: bool = False,
    module: "nn.Module | None" = None,
    loss: "Callable[[Tensor, Tensor], Tensor] | None" = None,
    augment: "AugmentFunction | None" = None,
    sink: Callable[[int, dict[str, float]], None] | None = None,
) -> TrainResult:
    """Continue exactly where the run stopped, on any number of processes. A finished run keeps all that it has.

    `data` says where the run's data is, if it has moved. A run of your own `module`, `loss` or `augment` needs it again.
    """
    started = monotonic()
    options = Options(
        device=device,
        workers=workers,
        micro_batch=micro_batch,
        compile=compile,
        profile=profile,
        score=score,
        module=module,
        loss=loss,
        augment=augment,
        sink=sink,
    )
    folder = Run(Path(run))
    if not folder.plan.is_file() or not folder.data.is_file():
        raise FileError(folder.folder, "holds no run that has started. Start one with `maskwright train`.")

    from maskwright.training.run import resume_run

    return resume_run(folder, data, options, started=started)
