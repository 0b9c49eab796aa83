"""Fitting a batch to the device's memory."""

import copy
import gc
import math

import torch

from maskwright import kit
from maskwright.models.segmenter import Segmenter
from maskwright.sampling.batch import Batch
from maskwright.schema.plan import Precision, Stage
from maskwright.training.losses import Objective
from maskwright.training.stage import make_steps

_SPARE_DIVISOR = 16
"""A dry run leaves one part in this many of the GPU's memory free, for what a real run needs besides."""
_MOST_SPARE_BYTES = 512 << 20


def micro_batches(batch: Batch, most: int | None, least: int = 1) -> list[Batch]:
    """Of about one size, with at most `most` items unless that leaves one with under `least`."""
    if most is None:
        return [batch]
    parts = min(math.ceil(len(batch) / most), len(batch) // least)
    return batch.split(max(1, parts))


def most_at_once(
    model: Segmenter, stage: Stage, objective: Objective, precision: Precision, batch: Batch, *, asked: int | None
) -> int | None:
    """The size of a micro-batch, or None for the whole batch. A head's tokens always fit."""
    if stage.is_on_tokens:
        return None
    if asked is None and model.device.type == "cuda":
        return fit_micro_batch(model, stage, objective, precision, batch)
    return asked


def fit_micro_batch(model: Segmenter, stage: Stage, objective: Objective, precision: Precision, batch: Batch) -> int:
    """The most items that this process can train on at once, found by halving, on a copy of the model."""
    size = len(batch)
    least = model.family.least_batch(stage)
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        while size > least:
            try:
                # The copy gets no name here, so that a failure frees it.
                _dry_run(
                    make_steps(copy.deepcopy(model), stage, objective, precision, alone=True),
                    micro_batches(batch, size, least),
                )
                break
            except torch.OutOfMemoryError:
                size = max(least, math.ceil(size / 2))
            gc.collect()
            torch.cuda.empty_cache()
    return size


def _dry_run(steps: kit.Steps, batches: list[Batch]) -> None:
    """Two steps, as the first makes the optimizer's state. Two micro-batches, as the first leaves gradients."""
    total = torch.cuda.get_device_properties(steps.device).total_memory if steps.device.type == "cuda" else 0
    spare = torch.empty(min(total // _SPARE_DIVISOR, _MOST_SPARE_BYTES), dtype=torch.uint8, device=steps.device)
    for _ in range(2):
        steps.train(*batches[:2])
    del spare
