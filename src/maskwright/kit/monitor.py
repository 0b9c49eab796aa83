"""Load and memory, sampled in the background."""

import threading
from contextlib import suppress
from typing import Any, Self

import psutil
import torch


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
