"""How a plan is carried out. None of this is stored, so each command that goes on with a run may choose anew."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from maskwright.errors import MaskwrightError

if TYPE_CHECKING:
    from torch import nn

    from maskwright.training.augmentation import AugmentFunction
    from maskwright.training.step import Loss

_FUNCTIONS = {"loss": "logits and target", "augment": "image, mask and generator", "sink": "the step and its values"}


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "auto"
    workers: int | None = None
    micro_batch: int | None = None
    compile: bool = False
    profile: bool = False
    score: bool = True
    # The caller's own objects, which no plan can store.
    module: "nn.Module | None" = None
    loss: "Loss | None" = None
    augment: "AugmentFunction | None" = None
    sink: Callable[[int, dict[str, float]], None] | None = None

    @property
    def allows_graphs(self) -> bool:
        """A replay runs no Python: not the user's own code, and not the profiler's hooks."""
        return not (self.compile or self.profile or self.loss or self.module is not None)

    def __post_init__(self) -> None:
        for name, arguments in _FUNCTIONS.items():
            function = getattr(self, name)
            if function is not None and (isinstance(function, type) or not callable(function)):
                raise MaskwrightError(f"{name}= must be a function of {arguments}, and is {function!r}.")
        if self.workers is not None and self.workers < 0:
            raise MaskwrightError("--workers must be at least 0.")
        if self.micro_batch is not None and self.micro_batch < 1:
            raise MaskwrightError("--micro-batch must be at least 1.")
