"""What a model predicts: its output channels, the label maps and losses that train them, their decoding, and their scores.

Losses take batches, [batch, channels, ...]. Decoding takes one region of an image or a volume, [channels, ...],
as a tensor or a NumPy array. Only the losses import torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import cv2
import numpy as np

from maskwright.confusion import ConfusionCounts, Metrics, MultiLabelCounts
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.volume import Spacing
from maskwright.support.arrays import (
    Array,
    argmax,
    at_least,
    checked,
    chosen,
    copied,
    on_host,
    sigmoid,
    softmax,
    to_device,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor

LEVELS = 255
"""A distance map is uint8, where this is an instance's middle."""
_MAX_DISTANCE = 16.0
"""In pixels. A network cannot tell how much further an edge is."""
_MIDDLE = 0.75
"""Of an instance's largest distance from its edge. All beyond is level, so that a long instance has no dips along it."""
_EPSILON = 1e-12
_MAX_CONTEXT = 8.0
"""In nats. A head may be no surer than this, so that a detail network can still overrule it."""
_DISTANCE_WEIGHT = 4.0
_OUTSIDE_WEIGHT = 0.1
"""Of a pixel outside the instances, against one inside. Its distance matters only where it is taken for an instance's."""


def distance_map(numbers: np.ndarray, spacing: Spacing | None = None) -> np.ndarray:
    """Each instance rises from its edge to LEVELS, whatever its size. The border of the image is no edge."""
    from scipy import ndimage

    levels = np.zeros(numbers.shape, np.uint8)
    numbers = numbers.clip(min=0)
    places = np.searchsorted(np.union1d(numbers, 0), numbers)  # Colours are numbers of up to 16 million.
    for place, box in enumerate(ndimage.find_objects(places), 1):
        with_rim = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
        inside = places[with_rim] == place
        distances = _distances(inside, spacing)[inside].clip(max=_MAX_DISTANCE)
        levels[with_rim][inside] = np.round(LEVELS * (distances / (_MIDDLE * distances.max())).clip(max=1))
    return levels


def _distances(inside: np.ndarray, spacing: Spacing | None) -> np.ndarray:
    from scipy import ndimage

    if inside.all():
        return np.full(inside.shape, _MAX_DISTANCE)
    if spacing is None:
        return cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return ndimage.distance_transform_edt(inside, np.divide(spacing, min(spacing)))


class Truth(NamedTuple):
    """What a batch's outputs are compared with. The fields are those of a Batch."""

    labels: Tensor
    teacher: Tensor | None = None
    extra: Tensor | None = None


