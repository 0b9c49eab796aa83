"""Who this process is, and exact exchanges between processes."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from maskwright.kit.devices import find_device

T = TypeVar("T")
_GROUP_NUMBERS = count()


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


def _backend(device: torch.device) -> str:
    """Windows has no NCCL."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


@cache
def _store(address: str | None, port: str | None) -> dist.Store:
    """Kept for the life of the process, since a slower one may still need it when this one has left its group."""
    store, _, _ = next(dist.rendezvous("env://"))
    return store


def _join(device: torch.device, timeout: timedelta | None) -> None:
    """Each group has keys of its own in the store. Else a second would find the addresses that the first has left."""
    store = _store(os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
    store.set_timeout(timeout or dist.default_pg_timeout)
    prefix = f"maskwright/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_GROUP_NUMBERS)}"
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(_backend(device), timeout=timeout, store=dist.PrefixStore(prefix, store), **place)  # type: ignore[arg-type]


@contextmanager
def process_group(device: str | torch.device = "auto", *, timeout: timedelta | None = None) -> Iterator[torch.device]:
    """Yield this process's device. Under torchrun, join the other processes for the length of the block.

    `timeout` is how long one process waits for the others; the default is torch's.
    """
    found = find_device(device)
    if _joined() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield found
        return
    _join(found, timeout)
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
