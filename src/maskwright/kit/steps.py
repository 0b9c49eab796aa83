"""One step of training, validation or prediction."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright.confusion import as_stated
from maskwright.kit.activations import Activation, as_logits, ends_in_sigmoid
from maskwright.kit.arguments import (
    Ignore,
    device_of,
    has_class_axis,
    ignored_values,
    is_among,
    require_function,
    require_module,
    require_optimizer,
    wrong,
)
from maskwright.kit.batches import (
    Unpack,
    at_size_of,
    has_named_logits,
    main_output,
    main_tensor,
    map_tensors,
    to_device,
    unpack_batch,
)
from maskwright.kit.devices import Precision, autocast, check_precision
from maskwright.kit.losses import WeightedLoss, cross_entropy, dice_loss, focal_loss, lovasz_loss
from maskwright.kit.metrics import ConfusionMatrix, PerImageIoU

_WANTED = "a function of prediction and target, an object with update(prediction, target), or a list or dict of these"
_OUR_LOSSES = (cross_entropy, dice_loss, focal_loss, lovasz_loss)
_BINARY_LOSSES = (nn.functional.binary_cross_entropy, nn.functional.binary_cross_entropy_with_logits)
_USUAL_IGNORED = 255
_TORCHS_IGNORED = -100


def named_metrics(metric: Any) -> dict[str, Any]:
    """In a list, each has the name of its function or class, and a second of that name gets its place added."""
    if metric is None:
        return {}
    if isinstance(metric, dict) and type(metric).update in (dict.update, OrderedDict.update):
        named = dict(metric)
    else:
        named = {}
        for place, one in enumerate(metric if isinstance(metric, list | tuple) else [metric]):
            name = getattr(getattr(one, "func", one), "__name__", type(one).__name__)
            named[f"{name}_{place}" if name in named else name] = one
    for one in named.values():
        if isinstance(one, type) or not (callable(one) or hasattr(one, "update")):
            raise wrong("metric", one, _WANTED)
    return named


def apply_metrics(metrics: dict[str, Any], result: "StepResult", ignored: tuple[int, ...]) -> dict[str, Any]:
    """Gives what the plain functions return. The kit's own metrics take over the `ignored` values that are no class."""
    prediction, target = result.prediction, result.target
    if target is None:
        raise ValueError("a metric needs a target, and the batch has none; pass (inputs, target)")
    values = {}
    for name, metric in metrics.items():
        if isinstance(metric, ConfusionMatrix | PerImageIoU):
            if bool(metric.multi_label) != result._multi_label:
                form = "is multi-label" if result._multi_label else "holds class ids"
                raise ValueError(
                    f"the prediction {form}; give {type(metric).__name__} multi_label={result._multi_label}"
                )
            metric._may_be_masks = False
            metric._also_ignore(ignored)
        if hasattr(metric, "update"):
            metric.update(prediction, target)
        else:
            values[name] = metric(prediction, target)
    return values


@dataclass(frozen=True)
class StepResult:
    """What a step gives. Tensors are detached and stay on the device.

    `loss` is a mean over `weight` items of this process, ready for `meter.update(loss, weight)`.
    `metrics` has what each plain function among the metrics returned, by its name.
    After several micro-batches, `output`, `target`, `ids` and `metrics` are the last one's.
    """

    output: Tensor
    target: Any = None
    ids: Any = None
    loss: Tensor | None = None
    weight: Tensor | int = 0
    gradient_norm: Tensor | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    _activation: Activation = field(default_factory=lambda: Activation(True), repr=False, compare=False)
    _multi_label: bool | None = field(default=False, repr=False, compare=False)

    @property
    def prediction(self) -> Tensor:
        """Class ids, int64 [batch, ...]. For multi-label targets, 0 or 1 for each class: [batch, classes, ...]."""
        if self._multi_label is None:
            raise ValueError(
                "the targets have the shape of the output, and the loss does not show why; "
                "give Steps multi_label=True if classes may overlap, and multi_label=False if they are one-hot"
            )
        if self._multi_label:
            return (self.output > self._activation.threshold(self.output)).long()
        if main_tensor(self.output).shape[1] == 1:
            return (self.output[:, 0] > self._activation.threshold(self.output)).long()
        return self.output.max(1).indices  # On the CPU, `max` is several times as fast as `argmax`.


