"""`--profile`: where the time of a stage goes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TypeVar

import torch

from maskwright import kit
from maskwright.support.console import say

T = TypeVar("T")
_LOADING_IS_SLOW = 0.25
"""The fraction of a step's time from which waiting for batches is called the bottleneck."""


class Profiler(ExitStack):
    """Switched off, it costs nothing. On a GPU the model's parts are timed with events, and the others on the host."""

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        super().__init__()
        self._enabled = enabled
        self._on_cpu = device.type == "cpu"
        self.setup, self.loading, self.validation, self.saving = (kit.Timer(enabled=enabled) for _ in range(4))
        self.step, self._forward, self._optimizer = (kit.Timer(device=device, enabled=enabled) for _ in range(3))

    def watch(self, steps: kit.Steps) -> None:
        if not self._enabled or steps.optimizer is None:
            return

        def hook(action: Callable[[], object]) -> Callable[..., None]:
            def run(*_: object) -> None:  # What a hook returns would replace its inputs.
                action()

            return run

        for handle in (
            steps.model.register_forward_pre_hook(hook(self._forward.start)),
            steps.model.register_forward_hook(hook(self._forward.stop)),
            steps.optimizer.register_step_pre_hook(hook(self._optimizer.start)),
            steps.optimizer.register_step_post_hook(hook(self._optimizer.stop)),
        ):
            self.callback(handle.remove)

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        while True:
            with self.loading:
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def tell(self, stage: str) -> None:
        steps = len(self.step.times)
        if not steps:
            return
        parts = {
            "waiting for batches": self.loading.total,
            "forward": self._forward.total,
            "loss and backward": self.step.total - self._forward.total - self._optimizer.total,
            "optimizer": self._optimizer.total,
            "validation": self.validation.total,
            "checkpoints": self.saving.total,
        }
        total = sum(parts.values())
        say(f"Profile of {stage}: {1000 * total / steps:.1f} ms a step, after {self.setup.total:.1f} s of set-up.")
        for name, seconds in parts.items():
            say(f"  {name:20} {1000 * seconds / steps:8.2f} ms {seconds / total:5.0%}")
        if self.loading.total < _LOADING_IS_SLOW * (self.loading.total + self.step.total):
            say("  Loading is not the bottleneck.")
        else:
            spare = " if there are cores to spare" if self._on_cpu else ""
            say(
                f"  Loading is the bottleneck. More --workers help{spare}, and so does a fast disk for MASKWRIGHT_CACHE."
            )
