"""What one stage trains, and with which loss."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.compact import Compact
from maskwright.models.heads import TokenHead
from maskwright.models.segmenter import Segmenter
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import ModelSpec, Precision, Stage
from maskwright.training.optimizers import make_optimizer
from maskwright.training.teaching import soft_loss

Loss = Callable[[Tensor, Tensor], Tensor]
_POOLING_HEADS = ("deeplabv3", "deeplabv3plus", "pan", "pspnet", "upernet")


class _Trained(nn.Module):
    """The model as a stage calls it: on pooled tokens, or on pixels with or without context."""

    def __init__(self, model: Segmenter, stage: Stage) -> None:
        super().__init__()
        self.on_tokens = stage.kind == "head"
        self.part = model.head.mlp if self.on_tokens and isinstance(model.head, TokenHead) else model

    def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
        if self.on_tokens and not torch.is_autocast_enabled(inputs[0].device.type):
            return self.part(inputs[0].float())
        return self.part(*inputs)


def default_loss(
    stage: Stage, pixels: np.ndarray, device: torch.device
) -> tuple[Loss, Callable[[Tensor], Tensor] | None]:
    """Cross-entropy and Dice, and what the cross-entropy is a mean over if classes are weighted."""
    weight, weigh = None, None
    if stage.balance:
        shares = (pixels / pixels.sum()).clip(min=1e-5)
        weight = torch.tensor(shares**-stage.balance, dtype=torch.float32, device=device)
        padded = torch.cat([weight, weight.new_zeros(1)])  # IGNORE picks the last.

        def weigh(target: Tensor) -> Tensor:
            return padded[target.long()].sum()

    terms = {"cross_entropy": (partial(kit.cross_entropy, ignore_index=IGNORE, weight=weight), 1.0)}
    if stage.dice:
        terms["dice"] = (partial(kit.dice_loss, ignore_index=IGNORE), stage.dice)
    return kit.WeightedLoss(**terms), weigh


def least_batch(spec: ModelSpec, stage: Stage) -> int:
    """BatchNorm on a single pixel needs two crops."""
    deepest_is_one_pixel = stage.kind != "head" and stage.crop <= 2 ** len(spec.detail)
    return 2 if deepest_is_one_pixel or (stage.kind == "whole" and spec.head in _POOLING_HEADS) else 1


def check_batch(spec: ModelSpec, stage: Stage) -> None:
    processes, least = kit.world_size(), least_batch(spec, stage)
    if stage.batch < least * processes:
        why = "BatchNorm on a single pixel needs two crops" if least == 2 else "every process needs a crop"
        raise MaskwrightError(
            f"A batch of {stage.batch} is too small for {processes} process(es): {why}. "
            f"Use fewer processes, or start with --set stages.{stage.name}.batch={least * processes}."
        )


def make_steps(
    model: Segmenter,
    stage: Stage,
    pixels: np.ndarray,
    device: torch.device,
    precision: Precision,
    loss: Loss | None = None,
    *,
    teacher_weight: float | None = None,
    alone: bool = False,
    compile: bool = False,
) -> kit.Steps:
    """Freeze all that the stage does not train, and give its step. `pixels` counts the training pixels by class.

    Every process must call, unless the step is to run `alone`.
    """
    if model.card.model.head != "custom":  # What a user froze in their own module stays frozen.
        kit.unfreeze(model)
        fixed = [
            (model.backbone, stage.kind != "whole" or not stage.encoder_rate),
            (model.head, stage.kind == "detail"),
            (model.detail, stage.kind == "head"),
        ]
        if isinstance(model.network, Compact) and model.card.model.pretrained and model.card.bands.is_photo:
            fixed += [(part, True) for part in model.network.early]
        for part, is_fixed in fixed:
            if part is not None and is_fixed:
                kit.freeze(part)
        if model.encoder is not None and model.card.model.pretrained:
            model.encoder.vit.pos_embed.requires_grad_(False)  # type: ignore[union-attr]
    trained: nn.Module = _Trained(model, stage).train()
    if kit.world_size() > 1 and not alone:
        # Looking for unused weights also keeps the buckets fixed, so sums have one order before and after a resume.
        trained = DistributedDataParallel(trained, find_unused_parameters=True)
    if compile:
        trained = cast(nn.Module, torch.compile(trained))
    own, weigh = default_loss(stage, pixels, device)
    chosen: Callable[[Tensor, Any], Tensor] = (lambda logits, target: loss(logits, target.long())) if loss else own
    extras: dict[str, Any] = {"weigh": None if loss else weigh}
    if teacher_weight is not None:  # The teacher's answer arrives with the pixels, and is a target.
        hard = chosen
        chosen = lambda logits, both: hard(logits, both[0]) + teacher_weight * soft_loss(logits, both[1])  # noqa: E731
        extras = {"weigh": lambda both: len(both[0]), "unpack": lambda b: (b[0][:1], (b[1], b[0][1]), None)}
    return kit.Steps(
        trained,
        chosen,
        make_optimizer(model, stage, half=precision == "bf16"),
        device=device,
        precision=precision,
        clip_norm=1.0 if stage.kind == "whole" and model.encoder is not None else None,
        ignore_index=IGNORE,
        **extras,
    )
