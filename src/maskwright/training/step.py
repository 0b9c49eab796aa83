"""One step of a stage: what it minimises, which weights it trains, and with which optimizer."""

import copy
import gc
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.families import family_of
from maskwright.models.families.base import Family
from maskwright.models.segmenter import Segmenter
from maskwright.models.targets import Target, Truth
from maskwright.planning.stages import MAX_BATCH_VALUES
from maskwright.schema.plan import ModelSpec, Precision, Stage
from maskwright.training.batch import Batch
from maskwright.training.distributed.process_group import is_out_of_memory
from maskwright.training.graphs import GraphedSteps, TunedSteps
from maskwright.training.optimizers import make_optimizer

Loss = Callable[[Tensor, Tensor], Tensor]
"""A user's own, from logits and int64 class indices or, where classes overlap, 0 and 1 in the shape of the logits."""
_MIN_FREQUENCY = 1e-5
"""A class that is rarer, or absent, weighs no more than one of this frequency."""
_MIN_BFLOAT16_SIDE = 4
"""Of the deepest map of a 3-D network."""
_SPARE_DIVISOR = 16
"""A dry run leaves one part in this many of the GPU's memory free, for what a real run needs besides."""
_MAX_SPARE_BYTES = 512 << 20


class Objective(NamedTuple):
    loss: Callable[[Tensor, Truth], Tensor]
    weigh: Callable[[Truth], Tensor | int]
    """What the loss is a mean over. Micro-batches and processes count by it."""


def make_objective(
    target: Target,
    stage: Stage,
    class_pixels: np.ndarray,
    device: torch.device,
    *,
    custom: Loss | None = None,
    teacher_weight: float = 1.0,
) -> Objective:
    """`class_pixels` counts the training pixels by class. A `custom` loss replaces the target's loss on the labels."""
    class_weights = None
    if stage.balance and custom is None:
        frequencies = (class_pixels / class_pixels.sum()).clip(min=_MIN_FREQUENCY)
        class_weights = torch.tensor(frequencies**-stage.balance, dtype=torch.float32, device=device)

    def loss(outputs: Tensor, truth: Truth) -> Tensor:
        logits = target.class_logits(outputs, dim=1)
        if custom is None:
            total = target.class_loss(logits, truth.labels, class_weights, stage.dice)
        else:
            total = custom(logits, target.for_own_loss(truth.labels))
        if truth.teacher is not None:
            total = total + teacher_weight * target.distillation_loss(logits, truth.teacher)
        extra = target.extra_loss(outputs, truth)
        return total if extra is None else total + extra

    def weigh(truth: Truth) -> Tensor | int:
        """With a teacher all crops count alike, since one without labels has a loss too."""
        return target.labelled_weight(truth.labels, class_weights) if truth.teacher is None else len(truth.labels)

    return Objective(loss, weigh)


class _Inputs(NamedTuple):
    """What the model is given. The fields are those of a Batch."""

    pixels: Tensor | None
    tokens: Tensor | None
    context: Tensor | None


