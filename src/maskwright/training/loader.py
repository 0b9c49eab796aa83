"""Batches of crops in the order of their steps, made in this process or by workers."""

import multiprocessing
import os
import shutil
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader

from maskwright.errors import MaskwrightError
from maskwright.planning.inputs import default_workers
from maskwright.schema.catalog import Catalog
from maskwright.support.console import say
from maskwright.support.signals import ignore_signals
from maskwright.training.augmentation import CustomAugment
from maskwright.training.distributed.launcher import pickled_for_others
from maskwright.training.options import Options
from maskwright.training.sampler import Batch, CropSampler

Batches = Generator[Batch, None, None]
_SHARED_MEMORY = "/dev/shm"
_BATCHES_PER_WORKER = 3
"""Two are prefetched, and one is being made."""


@dataclass
class CropFeed:
    """This process's shard of the batch of each step."""

    crops: CropSampler
    size: int
    shard: Sequence[int]

    def __getitem__(self, step: int) -> Batch:
        return self.crops.batch([step * self.size + place for place in self.shard])

    def batch_or_error(self, step: int) -> Batch | MaskwrightError:
        """A loader would turn a worker's error into one of another type, with a traceback in its message."""
        try:
            return self[step]
        except MaskwrightError as error:
            return error


def pinned(batches: Iterable[Batch], device: torch.device) -> Batches:
    """In memory that a GPU can copy from without making the host wait."""
    for batch in batches:
        yield batch.pin_memory() if device.type == "cuda" else batch


def load(feed: CropFeed, steps: range, workers: int, device: torch.device) -> Batches:
    """Close the result, because its workers outlast any signal."""
    if workers:
        workers = fit_workers(workers, feed[steps.start])
    if not workers:
        yield from pinned((feed[step] for step in steps), device)
        return
    loader: DataLoader[Any] = DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        num_workers=workers,
        collate_fn=feed.batch_or_error,  # type: ignore[arg-type]
        worker_init_fn=_start_worker,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or else starting the loader would draw from the global generator.
    )
    with _main_script_hidden():
        batches: Any = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, MaskwrightError):
                raise batch
            yield batch
    finally:
        batches._shutdown_workers()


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


def loader_workers(options: Options, device: torch.device) -> int:
    workers = default_workers(gpu=device.type == "cuda") if options.workers is None else options.workers
    if workers and options.augment and not _forks():
        try:
            pickled_for_others(options.augment)
        except MaskwrightError:
            say("  warning: loader workers cannot import your augment function, so none are used. Put it in a module.")
            return 0
    return workers


def custom_augment(options: Options, catalog: Catalog) -> CustomAugment | None:
    return CustomAugment(options.augment, len(catalog.classes)) if options.augment else None


def _start_worker(_: int) -> None:
    ignore_signals()
    cv2.setNumThreads(0)


def fit_workers(workers: int, batch: Batch) -> int:
    """Workers hand batches over through shared memory, of which a container may have only 64 MB."""
    if not os.path.isdir(_SHARED_MEMORY):
        return workers
    each = _BATCHES_PER_WORKER * batch.nbytes
    free = shutil.disk_usage(_SHARED_MEMORY).free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if workers * each > free:
        say(
            f"  warning: {workers} loader workers need {workers * each >> 20} MB of shared memory and {free >> 20} MB "
            f"are free, so {free // each} are used. A container gets more with --shm-size."
        )
    return min(workers, free // each)
