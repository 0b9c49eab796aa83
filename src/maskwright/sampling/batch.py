"""What one step of training is given."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Crops or tokens, with their labels. Each tensor has a row for each item, and maps are channels-last."""

    labels: Tensor
    """int16 class indices: [crops, *axes], or [tokens, cells]."""
    pixels: Tensor | None = None
    """Raw [crops, bands, *axes]."""
    tokens: Tensor | None = None
    """Standardised float16 [tokens, width], in place of pixels."""
    context: Tensor | None = None
    """A frozen head's log-probabilities [crops, classes, y / 2, x / 2]. An input of the detail network."""
    teacher: Tensor | None = None
    """A teacher's probabilities out of 255, [crops, classes, y / 2, x / 2]. A second target."""
    extra: Tensor | None = None
    """The target's extra map, if it has one: uint8, in the shape of the labels."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def pin_memory(self) -> Self:
        """A DataLoader calls this too."""
        return replace(self, **{name: tensor.pin_memory() for name, tensor in self._tensors().items()})

    def split(self, parts: int) -> list[Self]:
        """Batches of about one size."""
        pieces = {name: tensor.tensor_split(parts) for name, tensor in self._tensors().items()}
        return [replace(self, **{name: pieces[name][part] for name in pieces}) for part in range(parts)]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}
