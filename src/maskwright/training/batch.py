"""What one training step takes."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from maskwright.support.arrays import to_device


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Crops or tokens, with their labels. Each tensor has a row for each item, and maps are channels-last."""

    labels: Tensor
    """int16 class indices: [crops, *axes], or those of the cells of windows of tokens."""
    pixels: Tensor | None = None
    """Raw [crops, bands, *axes]. Beside tokens, what the head takes of them."""
    tokens: Tensor | None = None
    """Standardised float16 [windows, rows, columns, width]."""
    context: Tensor | None = None
    """A frozen head's log-probabilities [crops, classes, y / 2, x / 2]. An input of the detail network."""
    teacher: Tensor | None = None
    """A teacher's probabilities out of 255, [crops, classes, y / 2, x / 2]. A second target."""
    extra: Tensor | None = None
    """The target's extra map, if it has one: uint8, in the shape of the labels."""

    def __len__(self) -> int:
        return len(self.labels)

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: to_device(tensor, device))

    def joined(self, other: Self) -> Self:
        theirs = other.tensors()
        return replace(self, **{name: torch.cat([one, theirs[name]]) for name, one in self.tensors().items()})

    def split(self, parts: int) -> list[Self]:
        """Batches of about one size."""
        pieces = {name: tensor.tensor_split(parts) for name, tensor in self.tensors().items()}
        return [replace(self, **{name: pieces[name][part] for name in pieces}) for part in range(parts)]


Batches = Generator[Batch, None, None]
