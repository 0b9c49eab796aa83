"""Joining the other processes."""

import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count

import torch
import torch.distributed as dist

from maskwright.kit.devices import find_device
from maskwright.support.processes import gather, has_joined

_GROUP_NUMBERS = count()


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
    if has_joined() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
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