class Steps:
    """Runs batches through a model that returns a tensor, a dict with `out`, or anything with `logits`.

    `logits` are resized to the target, or else to the input. With `whole_output`, the loss gets all that the model
    returned, for auxiliary heads.

    A batch is a tensor, `(inputs, target, ids)` or a start of that, or a dict or dataclass with names such as
    `image`, `mask` and `id`, or `pixel_values` and `labels`. For anything else, `unpack(batch)` returns those three.
    Batches are moved to the model's device. `loss(output, target)` must be a mean over the items that
    `weigh(target)` counts: by default, the entries of a mask that are neither negative nor ignored. With class
    weights, `weigh` must sum the targets' weights.

    `precision` is `fp32`, `bf16` or `fp16`, which gets a gradient scaler. `step` counts the optimizer steps.

    `ignore_index` is a value or several. It holds for the kit's losses and metrics, and for any loss that shows an
    `ignore_index`. Without it, the loss's own is taken, or else 255.

    `from_logits` is False for a model that ends in a sigmoid or a softmax. By default, it is inferred from `BCELoss`, a
    `Sequential` that ends in `Sigmoid`, or else the output's range. If that stays within 0 to 1, asking for a binary or
    multi-label prediction raises.

    `multi_label` is True if each class has its own sigmoid. By default, it is inferred from the targets' shape with a
    multi-label metric or a known loss: the kit's, torch's binary ones, smp's `multilabel` or MONAI's `sigmoid=True`.
    Pass it with any other loss, or to predict before any target was seen.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        device: str | torch.device | None = None,
        precision: Precision = "fp32",
        clip_norm: float | None = None,
        ignore_index: Ignore = None,
        weigh: Callable[[Any], Tensor | int] | None = None,
        unpack: Unpack = unpack_batch,
        whole_output: bool = False,
        from_logits: bool | None = None,
        multi_label: bool | None = None,
    ) -> None:
        require_module("model", model)
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise wrong("loss", loss, "a function of output and target, such as cross_entropy or CrossEntropyLoss()")
        if optimizer is not None:
            require_optimizer(optimizer)
        require_function("weigh", weigh, "a function of the target")
        require_function("unpack", unpack, "a function from a batch to (inputs, target, ids)")
        check_precision(precision)
        self.model = model
        self.loss = loss
        self.optimizer = optimizer
        self.device = device_of(model, device)
        self.precision = precision
        self.clip_norm = clip_norm
        self._stated = ignored_values(ignore_index)
        self._ignored_by_loss = _ignored_by(loss)
        assumed = (_USUAL_IGNORED,) if self._ignored_by_loss is None else self._ignored_by_loss
        self.ignore_index = as_stated(self._stated or assumed)
        self.step = 0
        self._weigh = weigh or self._count_labelled
        self._unpack = unpack
        self._whole_output = whole_output
        if from_logits is None:
            from_logits = False if ends_in_sigmoid(model) else _takes_logits(loss)
        self._activation = Activation(from_logits)
        self.multi_label = multi_label
        self._last_multi_label: bool | None = bool(multi_label)
        """What the last target showed, for batches without one."""
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        inner = getattr(model, "_orig_mod", model)
        self._parallel = inner if isinstance(inner, DistributedDataParallel) else None

    def _is_mask(self, target: Any) -> bool:
        """Floats are labels only to the kit's losses and to smp's multi-label ones. To another they may be any quantity."""
        takes_floats = _is_ours(self.loss) or getattr(self.loss, "mode", None) == "multilabel"
        return isinstance(target, Tensor) and (takes_floats or not target.is_floating_point())

    def _count_labelled(self, target: Any) -> Tensor | int:
        if not self._is_mask(target):
            return target.numel() if isinstance(target, Tensor) else 1
        ignored = (*ignored_values(self.ignore_index), *(self._ignored_by_loss or ()))
        return (~is_among(target.long(), ignored) & (target >= 0)).sum()

    def _prepare(self, batch: Any) -> tuple[Any, Any, Any]:
        inputs, target, ids = self._unpack(batch)
        return to_device(inputs, self.device), to_device(target, self.device), ids

    def _for_loss(self, target: Any) -> Any:
        """With each ignored value as one that the loss knows to ignore."""
        known = self._ignored_by_loss
        is_ours = _is_ours(self.loss)
        if not self._stated or not self._is_mask(target) or not (is_ours or known):
            return target
        target = target if target.is_floating_point() else target.long()
        marker = known[0] if known and not is_ours else _TORCHS_IGNORED  # Ours ignore any negative value.
        return target.masked_fill(is_among(target, self._stated), marker)

    def _loss(self, whole: Any, logits: Tensor, target: Any, weight: Tensor | int) -> Tensor:
        assert self.loss is not None
        if target is None and _is_ours(self.loss):
            raise ValueError("the loss needs a target, and the batch has none; pass (inputs, target), or use predict")
        if isinstance(self.loss, WeightedLoss):
            self.loss.step = self.step
        output = whole if self._whole_output else logits
        if self._activation.from_logits is False and _is_ours(self.loss):
            output = as_logits(logits, has_class_axis(target, logits))
        may_be_empty = isinstance(weight, Tensor) and not (weight.device.type == "cpu" and weight > 0)
        if may_be_empty:  # A caller's own mean over no pixels is NaN, and so is its gradient.
            output = map_tensors(output, lambda x: torch.where(torch.as_tensor(weight) > 0, x, x.detach()))
        loss = self.loss(output, self._for_loss(target))
        if not isinstance(loss, Tensor):
            raise wrong("what the loss returned", loss, "a loss that returns one tensor")
        return torch.where(torch.as_tensor(weight) > 0, loss, 0) if may_be_empty else loss

    def _scored(self, result: StepResult, metrics: dict[str, Any]) -> StepResult:
        if result.target is not None:
            self._last_multi_label = self._is_multi_label(result.output, result.target, metrics)
        result = replace(result, _activation=self._activation, _multi_label=self._last_multi_label)
        return replace(result, metrics=apply_metrics(metrics, result, self._stated)) if metrics else result

    def _is_multi_label(self, output: Any, target: Any, metrics: dict[str, Any]) -> bool | None:
        """None if the target may as well be one-hot."""
        if (
            self.multi_label
            and isinstance(target, Tensor)
            and isinstance(output, Tensor)
            and target.shape != output.shape
        ):
            raise ValueError(
                f"the output has the shape {tuple(output.shape)} and the target {tuple(target.shape)}; "
                "with multi_label=True both are [batch, classes, ...]. For class ids, leave that out"
            )
        if self.multi_label is not None:
            return self.multi_label
        if not has_class_axis(target, output):
            return False
        # torchmetrics' multi-label metrics have `num_labels`.
        if any(getattr(one, "multi_label", None) or getattr(one, "num_labels", None) for one in metrics.values()):
            return _has_sigmoids(self.loss) is not False
        return self._last_multi_label or _has_sigmoids(self.loss)

    def train(self, *batches: Any, metric: Any = None) -> StepResult:
        """One optimizer step over one batch, or over several as if they were one. Every process must call.

        Each batch counts by its fraction of the labelled items of all batches and processes.
        `metric` is as in `validate`, and gets each batch.
        """
        if self.loss is None or self.optimizer is None or not batches:
            raise ValueError("train needs a loss, an optimizer and at least one batch")
        metrics = named_metrics(metric)
        if not self.model.training or not self._unwrapped().training:
            self.model.train()
        parts = [self._prepare(batch) for batch in batches]
        weights = [self._weigh(target) for _, target, _ in parts]
        own = sum(weights)
        everyone = self._mean_over_processes(own)
        self.optimizer.zero_grad(set_to_none=True)
        total: Any = 0
        for index, ((inputs, target, ids), weight) in enumerate(zip(parts, weights, strict=True)):
            more = index < len(parts) - 1
            with self._parallel.no_sync() if self._parallel is not None and more else nullcontext():
                with autocast(self.device, self.precision):
                    output = self.model(inputs)
                    logits = main_tensor(_logits(output, target, inputs))
                    loss = self._loss(output, logits, target, weight)
                self._scaler.scale(loss * _share(weight, everyone)).backward()
            total = total + loss.detach() * _share(weight, own)
            result = self._scored(StepResult(logits.detach(), target, ids), metrics)
        norm = self._apply_gradients(self.optimizer)
        return replace(result, loss=total, weight=own, gradient_norm=norm)

    def _mean_over_processes(self, weight: Any) -> Any:
        if self._parallel is None:
            return weight
        total = weight.clone() if isinstance(weight, Tensor) else torch.full((), weight, device=self.device)
        dist.all_reduce(total, group=self._parallel.process_group)
        return total / dist.get_world_size(self._parallel.process_group)

    def _apply_gradients(self, optimizer: torch.optim.Optimizer) -> Tensor | None:
        norm = None
        if self.clip_norm is not None:
            self._scaler.unscale_(optimizer)
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            norm = nn.utils.clip_grad_norm_(parameters, self.clip_norm)
        self._scaler.step(optimizer)
        self._scaler.update()
        self.step += 1
        if self._parallel is not None:
            self._share_statistics(self._parallel)
        return norm

    @staticmethod
    def _share_statistics(parallel: DistributedDataParallel) -> None:
        """Give every process the first one's BatchNorm statistics, so that all score and save the same model."""
        buffers = [buffer for buffer in parallel.module.buffers() if buffer.is_floating_point()]
        if buffers:
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            dist.broadcast(flat, group_src=0, group=parallel.process_group)
            for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(part.view(buffer.shape))

    def _unwrapped(self) -> nn.Module:
        """Outside training, the parallel wrapper would wait for processes that have no batch left."""
        return self.model if self._parallel is None else self._parallel.module

    def _infer(self, inputs: Any) -> Any:
        self.model.eval()
        return self._unwrapped()(inputs)

    @torch.no_grad()
    def validate(self, batch: Any, *, metric: Any = None) -> StepResult:
        """The loss, if there is one, and the metrics. No other process is waited for.

        `metric` is a function of prediction and target, an object with such an `update`, or a list or dict of these.
        Both are class ids. What the functions return is in the result's `metrics`.
        """
        metrics = named_metrics(metric)
        inputs, target, ids = self._prepare(batch)
        weight = self._weigh(target)
        with autocast(self.device, self.precision):
            output = self._infer(inputs)
            logits = _logits(output, target, inputs)
            loss = None if self.loss is None else self._loss(output, logits, target, weight)
        return self._scored(StepResult(logits, target, ids, loss, weight), metrics)

    @torch.no_grad()
    def predict(self, batch: Any) -> StepResult:
        """The model's output, with the batch's target and ids beside it. No other process is waited for."""
        inputs, target, ids = self._unpack(batch)
        with autocast(self.device, self.precision):
            output = _logits(self._infer(to_device(inputs, self.device)), target, inputs)
        return self._scored(StepResult(output, target, ids), {})

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "scaler": self._scaler.state_dict(), "multi_label": self._last_multi_label}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = state["step"]
        if self.multi_label is None:
            self._last_multi_label = state.get("multi_label", False)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _logits(output: Any, target: Any, inputs: Any) -> Any:
    if has_named_logits(output):
        return at_size_of(main_tensor(output), target, inputs)
    return main_output(output)


