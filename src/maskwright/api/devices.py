"""The device that a command's model runs on. An ONNX file in one process on the CPU needs no torch for that."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright.errors import MaskwrightError
from maskwright.inference.model import Device, is_onnx
from maskwright.inference.onnx_runtime import runs_on_gpus
from maskwright.support.processes import world_size
from maskwright.training.distributed.launcher import is_one_of_several


@contextmanager
def model_device(run: Path, name: str, *, shares_work: bool) -> Iterator[Device]:
    """With `shares_work`, the block ends when all processes have come to its end."""
    is_alone = world_size() == 1 and not is_one_of_several()
    if is_alone and is_onnx(run) and (name == "cpu" or (name == "auto" and not runs_on_gpus())):
        try:
            yield "cpu"
        except MemoryError:
            raise MaskwrightError("Out of memory. Free some, and run the command again.") from None
        return

    from maskwright import kit
    from maskwright.training.distributed.process_group import join_process_group

    with join_process_group(name) if shares_work else kit.process_group(name) as device:
        yield device
