"""Fitting a batch to the device's memory, and loader workers to shared memory."""

import copy
import gc
import os
import shutil
from collections.abc import Callable

import torch

from maskwright import kit
from maskwright.models.segmenter import Segmenter
from maskwright.sampling.crops import Batch
from maskwright.support.console import say

_SHARED_MEMORY = "/dev/shm"
_BATCHES_PER_WORKER = 3
"""Two are prefetched, and one is being made."""


def split(batch: Batch, most: int | None, least: int = 1) -> list[Batch]:
    """Micro-batches of about one size, with at most `most` items unless that leaves one with under `least`."""
    inputs, target = batch
    parts = 1 if most is None else max(1, min(-(-len(target) // most), len(target) // least))
    pieces = [tensor.tensor_split(parts) for tensor in inputs]
    return [(tuple(own[at] for own in pieces), part) for at, part in enumerate(target.tensor_split(parts))]


def fit_micro_batch(model: Segmenter, steps_of: Callable[[Segmenter], kit.Steps], batch: Batch, least: int) -> int:
    """The most items that this process can train on at once, found by halving, on a copy of the model."""
    size, device = len(batch[1]), model.mean.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        while size > least:
            try:
                _rehearse(steps_of(copy.deepcopy(model)), split(batch, size, least)[:2])
                break
            except torch.OutOfMemoryError:
                size = max(least, -(-size // 2))
            gc.collect()
            torch.cuda.empty_cache()
    return size


def _rehearse(steps: kit.Steps, batches: list[Batch]) -> None:
    """A real step also holds the optimizer's state, which the first makes, and needs room to spare."""
    total = torch.cuda.get_device_properties(steps.device).total_memory if steps.device.type == "cuda" else 0
    spare = torch.empty(min(total // 16, 1 << 29), dtype=torch.uint8, device=steps.device)
    for _ in range(2):
        steps.train(*batches)
    del spare


def fit_workers(workers: int, batch: Batch) -> int:
    """Workers hand batches over through shared memory, of which a container may have only 64 MB."""
    if not workers or not os.path.isdir(_SHARED_MEMORY):
        return workers
    each = _BATCHES_PER_WORKER * sum(tensor.nbytes for tensor in (*batch[0], batch[1]))
    free = shutil.disk_usage(_SHARED_MEMORY).free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if workers * each > free:
        say(
            f"  warning: {workers} loader workers need {workers * each >> 20} MB of shared memory and {free >> 20} MB "
            f"are free, so {free // each} are used. A container gets more with --shm-size."
        )
    return min(workers, free // each)