def _is_ours(loss: Any) -> bool:
    if isinstance(loss, WeightedLoss):
        return all(_is_ours(term) for term, _ in loss.terms.values())
    return (loss.func if isinstance(loss, partial) else loss) in _OUR_LOSSES


def _first_answer(ask: Callable[[Any], bool | None], loss: WeightedLoss) -> bool | None:
    answers = (ask(term) for term, _ in loss.terms.values())
    return next((answer for answer in answers if answer is not None), None)


def _has_sigmoids(loss: Any) -> bool | None:
    """Whether it takes a target with an axis of classes as multi-label, and not as one-hot. None if it does not show it."""
    if isinstance(loss, WeightedLoss):
        return _first_answer(_has_sigmoids, loss)
    loss = loss.func if isinstance(loss, partial) else loss
    if _is_ours(loss) or isinstance(loss, nn.BCELoss | nn.BCEWithLogitsLoss) or loss in _BINARY_LOSSES:
        return True
    if isinstance(loss, nn.CrossEntropyLoss) or loss is nn.functional.cross_entropy:
        return False
    dice = getattr(loss, "dice", loss)  # MONAI's DiceCELoss holds its DiceLoss.
    if getattr(loss, "mode", None) == "multilabel" or getattr(dice, "sigmoid", None) is True:
        return True
    return False if getattr(dice, "softmax", None) is True else None


