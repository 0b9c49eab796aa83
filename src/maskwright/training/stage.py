"""The step of one stage: what it trains, on which fields of a batch, and with which optimizer."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.families import family_of
from maskwright.models.segmenter import Segmenter
from maskwright.models.targets import Truth
from maskwright.sampling.batch import Batch
from maskwright.schema.plan import ModelSpec, Precision, Stage
from maskwright.training.losses import Objective
from maskwright.training.optimizers import make_optimizer


class _Inputs(NamedTuple):
    """What the model is given. The fields are those of a Batch."""

    pixels: Tensor | None
    tokens: Tensor | None
    context: Tensor | None


def _unpack(batch: Batch) -> tuple[_Inputs, Truth, None]:
    """Inputs, target and ids, as the kit wants them."""
    return _Inputs(batch.pixels, batch.tokens, batch.context), Truth(batch.labels, batch.teacher, batch.extra), None


class _OnPixels(nn.Module):
    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: _Inputs) -> Tensor:
        return self.model(inputs.pixels, inputs.context, with_depth=True)


class _OnTokens(nn.Module):
    """The head's layers alone, on float16 tokens that the pool has standardised."""

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.mlp = model.token_head.mlp

    def forward(self, inputs: _Inputs) -> Tensor:
        tokens = inputs.tokens
        assert tokens is not None
        return self.mlp(tokens if torch.is_autocast_enabled(tokens.device.type) else tokens.float())


def check_batch(spec: ModelSpec, stage: Stage) -> None:
    processes = kit.world_size()
    min_batch = family_of(spec).least_batch(stage)
    if stage.batch < min_batch * processes:
        why = "BatchNorm on a single pixel needs two crops" if min_batch == 2 else "every process needs a crop"
        raise MaskwrightError(
            f"A batch of {stage.batch} is too small for {processes} process(es): {why}. "
            f"Use fewer processes, or start with --set stages.{stage.name}.batch={min_batch * processes}."
        )


def _sound_precision(model: Segmenter, planned: Precision) -> Precision:
    """In bfloat16, oneDNN's 3-D convolutions give wrong gradients on maps that are a voxel or two thick."""
    return "fp32" if model.card.model.is_3d and model.device.type == "cpu" else planned


def make_steps(
    model: Segmenter,
    stage: Stage,
    objective: Objective,
    precision: Precision,
    *,
    alone: bool = False,
    compile: bool = False,
) -> kit.Steps:
    """Freeze all that the stage does not train, and give its step, which takes Batches.

    Every process must call, unless the step is to run `alone`.
    """
    model.family.freeze(model, stage)
    trained: nn.Module = _OnTokens(model) if stage.is_on_tokens else _OnPixels(model)
    trained.train()
    if kit.world_size() > 1 and not alone:
        # Looking for unused weights also keeps the buckets fixed, so sums have one order before and after a resume.
        trained = DistributedDataParallel(trained, find_unused_parameters=True)
    if compile:
        trained = cast(nn.Module, torch.compile(trained))
    return kit.Steps(
        trained,
        objective.loss,
        make_optimizer(model, stage),
        device=model.device,
        precision=_sound_precision(model, precision),
        clip_norm=model.family.clip_norm(stage),
        weigh=objective.weigh,
        unpack=_unpack,
    )
