"""What a stage minimises: the target's losses or the user's, with class weights and any teacher."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskwright.models.targets import Target, Truth
from maskwright.schema.plan import Stage

Loss = Callable[[Tensor, Tensor], Tensor]
"""A user's own, from logits and int64 class indices."""
_MIN_FREQUENCY = 1e-5
"""A class that is rarer, or absent, weighs no more than one of this frequency."""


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
    teacher_weight: float | None = None,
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
            total = custom(logits, truth.labels.long())
        if teacher_weight is not None:
            assert truth.teacher is not None
            total = total + teacher_weight * target.distillation_loss(logits, truth.teacher)
        extra = target.extra_loss(outputs, truth)
        return total if extra is None else total + extra

    def weigh(truth: Truth) -> Tensor | int:
        """With a teacher all crops count alike, since one without labels has a loss too."""
        return target.labelled_weight(truth.labels, class_weights) if teacher_weight is None else len(truth.labels)

    return Objective(loss, weigh)
