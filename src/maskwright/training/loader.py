"""Loader workers: processes that decode images, or run a user's augment function, while steps are taken."""

import multiprocessing
import os
import shutil
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from types import ModuleType
from typing import Any, TypeVar

import cv2
import torch
from torch.utils.data import DataLoader

from maskwright.errors import MaskwrightError
from maskwright.schema.catalog import Catalog
from maskwright.support.console import say
from maskwright.support.signals import ignore_signals
from maskwright.support.threads import usable_cores
from maskwright.training.augmentation import CustomAugment
from maskwright.training.distributed.launcher import pickled_for_others
from maskwright.training.options import Options

T = TypeVar("T")
R = TypeVar("R")
_SHARED_MEMORY = "/dev/shm"
_RESULTS_PER_WORKER = 3
"""Two are prefetched, and one is being made."""
_MAX_WORKERS = 16


def in_workers(
    work: Callable[[T], R], items: Iterable[T], workers: int, result_bytes: int, device: torch.device
) -> Generator[R, None, None]:
    """`work` on each item, in order, and for `device` in pinned memory. Close the result: its workers outlast any signal."""
    workers = workers and fit_workers(workers, result_bytes)
    if not workers:
        yield from map(work, items)
        return
    items = iter(items)
    first = list(
        islice(items, 1)
    )  # It may take long, and an error or a signal meanwhile would leave the workers behind.
    loader: DataLoader[Any] = DataLoader(
        _Echo(),  # type: ignore[arg-type]
        batch_size=None,
        sampler=chain(first, items),
        num_workers=workers,
        collate_fn=partial(_result_or_error, work),
        worker_init_fn=_start_worker,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or else starting the loader would draw from the global generator.
    )
    with _main_script_hidden():
        results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, MaskwrightError):
                raise result
            yield result
    finally:
        results._shutdown_workers()


class _Echo:
    """A data set whose items are their own indices."""

    def __getitem__(self, item: T) -> T:
        return item


def _result_or_error(work: Callable[[Any], R], item: Any) -> R | MaskwrightError:
    """A loader would turn a worker's error into one of another type, with a traceback in its message."""
    try:
        return work(item)
    except MaskwrightError as error:
        return error


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    """A worker that is not forked would first run the user's script again, and most have no guard against that."""
    if _forks():
        yield
        return
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _forks() -> bool:
    """Asking for the start method outright would fix it, and the user could no longer set it."""
    return (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork"


def cores_of_process() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def loader_workers(options: Options, device: torch.device) -> int:
    """Beside a GPU, one for each core but the one that launches kernels. On a CPU they would take cores from training."""
    workers = options.workers
    if workers is None:
        workers = 0 if device.type == "cpu" else min(max(cores_of_process() - 1, 1), _MAX_WORKERS)
    if workers and options.augment and not _forks():
        try:
            pickled_for_others(options.augment)
        except MaskwrightError:
            say("  warning: loader workers cannot import your augment function, so none are used. Put it in a module.")
            return 0
    return workers


def custom_augment(options: Options, catalog: Catalog) -> CustomAugment | None:
    return CustomAugment(options.augment, catalog.classes.label_count) if options.augment else None


def _start_worker(_: int) -> None:
    ignore_signals()
    cv2.setNumThreads(0)


def fit_workers(workers: int, result_bytes: int) -> int:
    """Workers hand results over through shared memory, of which a container may have only 64 MB."""
    if not os.path.isdir(_SHARED_MEMORY):
        return workers
    each = _RESULTS_PER_WORKER * result_bytes
    free = shutil.disk_usage(_SHARED_MEMORY).free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if workers * each > free:
        say(
            f"  warning: {workers} loader workers need {workers * each >> 20} MB of shared memory and {free >> 20} MB "
            f"are free, so {free // each} are used. A container gets more with --shm-size."
        )
    return min(workers, free // each)