@dataclass(frozen=True)
class Target(ABC):
    """A kind of segmentation. The first channels are the logits of the classes, and any others are extra."""

    classes: Classes
    temperature: float = 1.0
    """It calibrates the probabilities, and plays no part in training."""
    has_extra_map: ClassVar[bool] = False
    """Whether it trains on a further map beside the labels."""
    has_instances: ClassVar[bool] = False
    """Whether objects that touch are told apart. Labels of such a target get object scores."""
    is_multi_label: ClassVar[bool] = False
    """Whether a pixel can have several classes. Masks and confidences then start with an axis of classes."""

    # Channels

    @property
    def outputs(self) -> dict[str, int]:
        """How many channels each output has, in their order, by its name in an ONNX file."""
        return {"logits": len(self.classes)}

    @property
    def channels(self) -> int:
        return sum(self.outputs.values())

    @property
    def class_axis(self) -> tuple[int, ...]:
        """What the shape of a mask or of its confidence starts with, before the image's own axes."""
        return ()

    def class_logits(self, outputs: Array, dim: int = 0) -> Array:
        """The outputs without the extra channels."""
        return (
            outputs if outputs.shape[dim] == len(self.classes) else outputs[*[slice(None)] * dim, : len(self.classes)]
        )

    # Training

    def extra_map(self, read_instances: Callable[[], np.ndarray], spacing: Spacing | None = None) -> np.ndarray | None:
        """uint8, in the shape of the labels. `read_instances` gives the number of each pixel's instance."""
        return None

    @abstractmethod
    def class_loss(self, logits: Tensor, labels: Tensor, class_weights: Tensor | None, dice_weight: float) -> Tensor:
        """The loss on the labels, unless the user gives another."""

    @abstractmethod
    def labelled_weight(self, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        """What `class_loss` is a mean over."""

    def for_own_loss(self, labels: Tensor) -> Tensor:
        """The labels as a user's loss gets them: int64, with IGNORE."""
        return labels.long()

    @abstractmethod
    def context(self, logits: Tensor, *, bounded: bool) -> Tensor:
        """A head's logits as a detail network takes them. They decode as before."""

    @abstractmethod
    def pseudo_labels(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probability of each pixel's likeliest label index, and that index."""

    def soft_labels(self, probabilities: Tensor) -> Tensor:
        """What a teacher hands on of one region: a channel for each entry of `Classes.by_class`."""
        return probabilities

    @abstractmethod
    def distillation_loss(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """The loss on a teacher's soft labels, which are out of 255, at half the size, and 0 where it has not answered."""

    def extra_loss(self, outputs: Tensor, truth: Truth) -> Tensor | None:
        """The loss on the extra channels, already weighted."""
        return None

    # Decoding

    @abstractmethod
    def probabilities(self, logits: Array) -> Array:
        """The activation: float32 [classes, ...]."""

    @abstractmethod
    def decode(self, logits: Array) -> Array:
        """The model's own mask, for `checked`. Unless `is_multi_label`, a pixel's logits may be scaled by any positive number."""

    @abstractmethod
    def decode_at(self, probabilities: Array, threshold: float) -> np.ndarray:
        """The mask under `--threshold`."""

    @abstractmethod
    def background(self, probabilities: Array) -> np.ndarray:
        """Each pixel's probability of being background, or of lacking each of the classes that overlap."""

    @abstractmethod
    def foreground(self, probabilities: Array) -> np.ndarray:
        """[layers, ...]: each pixel's probability of not being background, or of having each of the classes that overlap."""

    @abstractmethod
    def likeliest_other(self, probabilities: Array) -> np.ndarray:
        """Each pixel's class in a layer of `foreground`, if it is not background. Only for classes that have one."""

    @abstractmethod
    def confidence(self, probabilities: Array, mask: np.ndarray) -> np.ndarray:
        """The probability of what the mask says at each pixel."""

    def distances(self, outputs: Array) -> np.ndarray | None:
        """The uint8 distance map on which a watershed splits instances. Without one, they are connected components."""
        return None

    # Scores

    @abstractmethod
    def confusion_matrix(self) -> ConfusionCounts:
        """An empty one, which counts masks as `decode` gives them against labels."""

    @abstractmethod
    def count_pixels(self, mask: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Those of a mask, or the sums of their `weights`, in the entries of `Classes.by_class`."""

    @abstractmethod
    def leave_out(self, mask: np.ndarray, classes: Collection[int]) -> None:
        """Make the mask IGNORE wherever it speaks of these classes."""

    def labelled_by_class(self, metrics: Metrics) -> tuple[int, ...]:
        """The pixels at which each class is known to be there or not. Empty if those are the same for all."""
        return ()


class ClassTarget(Target):
    """Semantic segmentation: one class for each pixel, by a softmax. Labels and masks are int16 class indices."""

    def class_loss(self, logits: Tensor, labels: Tensor, class_weights: Tensor | None, dice_weight: float) -> Tensor:
        """Cross-entropy and Dice from one softmax. Taken apart, they are a quarter of a small network's step."""
        import torch

        crops, classes = logits.shape[:2]
        with torch.autocast(logits.device.type, enabled=False):
            logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
            log_p = logits.reshape(crops, classes, -1).log_softmax(1)
            labels = labels.reshape(crops, 1, -1)
            labelled, labels = _one_where_labelled(labels), labels.clamp(min=0).long()
            log_true = log_p.gather(1, labels)
            weights = labelled if class_weights is None else class_weights[labels] * labelled
            cross_entropy = -(log_true * weights).sum() / weights.sum().clamp(min=_EPSILON)
            if not dice_weight:
                return cross_entropy

            def by_class(values: Tensor) -> Tensor:
                """Each place in a crop has sums of its own, so that no addition waits for the one before."""
                return values.new_zeros(classes, labels.shape[2]).scatter_add(0, labels[:, 0], values[:, 0]).sum(1)

            overlap, true_area = by_class(log_true.exp() * labelled), by_class(labelled)
            predicted_area = (log_p.exp() * labelled).sum((0, 2))
            return cross_entropy + dice_weight * _dice_loss(overlap, predicted_area, true_area)

    def labelled_weight(self, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        import torch.nn.functional as F

        if class_weights is None:
            return (labels - IGNORE).count_nonzero()
        return F.pad(class_weights, (0, 1))[labels.long()].sum()  # IGNORE picks the added 0.

    def context(self, logits: Tensor, *, bounded: bool) -> Tensor:
        log_probabilities = logits.log_softmax(1)
        return log_probabilities.clamp(min=-_MAX_CONTEXT) if bounded else log_probabilities

    def pseudo_labels(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        confidence, indices = logits.softmax(1).max(1)
        return confidence, indices

    def distillation_loss(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """Cross-entropy, over the pixels for which the teacher has answered."""
        import torch.nn.functional as F

        log_probabilities = F.avg_pool2d(logits.float(), 2, ceil_mode=True).log_softmax(1)
        weights = teacher.float()
        return -(weights * log_probabilities).sum() / weights.sum().clamp(min=1)

    def probabilities(self, logits: Array) -> Array:
        return softmax(logits if self.temperature == 1 else logits / self.temperature)

    def decode(self, logits: Array) -> Array:
        return argmax(logits)

    def decode_at(self, probabilities: Array, threshold: float) -> np.ndarray:
        is_foreground = 1 - self.background(probabilities) >= threshold
        return np.where(is_foreground, self.likeliest_other(probabilities), np.int16(self.classes.background))

    def background(self, probabilities: Array) -> np.ndarray:
        return on_host(probabilities[self.classes.background])

    def foreground(self, probabilities: Array) -> np.ndarray:
        return 1 - self.background(probabilities)[None]

    def likeliest_other(self, probabilities: Array) -> np.ndarray:
        others = copied(probabilities)
        others[self.classes.background] = -1
        return checked(argmax(others))

    def confidence(self, probabilities: Array, mask: np.ndarray) -> np.ndarray:
        return chosen(probabilities, mask.clip(min=0))

    def confusion_matrix(self) -> ConfusionCounts:
        return ConfusionCounts(len(self.classes), ignore_index=IGNORE)

    def count_pixels(self, mask: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount((mask + 1).ravel(), None if weights is None else weights.ravel(), len(self.classes) + 1)[1:]

    def leave_out(self, mask: np.ndarray, classes: Collection[int]) -> None:
        mask[np.isin(mask, list(classes))] = IGNORE


class InstanceTarget(ClassTarget):
    """Instance segmentation: the classes, and a last channel with the logit of each instance's distance map."""

    has_extra_map = True
    has_instances = True

    @property
    def outputs(self) -> dict[str, int]:
        return super().outputs | {"depth_logits": 1}

    def extra_map(self, read_instances: Callable[[], np.ndarray], spacing: Spacing | None = None) -> np.ndarray | None:
        return distance_map(read_instances(), spacing)

    def extra_loss(self, outputs: Tensor, truth: Truth) -> Tensor | None:
        if truth.extra is None:  # A head on cached tokens learns only the classes.
            return None
        is_crowd = (truth.extra == 0) & (truth.labels != self.classes.background)  # Its distances are unknown.
        return _DISTANCE_WEIGHT * distance_loss(outputs[:, -1], truth.extra, truth.labels.masked_fill(is_crowd, IGNORE))

    def distances(self, outputs: Array) -> np.ndarray:
        return (LEVELS * sigmoid(on_host(outputs[-1]))).round().astype(np.uint8)


@dataclass(frozen=True)
class MultiLabelTarget(Target):
    """Multi-label segmentation: a sigmoid for each class. Labels number `classes.combinations`; masks are 0 or 1 by class."""

    thresholds: tuple[float, ...] | None = None
    """Of each class's probability. None is 0.5."""
    _tables: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)
    is_multi_label = True

    @property
    def class_axis(self) -> tuple[int, ...]:
        return (len(self.classes),)

    def _members(self, device: torch.device) -> Tensor:
        """float32 [classes, 1 + label indices], whose first column is for IGNORE."""
        if device not in self._tables:  # It is copied there once, since a CUDA graph cannot record that.
            table = np.roll(self.classes.membership, 1, 0).T.astype(np.float32, order="C")
            self._tables[device] = to_device(table, device)
        return self._tables[device]

    def multi_hot(self, labels: Tensor) -> Tensor:
        """float32 [batch, classes, ...], and 0 where there is no label."""
        members = self._members(labels.device).index_select(1, (labels - IGNORE).flatten().int())
        return members.view(-1, *labels.shape).transpose(0, 1)

    def _weights(self, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        """A pixel weighs as much as the rarest of its classes. The last of `class_weights` is for those with none."""
        import torch

        if class_weights is None:
            return _one_where_labelled(labels)
        rarest = (self._members(labels.device)[:, 2:] * class_weights[:-1, None]).amax(0)
        return torch.cat([class_weights[-1:], rarest, class_weights.new_zeros(1)])[labels.long()]

    def class_loss(self, logits: Tensor, labels: Tensor, class_weights: Tensor | None, dice_weight: float) -> Tensor:
        """The mean over the classes of binary cross-entropy and Dice."""
        import torch

        with torch.autocast(logits.device.type, enabled=False):
            logits = logits.to(torch.float32, memory_format=torch.contiguous_format).flatten(2)
            labels = labels.flatten(1)
            truth, weights = self.multi_hot(labels), self._weights(labels, class_weights)[:, None]
            total = (_binary_cross_entropy(logits, truth) * weights).sum() / len(self.classes)
            cross_entropy = total / weights.sum().clamp(min=_EPSILON)
            if not dice_weight:
                return cross_entropy
            probabilities = logits.sigmoid() * _one_where_labelled(labels)[:, None]
            sums = (probabilities * truth).sum((0, 2)), probabilities.sum((0, 2)), truth.sum((0, 2))
            return cross_entropy + dice_weight * _dice_loss(*sums)

    def labelled_weight(self, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        return self._weights(labels, class_weights).sum()

    def for_own_loss(self, labels: Tensor) -> Tensor:
        return self.multi_hot(labels).long().masked_fill((labels == IGNORE)[:, None], IGNORE)

    def context(self, logits: Tensor, *, bounded: bool) -> Tensor:
        return logits.clamp(-_MAX_CONTEXT, _MAX_CONTEXT) if bounded else logits

    def pseudo_labels(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Only a combination that the labels have can be one."""
        import torch
        import torch.nn.functional as F

        with torch.autocast(logits.device.type, enabled=False):
            best, indices = (logits.movedim(1, -1) @ self._members(logits.device)[:, 1:]).max(-1)
        return (best - F.softplus(logits).sum(1)).exp(), indices

    def soft_labels(self, probabilities: Tensor) -> Tensor:
        """The last channel is 1, and so tells "no class" from "no answer"."""
        import torch

        return torch.cat([probabilities, torch.ones_like(probabilities[:1])])

    def distillation_loss(self, logits: Tensor, teacher: Tensor) -> Tensor:
        import torch.nn.functional as F

        logits, weights = F.avg_pool2d(logits.float(), 2, ceil_mode=True), teacher[:, -1:].float()
        losses = _binary_cross_entropy(logits, teacher[:, :-1] / weights.clamp(min=1))
        return (losses * weights).sum() / len(self.classes) / weights.sum().clamp(min=1)

    def probabilities(self, logits: Array) -> Array:
        return sigmoid(logits if self.temperature == 1 else logits / self.temperature)

    def logits_of(self, probabilities: np.ndarray) -> np.ndarray:
        return self.temperature * np.log(probabilities / (1 - probabilities))

    def decode(self, logits: Array) -> Array:
        return at_least(logits, self.logits_of(np.array(self.thresholds or [0.5])))

    def decode_at(self, probabilities: Array, threshold: float) -> np.ndarray:
        return checked(at_least(probabilities, np.array([threshold])))

    def background(self, probabilities: Array) -> np.ndarray:
        return 1 - on_host(probabilities)

    def foreground(self, probabilities: Array) -> np.ndarray:
        return on_host(probabilities)

    def likeliest_other(self, probabilities: Array) -> np.ndarray:
        return np.zeros(probabilities.shape[1:], np.int16)

    def confidence(self, probabilities: Array, mask: np.ndarray) -> np.ndarray:
        probabilities = on_host(probabilities)
        return np.where(mask > 0, probabilities, 1 - probabilities)

    def confusion_matrix(self) -> ConfusionCounts:
        return MultiLabelCounts(len(self.classes), IGNORE, self.classes.masks)

    def count_pixels(self, mask: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """A pixel with no class has no weight of its own."""
        if weights is None:
            return np.append((mask > 0).sum((1, 2)), (mask.max(0) == 0).sum())
        return np.append((weights * (mask > 0)).sum((1, 2)), 0)

    def leave_out(self, mask: np.ndarray, classes: Collection[int]) -> None:
        mask[list(classes)] = IGNORE

    def labelled_by_class(self, metrics: Metrics) -> tuple[int, ...]:
        return tuple(metrics.counts.sum((1, 2)).tolist())


def distance_loss(logits: Tensor, distances: Tensor, labels: Tensor) -> Tensor:
    """The KL divergence from the true distance map, as if it held probabilities."""
    logits, levels = logits.float(), distances.float()
    truth, weights = levels / LEVELS, levels.clamp(_OUTSIDE_WEIGHT, 1) * _one_where_labelled(labels)
    entropy = -sum(side * (side + _EPSILON).log() for side in (truth, 1 - truth))
    return ((_binary_cross_entropy(logits, truth) - entropy) * weights).sum() / weights.sum().clamp(min=_EPSILON)


def _binary_cross_entropy(logits: Tensor, truth: Tensor) -> Tensor:
    """torch's own takes three times as long on a CPU."""
    size = logits.abs()
    return size / 2 - size.sigmoid().log() + logits * (0.5 - truth)


def _dice_loss(overlap: Tensor, predicted_area: Tensor, true_area: Tensor) -> Tensor:
    """From sums by class: the mean over those that the batch has."""
    dice = 2 * overlap / (predicted_area + true_area).clamp(min=_EPSILON)
    is_present = true_area > 0
    return ((1 - dice) * is_present).sum() / is_present.sum().clamp(min=1)


def _one_where_labelled(labels: Tensor) -> Tensor:
    """And 0 elsewhere, as float32. A comparison is several times as slow."""
    return (labels - IGNORE).clamp(max=1).float()


def target_for(
    classes: Classes, *, instances: bool = False, temperature: float = 1.0, thresholds: tuple[float, ...] | None = None
) -> Target:
    """The target of a model or of a set of labels. The two may differ: any model is scored as its labels ask."""
    if classes.overlap:
        return MultiLabelTarget(classes, temperature, thresholds)
    return (InstanceTarget if instances else ClassTarget)(classes, temperature)


def target_of(config: ModelConfig) -> Target:
    return target_for(
        config.classes,
        instances=config.model.objects,
        temperature=config.temperature or 1.0,
        thresholds=config.thresholds,
    )
