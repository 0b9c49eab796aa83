"""Timing blocks of code on the host or a GPU, and sampling load and memory in the background."""

import math
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import numpy as np
import psutil
import torch


class Timer:
    """Times a `with` block, or the span from `start` to `stop`, any number of times. All figures are seconds.

    The first `warmup` spans are left out. `log` gets a line for each span. On CUDA the timer records events and
    waits for them only when a figure is read, so a line can come some spans late. On MPS it synchronises.
    """

    def __init__(
        self,
        label: str = "time",
        *,
        device: str | torch.device = "cpu",
        warmup: int = 0,
        enabled: bool = True,
        log: Callable[[str], None] | None = None,
    ) -> None:
        self.label = label
        self.device = torch.device(device)
        self.warmup = warmup
        self.enabled = enabled
        self.log = log
        self.reset()

    def reset(self) -> None:
        self._started: Any = None
        self._spans = 0
        self._seconds = array("d")
        self._pending: deque[tuple[Any, Any]] = deque()

    def _mark(self) -> Any:
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            return event
        if self.device.type == "mps":
            torch.mps.synchronize()
        return time.perf_counter()

    def start(self) -> Self:
        if self.enabled:
            if self._started is not None:
                raise RuntimeError(f"timer {self.label!r} is already running")
            self._started = self._mark()
        return self

    def stop(self) -> None:
        if not self.enabled:
            return
        if self._started is None:
            raise RuntimeError(f"timer {self.label!r} was not started")
        span, self._started = (self._started, self._mark()), None
        self._spans += 1
        if self._spans > self.warmup:
            self._pending.append(span)
            self._collect(wait=False)

    def _collect(self, *, wait: bool) -> None:
        on_gpu = self.device.type == "cuda"
        while self._pending and (wait or not on_gpu or self._pending[0][1].query()):
            start, end = self._pending.popleft()
            if on_gpu and wait:
                end.synchronize()
            self._seconds.append(start.elapsed_time(end) / 1000 if on_gpu else end - start)
            if self.log:
                self.log(f"{self.label}: {_text(self._seconds[-1])}")

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def times(self) -> list[float]:
        self._collect(wait=True)
        return self._seconds.tolist()

    @property
    def total(self) -> float:
        return math.fsum(self.times)

    @property
    def mean(self) -> float:
        """NaN before the first span."""
        times = self.times
        return math.fsum(times) / len(times) if times else math.nan

    def percentile(self, percent: float) -> float:
        times = self.times
        return float(np.percentile(times, percent)) if times else math.nan

    def __str__(self) -> str:
        figures = {"mean": self.mean, "median": self.percentile(50), "p95": self.percentile(95)}
        return f"{self.label}: {len(self.times)} spans, " + ", ".join(f"{k} {_text(v)}" for k, v in figures.items())


def _text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


class SystemMonitor:
    """Samples the machine on a thread of its own. `latest` is a dict for `Logger.log`, and costs nothing to read.

    Keys: `cpu_percent`, `ram_percent`, `process_ram_gb` and, for a CUDA device, `gpu_percent` and `gpu_memory_gb`.
    """

    def __init__(self, device: str | torch.device = "cpu", *, interval: float = 2.0) -> None:
        self.device = torch.device(device)
        self.interval = interval
        self.latest: dict[str, float] = {}
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._gpu: Any = None

    def _find_gpu(self) -> None:
        import pynvml

        # NVML numbers the GPUs differently from CUDA, so only the UUID is safe.
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self.device).uuid}")

    def _sample(self) -> None:
        values = {
            "cpu_percent": psutil.cpu_percent(),
            "ram_percent": psutil.virtual_memory().percent,
            "process_ram_gb": psutil.Process().memory_info().rss / 1e9,
        }
        if self._gpu is not None:
            import pynvml

            with suppress(pynvml.NVMLError):  # A partitioned GPU reports no load.
                values["gpu_memory_gb"] = pynvml.nvmlDeviceGetMemoryInfo(self._gpu).used / 1e9
                values["gpu_percent"] = float(pynvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu)
        self.latest = values

    def _watch(self) -> None:
        psutil.cpu_percent()  # The load is measured since the thread's last call.
        while not self._stopped.wait(self.interval):
            self._sample()

    def start(self) -> Self:
        if self._thread is None:
            if self.device.type == "cuda":
                self._find_gpu()
            self._sample()
            self._stopped.clear()
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()
        return self

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join()
        self._thread = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
