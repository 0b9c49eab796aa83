"""Running means that never wait for the device."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

import numpy as np
import torch

from maskwright.kit.arguments import require, require_members, wrong
from maskwright.support.processes import gather

Summary = Literal["none", "mean", "sum", "count"]
_MAX_PENDING = 4096


def _widen(value: Any) -> Any:
    """A copy without a graph, in 64 bits where the device has them."""
    if isinstance(value, torch.Tensor):
        if not value.is_floating_point():
            return value.to(torch.int64, copy=True)
        return value.detach().to(torch.float32 if value.is_mps else torch.float64, copy=True)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int | float):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise wrong("the value or weight", value, "a number, an array or a tensor")
    return torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))


def _together(a: Any, b: Any) -> tuple[Any, Any]:
    """Both on one device: a restored sum is on the host, and new values may not be."""
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor) or a.device == b.device:
        return a, b
    device = b.device if a.device.type == "cpu" else a.device
    return a.to(device, non_blocking=True), b.to(device, non_blocking=True)


def _on_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.ndim == 0 else _widen(value.cpu())


class Meter:
    """The last value, weighted mean, sum and count of a scalar, array or tensor.

    `update` stays on the value's device. Reading waits for it, and gives a Python number for a scalar;
    otherwise an array if arrays went in, or a CPU tensor. Sums are float64, or int64 for integers.
    """

    per_process = True

    def __init__(self, name: str = "", *, format: str = ".4g", summary: Summary = "mean") -> None:
        if summary not in get_args(Summary):
            raise ValueError(f"summary is {summary!r}; choose from {', '.join(get_args(Summary))}")
        require("format", format, str, "a format such as '.3f'")
        self.name = name
        self.format = format.removeprefix(":")
        self.summary = summary
        self.reset()

    def reset(self) -> None:
        self._last: Any = float("nan")
        self._sum: Any = 0
        self._count: Any = 0
        self._shape: tuple[int, ...] | None = None
        self._arrays = False
        self._pending: list[tuple[Any, Any]] = []

    def update(self, value: Any, weight: float | torch.Tensor = 1) -> None:
        """Add `value`, a mean over `weight` items. A weight of 0 adds nothing, even if the value is NaN."""
        self._arrays = not isinstance(value, torch.Tensor)
        value, weight = _widen(value), _widen(weight)
        shape = tuple(getattr(value, "shape", ()))
        if self._shape not in (None, shape):
            raise ValueError(f"meter {self.name!r} holds shape {self._shape} and was given {shape}")
        self._last, self._shape = value, shape
        if getattr(value, "is_mps", False) or getattr(weight, "is_mps", False):
            self._pending.append((value, weight))  # MPS has no float64, so these are added on the host.
            if len(self._pending) >= _MAX_PENDING:
                self._settle()
        else:
            self._add(value, weight)

    def _add(self, value: Any, weight: Any) -> None:
        value, weight = _together(value, weight)
        if isinstance(weight, torch.Tensor):
            if isinstance(value, float):
                value = torch.tensor(value, dtype=torch.float64)
            term = torch.where(weight == 0, 0, value * weight)
        elif weight == 0:
            return
        else:
            inexact = isinstance(value, torch.Tensor) and isinstance(weight, float)
            term = (value.double() if inexact else value) * weight
        self._accumulate(term, weight)

    def _accumulate(self, term: Any, weight: Any) -> None:
        def plus(a: Any, b: Any) -> Any:  # An int64 tensor plus a Python float would give float32.
            if isinstance(a, float) != isinstance(b, float):
                a, b = (x.double() if isinstance(x, torch.Tensor) else x for x in (a, b))
            return operator.add(*_together(a, b))

        self._sum, self._count = plus(self._sum, term), plus(self._count, weight)

    def _settle(self) -> None:
        pending, self._pending = self._pending, []
        for value, weight in pending:
            self._add(_on_host(value), _on_host(weight))

    def _read(self, value: Any) -> Any:
        value = _on_host(value)
        return value.numpy() if self._arrays and isinstance(value, torch.Tensor) else value

    @property
    def last(self) -> Any:
        return self._read(self._last)

    @property
    def sum(self) -> Any:
        self._settle()
        return self._read(self._sum)

    @property
    def count(self) -> Any:
        self._settle()
        return _on_host(self._count)

    @property
    def mean(self) -> Any:
        """NaN while the count is 0."""
        total, count = self.sum, self.count
        if not count:
            return total * float("nan")
        return (total.double() if isinstance(total, torch.Tensor) else total) / count

    def reduce(self) -> "Meter":
        """A new meter over all processes. This one is unchanged. Every process must call."""
        total = Meter(self.name, format=self.format, summary=self.summary)
        for state in gather(self.state_dict()):
            total.add_state(state)
        return total

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        values = {"last": self._last, "sum": self._sum, "count": self._count}
        return {name: _on_host(value) for name, value in values.items()} | {
            "shape": self._shape,
            "arrays": self._arrays,
        }

    def add_state(self, state: Mapping[str, Any]) -> None:
        """Add another meter's `state_dict` to this one."""
        if state["shape"] is None:
            return
        shape = tuple(state["shape"])
        if self._shape is None:
            self._last, self._shape, self._arrays = state["last"], shape, state["arrays"]
        elif self._shape != shape:
            raise ValueError(f"meter {self.name!r} holds shape {self._shape} here and {shape} elsewhere")
        self._accumulate(state["sum"], state["count"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self.add_state(state)

    def _text(self, value: Any) -> str:
        """`value` in this meter's format."""
        if isinstance(value, int | float):
            whole = self.format.endswith("d") and isinstance(value, float)
            return format(value, self.format[:-1] + ".0f" if whole else self.format)
        return "[" + " ".join(self._text(item) for item in (value if isinstance(value, list) else value.tolist())) + "]"

    def __str__(self) -> str:
        return f"{self.name} {self._text(self.last)} ({self._text(self.mean)})".lstrip()


class Meters(Mapping[str, Meter]):
    """Named meters, with a progress line and a closing summary. A new name makes a new meter."""

    per_process = True

    def __init__(self, *meters: Meter, total: int | None = None, prefix: str = "") -> None:
        for meter in meters:
            require("a meter", meter, Meter, "each as an argument of its own, such as Meter('loss')")
        self._meters = {meter.name: meter for meter in meters}
        self.total = total
        self.prefix = prefix

    def __getitem__(self, name: str) -> Meter:
        return self._meters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._meters)

    def __len__(self) -> int:
        return len(self._meters)

    def _named(self, name: str) -> Meter:
        if name not in self._meters:
            self._meters[name] = Meter(name)
        return self._meters[name]

    def update(self, values: Mapping[str, Any], weight: float | torch.Tensor = 1) -> None:
        require_members("values", values, ["items"], "a dict, such as {'loss': loss}")
        for name, value in values.items():
            self._named(name).update(value, weight)

    def reset(self) -> None:
        for meter in self.values():
            meter.reset()

    def line(self, step: int) -> str:
        """`[ 12/500] loss 0.31 (0.35)`: the last value and this process's mean."""
        position = f"{step:{len(str(self.total))}d}/{self.total}" if self.total else str(step)
        return f"{self.prefix}[{position}] " + "  ".join(str(meter) for meter in self.values())

    def summary(self) -> str:
        """Each meter's mean, sum or count, as its `summary` says. Call `reduce` first to cover all processes."""
        shown = (meter for meter in self.values() if meter.summary != "none")
        return self.prefix + "  ".join(
            f"{m.name} {m.count if m.summary == 'count' else m._text(getattr(m, m.summary))}" for m in shown
        )

    def reduce(self) -> "Meters":
        """New meters over all processes, also names that this one never saw. Every process must call."""
        blank = (Meter(meter.name, format=meter.format, summary=meter.summary) for meter in self.values())
        total = Meters(*blank, total=self.total, prefix=self.prefix)
        for state in gather(self.state_dict()):
            total.add_state(state)
        return total

    def state_dict(self) -> dict[str, Any]:
        return {name: meter.state_dict() for name, meter in self.items()}

    def add_state(self, state: Mapping[str, Any]) -> None:
        require("state", state, Mapping, "what state_dict() gave")
        for name, part in state.items():
            self._named(name).add_state(part)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self.add_state(state)
