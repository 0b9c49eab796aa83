"""What a stage minimises."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright import kit
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Stage

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and class indices."""
_LEAST_SHARE = 1e-5
"""A class that is rarer, or absent, weighs no more than this."""


class Targets(NamedTuple):
    """Those of a Batch."""

    labels: Tensor
    teacher: Tensor | None = None


class Objective(NamedTuple):
    loss: Callable[[Tensor, Targets], Tensor]
    weigh: Callable[[Targets], Tensor | int]
    """What the loss is a mean over. Micro-batches and processes count by it."""


def default_objective(stage: Stage, class_pixels: np.ndarray, device: torch.device) -> Objective:
    """Cross-entropy and Dice. `class_pixels` counts the training pixels by class."""
    class_weights = None
    if stage.balance:
        shares = (class_pixels / class_pixels.sum()).clip(min=_LEAST_SHARE)
        class_weights = torch.tensor(shares**-stage.balance, dtype=torch.float32, device=device)
    terms = {"cross_entropy": (partial(kit.cross_entropy, ignore_index=IGNORE, weight=class_weights), 1.0)}
    if stage.dice:
        terms["dice"] = (partial(kit.dice_loss, ignore_index=IGNORE), stage.dice)
    weighted_sum = kit.WeightedLoss(**terms)

    def loss(logits: Tensor, targets: Targets) -> Tensor:
        return weighted_sum(logits, targets.labels)

    return Objective(loss, _count_labelled if class_weights is None else _summing(class_weights))


def custom_objective(custom: Loss) -> Objective:
    """A user's loss, which gets int64 class indices."""

    def loss(logits: Tensor, targets: Targets) -> Tensor:
        return custom(logits, targets.labels.long())

    return Objective(loss, _count_labelled)


def with_distillation(on_labels: Objective, teacher_weight: float) -> Objective:
    """Add the teacher's target. Every crop then counts alike, since one without labels has a target too."""

    def loss(logits: Tensor, targets: Targets) -> Tensor:
        assert targets.teacher is not None
        return on_labels.loss(logits, targets) + teacher_weight * distillation_loss(logits, targets.teacher)

    return Objective(loss, _count_crops)


def distillation_loss(logits: Tensor, teacher: Tensor) -> Tensor:
    """Cross-entropy against the teacher's probabilities out of 255, at their size, over the pixels that have any."""
    log_probabilities = F.avg_pool2d(logits.float(), 2, ceil_mode=True).log_softmax(1)
    shares = teacher.float()
    return -(shares * log_probabilities).sum() / shares.sum().clamp(min=1)


def _count_labelled(targets: Targets) -> Tensor:
    return (targets.labels != IGNORE).sum()


def _count_crops(targets: Targets) -> int:
    return len(targets.labels)


def _summing(class_weights: Tensor) -> Callable[[Targets], Tensor]:
    padded = torch.cat([class_weights, class_weights.new_zeros(1)])  # IGNORE picks the last.

    def weigh(targets: Targets) -> Tensor:
        return padded[targets.labels.long()].sum()

    return weigh