def _takes_logits(loss: Any) -> bool | None:
    """None if the loss does not show it."""
    if _is_ours(loss):
        return True
    if isinstance(loss, WeightedLoss):
        return _first_answer(_takes_logits, loss)
    loss = loss.func if isinstance(loss, partial) else loss
    if isinstance(loss, nn.BCELoss) or loss is nn.functional.binary_cross_entropy:
        return False
    if isinstance(loss, nn.BCEWithLogitsLoss) or loss is nn.functional.binary_cross_entropy_with_logits:
        return True
    stated = getattr(loss, "from_logits", None)  # As segmentation-models-pytorch's do.
    if getattr(getattr(loss, "dice", loss), "sigmoid", None) is True:  # MONAI's.
        return True
    return stated if isinstance(stated, bool) else None


def _ignored_by(loss: Any) -> tuple[int, ...] | None:
    """None if the loss does not show it. Of several terms, the first speaks for all."""
    if isinstance(loss, WeightedLoss):
        return _ignored_by(next(iter(loss.terms.values()))[0])
    if isinstance(loss, partial):
        is_bound = "ignore_index" in loss.keywords
        return ignored_values(loss.keywords["ignore_index"]) if is_bound else _ignored_by(loss.func)
    if loss is nn.functional.cross_entropy:
        return (_TORCHS_IGNORED,)
    if loss in _OUR_LOSSES:
        return (_USUAL_IGNORED,)
    return ignored_values(loss.ignore_index) if hasattr(loss, "ignore_index") else None


def _share(part: Any, whole: Any) -> Any:
    if isinstance(whole, Tensor):
        return part / whole.clamp(min=1e-12) if whole.is_floating_point() else part / whole.clamp(min=1)
    return part / whole if whole else 0.0
