"""Segmentation losses.

Each takes logits [batch, classes, ...] in any float dtype and integer targets [batch, ...], and gives a float32
scalar (float64 for float64 logits). Ignored pixels have no effect, and a batch that is wholly ignored gives 0.
One channel is the logit of class 1 against class 0, and its targets may also be floats, or [batch, 1, ...].
A target in the shape of the logits is multi-label: 0 or 1 for each class, each with a sigmoid of its own.
None makes the host wait for the device, and each runs in deterministic mode.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.kit.arguments import (
    Ignore,
    has_class_axis,
    ignored_values,
    insist,
    is_among,
    is_on_host,
    require,
    whole_numbers,
    without_channel,
    wrong,
)
from maskwright.kit.batches import at_size_of, has_named_logits, main_tensor, with_background
from maskwright.kit.schedules import Schedule

_STRETCH = 512


def _flatten(logits: Tensor, target: Tensor, ignore_index: Ignore) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probabilities [batch, classes, pixels]; class ids and validity, both [batch, 1, pixels]."""
    target = target.reshape(len(target), 1, -1).long()
    valid = (target >= 0) & ~is_among(target, ignored_values(ignore_index))
    target = target * valid
    wide = torch.promote_types(logits.dtype, torch.float32)
    logits = with_background(logits).to(wide, memory_format=torch.contiguous_format)
    classes = logits.shape[1]
    if is_on_host(target) and target.numel() and target.max() >= classes:
        raise ValueError(
            f"target holds {int(target.max())}, but the classes are 0 to {classes - 1} and ignore_index is {ignore_index}"
        )
    return torch.where(valid, logits.reshape(*logits.shape[:2], -1), 0).log_softmax(1), target, valid


def _flatten_multi_label(logits: Tensor, target: Tensor, ignore_index: Ignore) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, whether the class is there, and validity, all [batch, classes, pixels]."""
    logits, target = (x.reshape(*x.shape[:2], -1) for x in (logits, target.long()))
    valid = (target >= 0) & ~is_among(target, ignored_values(ignore_index))
    insist((target <= 1) | ~valid, f"a multi-label target must hold 0, 1 or ignore_index, which is {ignore_index}")
    return (
        torch.where(valid, logits.to(torch.promote_types(logits.dtype, torch.float32)), 0),
        valid & (target == 1),
        valid,
    )


def _log_true(logits: Tensor, target: Tensor, ignore_index: Ignore, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """The log-probability of each label, and its weight in a mean."""
    logits, target = _checked(logits, target)
    classes = max(logits.shape[1], 2)
    if has_class_axis(target, logits):
        logits, true, valid = _flatten_multi_label(logits, target, ignore_index)
        log_true = F.logsigmoid(torch.where(true, logits, -logits))
        target = torch.arange(classes, device=logits.device)[:, None]
    else:
        log_p, target, valid = _flatten(logits, target, ignore_index)
        log_true = log_p.gather(1, target)
    if weight is None:
        return log_true, valid.to(log_true.dtype)
    require("weight", weight, Tensor, "a tensor with a number for each class")
    if weight.shape != (classes,):
        raise ValueError(f"weight has the shape {tuple(weight.shape)}; pass a number for each of {classes} classes")
    return log_true, weight.to(log_true)[target] * valid


def _checked(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Logits [batch, classes, ...], and whole numbers [batch, ...] or in the shape of those."""
    require("target", target, Tensor, "a tensor of class ids")
    if has_named_logits(logits):
        logits = at_size_of(main_tensor(logits), target)
    require("logits", logits, Tensor, "a tensor [batch, classes, ...], such as output['out']")
    if has_class_axis(target, logits):
        return logits, whole_numbers(target) if target.is_floating_point() else target
    target = without_channel(target, logits.ndim - 1)
    if logits.ndim < 2 or (logits.shape[0], *logits.shape[2:]) != target.shape:
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} do not fit a target of shape {tuple(target.shape)}; "
            "pass logits [batch, classes, ...] and then class ids [batch, ...] of the same size, "
            "or a multi-label target in the shape of the logits"
        )
    if target.is_floating_point() and logits.shape[1] > 1:
        raise TypeError(f"target has dtype {target.dtype}; pass integer class ids")
    return logits, whole_numbers(target) if target.is_floating_point() else target


def _weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    return (losses * weights).sum() / weights.sum().clamp(min=1e-12)


def _sum_by_class(values: Tensor, target: Tensor, classes: int) -> Tensor:
    # Scattering adds one value at a time, which float32 bears only over short stretches.
    values, target = (F.pad(x.flatten(), (0, -x.numel() % _STRETCH)).view(-1, _STRETCH) for x in (values, target))
    return values.new_zeros(len(values), classes).scatter_add(1, target, values).sum(0)


