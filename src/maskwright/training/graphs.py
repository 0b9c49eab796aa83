"""Training steps as a CUDA graph. A small network's step is some hundred short kernels, and Python launches them too slowly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from maskwright import kit
from maskwright.models.backends import tuning_kernels
from maskwright.support.console import say
from maskwright.training.batch import Batch

_WARMUP_STEPS = 3
STEPS_BEFORE_REPLAY = _WARMUP_STEPS + 1
"""The last of them records the graph and checks it."""
_TOLERANCE = 0.1
"""Of the size of a step's update. Kernels that add in no fixed order stay far below it."""


class TunedSteps(kit.Steps):
    def train(self, *batches: Any, metric: Any = None) -> kit.StepResult:
        with tuning_kernels():
            return super().train(*batches, metric=metric)


def _layout(batch: Batch) -> object:
    return [(name, tensor.shape, tensor.dtype) for name, tensor in batch.tensors().items()]


class _Recording:
    """A whole step, with the optimizer's. A replay takes its batch and learning rates from tensors that stay in place."""

    def __init__(self, step: Callable[[Batch], kit.StepResult], optimizer: torch.optim.Optimizer, like: Batch) -> None:
        self.layout, self._groups = _layout(like), optimizer.param_groups
        self._batch = like.map(torch.zeros_like)
        self._lrs = [torch.zeros((), device=like.labels.device) for _ in self._groups]
        self._graph = torch.cuda.CUDAGraph()
        # A capture that fails would leave its own stream as the current one. The loader's thread pins memory meanwhile.
        outer = torch.cuda.stream(torch.cuda.current_stream())
        with self._capturable(), outer, torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._result = step(self._batch)

    @contextmanager
    def _capturable(self) -> Iterator[None]:
        """Only meanwhile, so that checkpoints stay as on any other device."""
        before = [{key: group[key] for key in ("lr", "capturable")} for group in self._groups]
        for group, lr in zip(self._groups, self._lrs, strict=True):
            group.update(lr=lr, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(self._groups, before, strict=True):
                group.update(settings)

    def replay(self, batch: Batch) -> kit.StepResult:
        """The next replay overwrites all of the result but its loss and weight."""
        for own, new in zip(self._batch.tensors().values(), batch.tensors().values(), strict=True):
            own.copy_(new)
        for group, lr in zip(self._groups, self._lrs, strict=True):
            lr.fill_(group["lr"])
        self._graph.replay()
        loss, weight = self._result.loss, self._result.weight
        assert loss is not None
        return replace(self._result, loss=loss.clone(), weight=weight.clone() if isinstance(weight, Tensor) else weight)


class GraphedSteps(TunedSteps):
    """After a few plain steps, one is recorded. It is replayed from then on, if a replay has done what a plain step does."""

    _recording: _Recording | None = None
    _plain_steps = 0

    def train(self, *batches: Any, metric: Any = None) -> kit.StepResult:
        batch, *more = batches
        if self._recording and not more:
            if _layout(batch) == self._recording.layout:
                self.step += 1
                return self._recording.replay(batch)
            self._recording, self._plain_steps = None, 0  # Bytes become floats once an image has pixels without data.
        if more or self._plain_steps > _WARMUP_STEPS:
            return super().train(*batches)
        self._plain_steps += 1
        return self._warm_up(batch) if self._plain_steps <= _WARMUP_STEPS else self._record(batch)

    def _warm_up(self, batch: Batch) -> kit.StepResult:
        """torch asks that the steps before a capture run on a side stream."""
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = super().train(batch)
        main.wait_stream(side)
        return result

    def _record(self, batch: Batch) -> kit.StepResult:
        """The step is taken plainly, undone, and replayed. In this order, the two need no memory at the same time."""
        assert self.optimizer is not None
        weights = [weight.detach() for weight in self.model.parameters() if weight.requires_grad]
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        changed = [*weights, *self.model.buffers(), *moments]
        before = [tensor.clone() for tensor in changed]
        result = super().train(batch)
        step, after = self.step, [tensor.clone() for tensor in changed]
        _restore(changed, before)
        try:
            recording = _Recording(super().train, self.optimizer, batch)
            recording.replay(batch)
            is_alike = _distance(weights, after) <= _TOLERANCE * _distance(before[: len(weights)], after)
            failure = "" if is_alike else "its replay gives other weights"
        except RuntimeError as error:
            failure = str(error).partition("\n")[0]
        self.step = step
        _restore(changed, after)
        if failure:
            say(f"The step cannot run as a CUDA graph ({failure}), so it runs kernel by kernel, which is slower.")
        else:
            self._recording = recording
        return result


def _restore(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _distance(these: list[Tensor], those: list[Tensor]) -> Tensor:
    return torch.stack([(one - other).norm() for one, other in zip(these, those, strict=False)]).norm()
