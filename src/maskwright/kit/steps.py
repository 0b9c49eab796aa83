"""One step of training, validation or prediction."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maskwright.kit.batches import Unpack, main_output, map_tensors, to_device, unpack_batch
from maskwright.kit.losses import WeightedLoss

Precision = Literal["fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class StepResult:
    """What a step gives. Tensors are detached and stay on the device.

    `loss` is a mean over `weight` items of this process, ready for `meter.update(loss, weight)`.
    After several micro-batches, `output`, `target` and `ids` are the last one's.
    """

    output: Tensor
    target: Any = None
    ids: Any = None
    loss: Tensor | None = None
    weight: Tensor | int = 0
    gradient_norm: Tensor | None = None

    @property
    def prediction(self) -> Tensor:
        """Class ids, int64 [batch, ...]."""
        if self.output.shape[1] == 1:
            return (self.output[:, 0] > 0).long()
        return self.output.max(1).indices  # On the CPU, `max` is several times as fast as `argmax`.


class Steps:
    """Runs batches through a model that returns a tensor, or a dict with `out`.

    A batch is a tensor, `(inputs, target, ids)` or a start of that, or a dict or dataclass with names such as
    `image`, `mask` and `id`. For anything else pass `unpack`. `loss(output, target)` must be a mean over the
    items that `weigh(target)` counts: by default, the entries of an integer target that are neither negative
    nor `ignore_index`. That is taken from the loss if the loss shows it, and is else 255.
    With `whole_output`, the loss gets the model's whole dict, for auxiliary heads.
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
        ignore_index: int | None = None,
        weigh: Callable[[Any], Tensor | int] | None = None,
        unpack: Unpack = unpack_batch,
        whole_output: bool = False,
    ) -> None:
        if precision not in _DTYPES:
            raise ValueError(f"precision is {precision!r}; choose from {', '.join(_DTYPES)}")
        self.model = model
        self.loss = loss
        self.optimizer = optimizer
        self.device = torch.device(device or next((p.device for p in model.parameters()), "cpu"))
        self.precision = precision
        self.clip_norm = clip_norm
        self.ignore_index = _ignored_by(loss) if ignore_index is None else ignore_index
        self.step = 0
        self._weigh = weigh or self._count_labelled
        self._unpack = unpack
        self._whole_output = whole_output
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        inner = getattr(model, "_orig_mod", model)
        self._parallel = inner if isinstance(inner, DistributedDataParallel) else None

    def _count_labelled(self, target: Any) -> Tensor | int:
        if not isinstance(target, Tensor):
            return 1
        if target.is_floating_point():
            return target.numel()
        return ((target.long() != self.ignore_index) & (target >= 0)).sum()

    def _autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, _DTYPES[self.precision])

    def _prepare(self, batch: Any) -> tuple[Any, Any, Any]:
        inputs, target, ids = self._unpack(batch)
        return to_device(inputs, self.device), to_device(target, self.device), ids

    def _loss(self, output: Any, target: Any, weight: Tensor | int) -> Tensor:
        assert self.loss is not None
        if isinstance(self.loss, WeightedLoss):
            self.loss.step = self.step
        may_be_empty = isinstance(weight, Tensor) and not (weight.device.type == "cpu" and weight > 0)
        if may_be_empty:  # A caller's own mean over no pixels is NaN, and so is its gradient.
            output = map_tensors(output, lambda x: torch.where(torch.as_tensor(weight) > 0, x, x.detach()))
        loss = self.loss(output if self._whole_output else main_output(output), target)
        return torch.where(torch.as_tensor(weight) > 0, loss, 0) if may_be_empty else loss

    def train(self, *batches: Any, metric: Any = None) -> StepResult:
        """One optimizer step over one batch, or over several as if they were one. Every process must call.

        Each batch counts by its share of the labelled items of all batches and processes.
        `metric.update(prediction, target)` is called for each batch.
        """
        if self.loss is None or self.optimizer is None or not batches:
            raise ValueError("train needs a loss, an optimizer and at least one batch")
        if not self.model.training or not self._unwrapped().training:
            self.model.train()
        parts = [self._prepare(batch) for batch in batches]
        weights = [self._weigh(target) for _, target, _ in parts]
        own = sum(weights)
        everyone = self._mean_over_processes(own)
        self.optimizer.zero_grad(set_to_none=True)
        total: Any = 0
        for index, ((inputs, target, _), weight) in enumerate(zip(parts, weights, strict=True)):
            more = index < len(parts) - 1
            with self._parallel.no_sync() if self._parallel is not None and more else nullcontext():
                with self._autocast():
                    output = self.model(inputs)
                    loss = self._loss(output, target, weight)
                self._scaler.scale(loss * _share(weight, everyone)).backward()
            total = total + loss.detach() * _share(weight, own)
            output = main_output(output).detach()
            if metric is not None:
                metric.update(StepResult(output).prediction, target)
        norm = self._apply_gradients(self.optimizer)
        return StepResult(output, target, parts[-1][2], total, own, norm)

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
        """The loss, if there is one, and `metric.update(prediction, target)`. No other process is waited for."""
        inputs, target, ids = self._prepare(batch)
        weight = self._weigh(target)
        with self._autocast():
            output = self._infer(inputs)
            loss = None if self.loss is None else self._loss(output, target, weight)
        result = StepResult(main_output(output), target, ids, loss, weight)
        if metric is not None:
            metric.update(result.prediction, target)
        return result

    @torch.no_grad()
    def predict(self, batch: Any) -> StepResult:
        """The model's output, with the batch's target and ids beside it. No other process is waited for."""
        inputs, target, ids = self._unpack(batch)
        with self._autocast():
            return StepResult(main_output(self._infer(to_device(inputs, self.device))), target, ids)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = state["step"]
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _ignored_by(loss: Any) -> int:
    if isinstance(loss, WeightedLoss):
        return _ignored_by(next(iter(loss.terms.values()))[0])
    if loss is nn.functional.cross_entropy:
        return -100
    found = getattr(loss, "keywords", {}).get("ignore_index", getattr(loss, "ignore_index", 255))
    return -100 if found is None else int(found)


def _share(part: Any, whole: Any) -> Any:
    if isinstance(whole, Tensor):
        return part / whole.clamp(min=1e-12) if whole.is_floating_point() else part / whole.clamp(min=1)
    return part / whole if whole else 0.0
