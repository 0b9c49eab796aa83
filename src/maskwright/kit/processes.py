"""Who this process is, and exact exchanges between processes."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from maskwright.errors import MaskwrightError

T = TypeVar("T")


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's number; 0 when it runs alone."""
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    """How many processes work together; 1 when this one runs alone."""
    return dist.get_world_size() if _joined() else 1


def shard(items: Sequence[T]) -> Sequence[T]:
    """This process's share of `items`. Nothing is padded or dropped, so a share can be empty."""
    return items[rank() :: world_size()]


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks. Every process must call."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_first(action: Callable[[], T]) -> T:
    """Run `action` on the first process, and give all its result or its error. Every process must call."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def _find_device(name: str | torch.device) -> torch.device:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if str(name) == "mps":
            raise MaskwrightError("Processes cannot work together on MPS. Use one process, or the device cpu.")
        found["mps"] = False
    if name == "auto":
        name = next(kind for kind, there in found.items() if there)
    try:
        device = torch.device(name)
    except RuntimeError:
        raise MaskwrightError(f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.") from None
    if not found.get(device.type):
        raise MaskwrightError(f"PyTorch finds no {device.type} device here. Choose the device auto or cpu.")
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise MaskwrightError(f"There is no cuda:{index}: this machine has {torch.cuda.device_count()} GPUs.")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    return device


@contextmanager
def process_group(device: str | torch.device = "auto", *, timeout: timedelta | None = None) -> Iterator[torch.device]:
    """Yield this process's device. Under torchrun, join the other processes for the length of the block.

    `timeout` is how long one process waits for the others; the default is torch's.
    """
    found = _find_device(device)
    if _joined() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield found
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if found.type == "cuda" else "gloo", timeout=timeout)
    ended = False
    try:
        yield found
        gather(None)  # A process that leaves early can take the store away from under the others.
        ended = True
    finally:
        # gloo's threads need the interpreter to free their last tensors, and abort if it is already shutting down.
        gc.collect()
        if ended or found.type != "cuda":  # NCCL would wait for the others, which are waiting for this one.
            dist.destroy_process_group()
        time.sleep(0.1)
