"""Segmentation losses.

Each takes logits [batch, classes, ...] in any float dtype and integer targets [batch, ...], and gives a float32
scalar (float64 for float64 logits). Ignored pixels have no effect, and a batch that is wholly ignored gives 0.
None makes the host wait for the device, and each runs in deterministic mode.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.kit.schedules import Schedule

_STRETCH = 512


def _flatten(logits: Tensor, target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probabilities [batch, classes, pixels]; class ids and validity, both [batch, 1, pixels]."""
    if logits.ndim < 2 or (logits.shape[0], *logits.shape[2:]) != target.shape:
        raise ValueError(f"logits of shape {tuple(logits.shape)} do not fit a target of shape {tuple(target.shape)}")
    if logits.shape[1] < 2:
        raise ValueError("logits need a channel for each class, so two for an object and its background")
    if target.is_floating_point():
        raise TypeError(f"target has dtype {target.dtype}; pass integer class ids")
    target = target.reshape(len(target), 1, -1).long()
    valid = target >= 0 if ignore_index is None else (target >= 0) & (target != ignore_index)
    wide = torch.promote_types(logits.dtype, torch.float32)
    logits = logits.to(wide, memory_format=torch.contiguous_format).reshape(*logits.shape[:2], -1)
    return torch.where(valid, logits, 0).log_softmax(1), target * valid, valid


def _weighted_mean(losses: Tensor, target: Tensor, valid: Tensor, weight: Tensor | None) -> Tensor:
    shares = valid.to(losses.dtype) if weight is None else weight.to(losses)[target] * valid
    return (losses * shares).sum() / shares.sum().clamp(min=1e-12)


def _sum_by_class(values: Tensor, target: Tensor, classes: int) -> Tensor:
    # Scattering adds one value at a time, which float32 bears only over short stretches.
    values, target = (F.pad(x.flatten(), (0, -x.numel() % _STRETCH)).view(-1, _STRETCH) for x in (values, target))
    return values.new_zeros(len(values), classes).scatter_add(1, target, values).sum(0)


def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int | None = 255, weight: Tensor | None = None
) -> Tensor:
    """The mean over labelled pixels. With class weights [classes], their weighted mean, as in PyTorch."""
    log_p, target, valid = _flatten(logits, target, ignore_index)
    return _weighted_mean(-log_p.gather(1, target), target, valid, weight)


def focal_loss(
    logits: Tensor, target: Tensor, *, gamma: float = 2.0, ignore_index: int | None = 255, weight: Tensor | None = None
) -> Tensor:
    """Cross-entropy scaled by (1 - p) ** gamma, so that easy pixels count less."""
    log_p, target, valid = _flatten(logits, target, ignore_index)
    log_true = log_p.gather(1, target)
    doubt = (-log_true.expm1()).clamp(min=1e-12)  # The power's gradient is infinite at 0 for gamma below 1.
    return _weighted_mean(-log_true * doubt**gamma, target, valid, weight)


def dice_loss(logits: Tensor, target: Tensor, *, ignore_index: int | None = 255, smooth: float = 0.0) -> Tensor:
    """One minus soft Dice over the whole batch, averaged over the classes that are in its truth."""
    log_p, target, valid = _flatten(logits, target, ignore_index)
    p = log_p.exp() * valid
    classes = p.shape[1]
    overlap = _sum_by_class(p.gather(1, target), target, classes)
    area = _sum_by_class(valid.long(), target, classes)
    dice = (2 * overlap + smooth) / (p.sum((0, 2)) + area + smooth).clamp(min=1e-12)
    return ((1 - dice) * (area > 0)).sum() / (area > 0).sum().clamp(min=1)


def lovasz_loss(logits: Tensor, target: Tensor, *, ignore_index: int | None = 255) -> Tensor:
    """Lovász-softmax, a surrogate of IoU, over the whole batch and the classes that are in its truth."""
    log_p, target, valid = _flatten(logits, target, ignore_index)
    p = log_p.exp().transpose(0, 1).flatten(1)
    valid = valid.reshape(1, -1)
    true = (target.reshape(1, -1) == torch.arange(len(p), device=p.device)[:, None]) & valid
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
