"""What a stage minimises."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.objects.depths import LEVELS
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Stage

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and class indices."""
_LEAST_SHARE = 1e-5
"""A class that is rarer, or absent, weighs no more than this."""
_NOTHING = 1e-12
_DEPTH_WEIGHT = 4.0
_OUTSIDE_WEIGHT = 0.1
"""Of a pixel outside the objects, against one inside. Its depth matters only where it is taken for an object's."""


class Targets(NamedTuple):
    """Those of a Batch."""

    labels: Tensor
    teacher: Tensor | None = None
    depths: Tensor | None = None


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

    def loss(logits: Tensor, targets: Targets) -> Tensor:
        return cross_entropy_and_dice(logits, targets.labels, class_weights, stage.dice)

    return Objective(loss, _count_labelled if class_weights is None else _summing(class_weights))


def cross_entropy_and_dice(logits: Tensor, labels: Tensor, class_weights: Tensor | None, dice_weight: float) -> Tensor:
    """The kit's two losses from one softmax. For a small network, the loss is otherwise a quarter of the step."""
    crops, classes = logits.shape[:2]
    with torch.autocast(logits.device.type, enabled=False):
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
        log_p = logits.reshape(crops, classes, -1).log_softmax(1)
        labels = labels.reshape(crops, 1, -1).long()
        labelled = (labels != IGNORE).float()
        labels = labels.clamp(min=0)
        log_true = log_p.gather(1, labels)
        shares = labelled if class_weights is None else class_weights[labels] * labelled
        cross_entropy = -(log_true * shares).sum() / shares.sum().clamp(min=_NOTHING)
        if not dice_weight:
            return cross_entropy

        def by_class(values: Tensor) -> Tensor:
            return values.new_zeros(crops, classes).scatter_add(1, labels[:, 0], values[:, 0]).sum(0)

        overlap, true_area = by_class(log_true.exp() * labelled), by_class(labelled)
        predicted_area = (log_p.exp() * labelled).sum((0, 2))
        dice = 2 * overlap / (predicted_area + true_area).clamp(min=_NOTHING)
        is_present = true_area > 0
        return cross_entropy + dice_weight * ((1 - dice) * is_present).sum() / is_present.sum().clamp(min=1)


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


def with_depths(on_classes: Objective) -> Objective:
    """Where a batch has depths, they are the target of the last channel."""

    def loss(outputs: Tensor, targets: Targets) -> Tensor:
        if targets.depths is None:
            return on_classes.loss(outputs, targets)
        on_depths = depth_loss(outputs[:, -1], targets.depths, targets.labels)
        return on_classes.loss(outputs[:, :-1], targets) + _DEPTH_WEIGHT * on_depths

    return Objective(loss, on_classes.weigh)


def depth_loss(logits: Tensor, depths: Tensor, labels: Tensor) -> Tensor:
    """The divergence from the true depths, as if they were probabilities."""
    truth = depths.float() / LEVELS
    weights = torch.where(depths > 0, 1.0, _OUTSIDE_WEIGHT) * (labels != IGNORE)
    entropy = torch.special.entr(truth) + torch.special.entr(1 - truth)
    divergence = F.binary_cross_entropy_with_logits(logits.float(), truth, reduction="none") - entropy
    return (divergence * weights).sum() / weights.sum().clamp(min=_NOTHING)


def _count_labelled(targets: Targets) -> Tensor:
    return (targets.labels != IGNORE).sum()


def _count_crops(targets: Targets) -> int:
    return len(targets.labels)


def _summing(class_weights: Tensor) -> Callable[[Targets], Tensor]:
    padded = torch.cat([class_weights, class_weights.new_zeros(1)])  # IGNORE picks the last.

    def weigh(targets: Targets) -> Tensor:
        return padded[targets.labels.long()].sum()

    return weigh
