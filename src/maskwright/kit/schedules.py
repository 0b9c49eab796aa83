"""Schedules as plain functions of the step, counted from 0, and rules that watch a score."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch.optim import Optimizer

from maskwright.kit.arguments import require_optimizer, wrong
from maskwright.support.console import say

Schedule = Callable[[int], float]
Mode = Literal["max", "min"]


def _progress(steps: int) -> Schedule:
    if steps < 1:
        raise ValueError(f"steps is {steps}; it must be at least 1")
    return lambda step: min(max(step / steps, 0.0), 1.0)


def cosine(start: float, steps: int, *, end: float = 0.0) -> Schedule:
    """Half a cosine from `start` at step 0 to `end` at `steps`, and `end` from there on."""
    done = _progress(steps)
    return lambda step: end + (start - end) * (1 + math.cos(math.pi * done(step))) / 2


def polynomial(start: float, steps: int, *, power: float = 0.9, end: float = 0.0) -> Schedule:
    """`end + (start - end) * (1 - step / steps) ** power`, and `end` from `steps` on."""
    done = _progress(steps)
    return lambda step: end + (start - end) * (1 - done(step)) ** power


def warmup(schedule: Schedule | float, steps: int) -> Schedule:
    """`schedule`, scaled by `(step + 1) / steps` during the first `steps`. No step has a rate of 0."""

    def value(step: int) -> float:
        full = schedule(step) if callable(schedule) else schedule
        return full * (step + 1) / steps if step < steps else full

    return value


def ramp(start: float, slope: float, interval: int, end: float) -> Schedule:
    """From `start`, change by `slope` after every `interval` steps, and stay at `end`. The slope may be negative."""
    if interval % 1 or (isinstance(interval, float) and isinstance(end, int) and end > interval):
        raise ValueError(f"interval is {interval} and end is {end}; interval counts steps, and comes before end")
    if interval < 1:
        raise ValueError(f"interval is {interval}; it must be at least 1")
    if not slope:
        return lambda _: start
    if start != end and (end - start) * slope <= 0:
        raise ValueError(f"a slope of {slope} never leads from {start} to {end}")
    low, high = sorted((start, end))
    return lambda step: min(max(start + slope * (step // interval), low), high)


def _put_rate(group: dict[str, Any], rate: float) -> None:
    if hasattr(group["lr"], "fill_"):  # A compiled or captured optimizer holds on to the tensor.
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def set_rate(optimizer: Optimizer, rate: float, *, log: Callable[[str], None] | None = None) -> None:
    """Set every group's learning rate to `rate`, times the group's `lr_scale` if it has one."""
    require_optimizer(optimizer)
    if callable(rate):
        raise wrong("rate", rate, "a number, such as schedule(step)")
    for group in optimizer.param_groups:
        _put_rate(group, rate * group.get("lr_scale", 1.0))
    if log:
        log(f"Learning rate set to {rate:.3g}")


def check_mode(mode: Mode) -> None:
    if mode not in ("max", "min"):
        raise ValueError(f"mode is {mode!r}; choose max or min")


def improves(score: float, best: float | None, mode: Mode, min_delta: float = 0.0) -> bool:
    if math.isnan(score):
        return False
    return best is None or (score > best + min_delta if mode == "max" else score < best - min_delta)


class _Watcher:
    def __init__(self, patience: int, mode: Mode, min_delta: float) -> None:
        check_mode(mode)
        if patience < 1:
            raise ValueError(f"patience is {patience}; it must be at least 1")
        self.patience = patience
        self.mode = mode
        self.min_delta = min_delta
        self.best: float | None = None
        self.waited = 0

    def _stalled(self, score: float) -> bool:
        if improves(float(score), self.best, self.mode, self.min_delta):
            self.best, self.waited = float(score), 0
        else:
            self.waited += 1
        return self.waited >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]


class EarlyStopping(_Watcher):
    """Says when `patience` scores in a row have not beaten the best by more than `min_delta`."""

    def __init__(self, patience: int, *, mode: Mode = "max", min_delta: float = 0.0) -> None:
        super().__init__(patience, mode, min_delta)

    def update(self, score: float) -> bool:
        """True when it is time to stop. Give every process the same score."""
        return self._stalled(score)


class Plateau(_Watcher):
    """Divides the learning rates by `factor`, down to `floor`, after `patience` scores without a new best."""

    def __init__(
        self,
        optimizer: Optimizer,
        patience: int,
        *,
        factor: float = 10.0,
        floor: float = 0.0,
        mode: Mode = "max",
        min_delta: float = 0.0,
        log: Callable[[str], None] | None = say,
    ) -> None:
        require_optimizer(optimizer)
        if factor <= 1:
            raise ValueError(f"factor is {factor}; the rate is divided by it, so it must be above 1")
        super().__init__(patience, mode, min_delta)
        self.optimizer = optimizer
        self.factor = factor
        self.floor = floor
        self.log = log

    def update(self, score: float) -> bool:
        """True when a rate was lowered. Give every process the same score."""
        if not self._stalled(score):
            return False
        self.waited = 0
        changes = []
        for group in self.optimizer.param_groups:
            old = float(group["lr"])
            if old > self.floor:
                _put_rate(group, max(old / self.factor, self.floor))
                changes.append(f"{old:.3g} to {float(group['lr']):.3g}")
        if changes and self.log:
            self.log(f"No better score in {self.patience} checks: learning rate {', '.join(changes)}")
        return bool(changes)