def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: Ignore = 255, weight: Tensor | None = None
) -> Tensor:
    """The mean over labelled pixels. With class weights [classes], their weighted mean, as in PyTorch.

    For one channel or a multi-label target, it is binary cross-entropy.
    """
    log_true, weights = _log_true(logits, target, ignore_index, weight)
    return _weighted_mean(-log_true, weights)


def focal_loss(
    logits: Tensor, target: Tensor, *, gamma: float = 2.0, ignore_index: Ignore = 255, weight: Tensor | None = None
) -> Tensor:
    """Cross-entropy scaled by (1 - p) ** gamma, so that easy pixels count less."""
    log_true, weights = _log_true(logits, target, ignore_index, weight)
    error = (-log_true.expm1()).clamp(min=1e-12)  # The power's gradient is infinite at 0 for gamma below 1.
    return _weighted_mean(-log_true * error**gamma, weights)


def dice_loss(logits: Tensor, target: Tensor, *, ignore_index: Ignore = 255, smooth: float = 0.0) -> Tensor:
    """One minus soft Dice over the whole batch, averaged over the classes that are in its truth."""
    logits, target = _checked(logits, target)
    if has_class_axis(target, logits):
        logits, true, valid = _flatten_multi_label(logits, target, ignore_index)
        p = logits.sigmoid() * valid
        overlap, area = (p * true).sum((0, 2)), true.sum((0, 2))
    else:
        log_p, target, valid = _flatten(logits, target, ignore_index)
        p = log_p.exp() * valid
        overlap = _sum_by_class(p.gather(1, target), target, p.shape[1])
        area = _sum_by_class(valid.long(), target, p.shape[1])
    dice = (2 * overlap + smooth) / (p.sum((0, 2)) + area + smooth).clamp(min=1e-12)
    return ((1 - dice) * (area > 0)).sum() / (area > 0).sum().clamp(min=1)


def lovasz_loss(logits: Tensor, target: Tensor, *, ignore_index: Ignore = 255) -> Tensor:
    """Lovász-softmax, a surrogate of IoU, over the whole batch and the classes that are in its truth."""
    logits, target = _checked(logits, target)
    if has_class_axis(target, logits):
        logits, true, valid = _flatten_multi_label(logits, target, ignore_index)
        p = logits.sigmoid()
    else:
        log_p, target, valid = _flatten(logits, target, ignore_index)
        p, true = log_p.exp(), (target == torch.arange(log_p.shape[1], device=log_p.device)[:, None]) & valid
    p, true, valid = (x.transpose(0, 1).flatten(1) for x in (p, true, valid))
    # An ignored pixel has no error, so it sorts behind every pixel that adds to the loss.
    errors, order = ((true.to(p.dtype) - p).abs() * valid).sort(dim=1, descending=True, stable=True)
    true = true.gather(1, order)
    area = true.sum(1, keepdim=True)
    jaccard = 1 - (area - true.cumsum(1)).to(p.dtype) / (area + (~true).cumsum(1)).clamp(min=1)
    rises = jaccard.diff(dim=1, prepend=torch.zeros_like(jaccard[:, :1]))
    present = area[:, 0] > 0
    return ((errors * rises).sum(1) * present).sum() / present.sum().clamp(min=1)


class WeightedLoss:
    """A sum of named losses, each with a fixed weight or one that follows a schedule.

    `WeightedLoss(ce=(cross_entropy, 1.0), dice=(dice_loss, ramp(...)))`. Schedules are read at `step`, which
    `Steps` keeps up to date; in a loop of your own, set it. `parts` holds the last unweighted values, detached.
    """

    def __init__(self, **terms: tuple[Callable[..., Tensor], float | Schedule]) -> None:
        if not terms:
            raise ValueError("give at least one term, such as ce=(cross_entropy, 1.0)")
        for name, term in terms.items():
            if not (isinstance(term, tuple | list) and len(term) == 2 and callable(term[0])):
                raise wrong(name, term, "a loss and its weight, such as (cross_entropy, 1.0)")
        self.terms = terms
        self.step = 0
        self.parts: dict[str, Tensor] = {}

    def __call__(self, output: Any, target: Any) -> Tensor:
        weighted = []
        for name, (loss, weight) in self.terms.items():
            value = loss(output, target)
            self.parts[name] = value.detach()
            weighted.append(value * (weight(self.step) if callable(weight) else weight))
        return sum(weighted[1:], weighted[0])

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.step = state["step"]