def _unpack(family: Family, batch: Batch) -> tuple[_Inputs, Truth, None]:
    """Inputs, target and ids, as the kit wants them."""
    truth = Truth(batch.labels, batch.teacher, batch.extra)
    shape = tuple(family.training_shape(batch.labels.shape[1:]))
    if shape != batch.labels.shape[1:]:
        teacher = None if batch.teacher is None else _sampled(batch.teacher, [(side + 1) // 2 for side in shape])
        truth = Truth(
            _sampled(batch.labels, shape), teacher, None if batch.extra is None else _sampled(batch.extra, shape)
        )
    return _Inputs(batch.pixels, batch.tokens, batch.context), truth, None


def _sampled(maps: Tensor, shape: Sequence[int]) -> Tensor:
    """By nearest neighbour, along the last axes. Ties go to either side in turn, or the labels would be shifted."""
    for axis, side in enumerate(shape, maps.ndim - len(shape)):
        places = torch.arange(side, device=maps.device)
        maps = maps.index_select(axis, ((2 * places + 1) * maps.shape[axis] - places % 2) // (2 * side))
    return maps


class _OnPixels(nn.Module):
    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: _Inputs) -> Tensor:
        assert inputs.pixels is not None
        return self.model.family.training_outputs(self.model, inputs.pixels, inputs.context)


class _OnTokens(nn.Module):
    """The head's layers alone, on float16 tokens that the pool has standardised."""

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.head = model.token_head

    def forward(self, inputs: _Inputs) -> Tensor:
        assert inputs.tokens is not None
        return self.head.decode(inputs.tokens, inputs.pixels)


def check_batch(spec: ModelSpec, stage: Stage) -> None:
    processes = kit.world_size()
    min_batch = family_of(spec).least_batch(stage)
    if stage.batch < min_batch * processes:
        why = (
            "BatchNorm on a single pixel needs two crops"
            if min_batch == 2
            else "every process needs a crop or a window"
        )
        raise MaskwrightError(
            f"A batch of {stage.batch} is too small for {processes} process(es): {why}. "
            f"Use fewer processes, or start with --set stages.{stage.name}.batch={min_batch * processes}."
        )


def _sound_precision(model: Segmenter, stage: Stage, planned: Precision) -> Precision:
    """In bfloat16, oneDNN's 3-D convolutions give wrong gradients on maps that are a voxel or two thick."""
    if not model.config.model.is_3d or model.device.type != "cpu":
        return planned
    is_thick = min(np.divide(stage.crop_shape, model.family.patch_multiple())) >= _MIN_BFLOAT16_SIDE
    return planned if planned == "bf16" and is_thick and not model.family.needs_module else "fp32"


def _suits_a_graph(model: Segmenter, stage: Stage, precision: Precision) -> bool:
    """A large network keeps the GPU busy anyway. A gradient scaler waits for it, and a replay rounds the learning rate."""
    is_small = not stage.is_end_to_end or model.family.recipe().is_small
    is_plain = kit.world_size() == 1 and precision != "fp16" and not torch.are_deterministic_algorithms_enabled()
    return model.device.type == "cuda" and is_small and is_plain


def make_steps(
    model: Segmenter,
    stage: Stage,
    objective: Objective,
    precision: Precision,
    *,
    alone: bool = False,
    compile: bool = False,
    graph: bool = False,
) -> kit.Steps:
    """Freeze all that the stage does not train, and give its step, which takes Batches.

    Every process must call, unless the step is to run `alone`. With `graph`, it becomes a CUDA graph where that applies.
    """
    model.family.freeze(model, stage)
    trained: nn.Module = _OnTokens(model) if stage.is_on_tokens else _OnPixels(model)
    trained.train()
    if kit.world_size() > 1 and not alone:
        # Looking for unused weights also keeps the buckets fixed, so sums have one order before and after a resume.
        trained = DistributedDataParallel(trained, find_unused_parameters=True)
    if compile:
        trained = cast(nn.Module, torch.compile(trained))
    return (GraphedSteps if graph and _suits_a_graph(model, stage, precision) else TunedSteps)(
        trained,
        objective.loss,
        make_optimizer(model, stage),
        device=model.device,
        precision=_sound_precision(model, stage, precision),
        clip_norm=model.family.clip_norm(stage),
        weigh=objective.weigh,
        unpack=partial(_unpack, model.family),
    )


def micro_batches(batch: Batch, most: int | None, least: int = 1) -> list[Batch]:
    """Of about one size, with at most `most` items unless that leaves one with under `least`."""
    if most is None:
        return [batch]
    parts = min(math.ceil(len(batch) / most), len(batch) // least)
    return batch.split(max(1, parts))


def micro_batch_size(
    model: Segmenter, stage: Stage, objective: Objective, precision: Precision, batch: Batch, *, asked: int | None
) -> int | None:
    """The size of a micro-batch, or None for the whole batch. A head's tokens always fit."""
    if stage.is_on_tokens:
        return None
    if asked is None and model.device.type == "cuda":
        return fit_micro_batch(model, stage, objective, precision, batch)
    if asked is None and model.device.type == "mps":  # It shares the host's memory, and swaps before it fails.
        values = math.prod(stage.crop_shape) * (model.config.channels + model.target.channels)
        return max(1, MAX_BATCH_VALUES // values)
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
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                size = max(least, math.ceil(size / 2))
            gc.collect()
            torch.cuda.empty_cache()
    return size


def _dry_run(steps: kit.Steps, batches: list[Batch]) -> None:
    """Two steps, as the first makes the optimizer's state. Two micro-batches, as the first leaves gradients."""
    total = torch.cuda.get_device_properties(steps.device).total_memory if steps.device.type == "cuda" else 0
    spare = torch.empty(min(total // _SPARE_DIVISOR, _MAX_SPARE_BYTES), dtype=torch.uint8, device=steps.device)
    for _ in range(2):
        steps.train(*batches[:2])
    del spare
