"""A batch on a CPU, with a core for each item. Small tiles run faster so than when all cores share each operation."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def items_at_once(device: torch.device) -> int:
    """How many `map_batch` runs side by side. Only with OpenMP can each thread have a number of threads of its own."""
    return torch.get_num_threads() if device.type == "cpu" and torch.backends.openmp.is_available() else 1


def map_batch(function: Callable[[Tensor], T], batch: Tensor) -> list[T]:
    """The results for parts of the batch, in order. `function` must be thread-safe, and set its own autocast and no_grad.

    Items that are left over and would keep at most half of the cores busy go through together, on all of them.
    """
    cores = items_at_once(batch.device)
    left_over = len(batch) % cores
    apart = len(batch) - left_over if 2 * left_over <= cores else len(batch)
    if cores == 1 or not apart:
        return [function(batch)]
    results = list(_workers(cores, os.getpid()).map(function, batch[:apart].split(1)))
    return [*results, function(batch[apart:])] if apart < len(batch) else results


@cache
def _workers(cores: int, _process: int) -> ThreadPoolExecutor:
    """A forked process does not inherit threads, and so gets its own."""
    all_started = threading.Barrier(cores)

    def start(_: int) -> None:
        torch.get_num_threads()  # A thread's first call resets its number to the process's.
        torch.set_num_threads(1)
        all_started.wait()

    workers = ThreadPoolExecutor(cores)
    list(workers.map(start, range(cores)))
    torch.set_num_threads(cores)  # The last call also sets the number for threads that start later.
    return workers
