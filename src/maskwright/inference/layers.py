"""Classes that overlap, as layers: an ordinary mask for each in turn, so that an output holds only one at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from maskwright.inference.postprocessing import Part
from maskwright.io.colors import palette
from maskwright.io.scratch import Spool, Spooled
from maskwright.schema.classes import rgb_as_hex
from maskwright.schema.model_config import ModelConfig


def flattened(config: ModelConfig, index: int | None = None) -> ModelConfig:
    """With the classes of the layers, or of the files of one class. They keep the colours that the report gives them."""
    classes = config.classes
    if not classes.overlap:
        return config
    colors = map(rgb_as_hex, palette(classes))
    items = tuple(item.model_copy(update={"color": color}) for item, color in zip(classes.items, colors, strict=True))
    classes = classes.model_copy(update={"items": items})
    return config.model_copy(update={"classes": classes.flattened() if index is None else classes.binary(index)})


def in_layer(part: Part, index: int) -> Part:
    """A part of one class's mask of 0 and 1, in the indices of `Classes.flattened`."""
    return part._replace(indices=np.where(part.indices > 0, np.int16(index + 1), part.indices))


def label_map(masks: np.ndarray) -> np.ndarray:
    """The classes painted in their order, in the indices of `Classes.flattened`. So nnU-Net writes its regions."""
    indices = masks[0].copy()
    for index, mask in enumerate(masks, 1):
        indices[mask > 0] = index
    return indices


class Layers:
    """Takes an image's parts with all of their classes, and gives them back class by class. They wait on disk."""

    def __init__(self, *, with_pixels: bool) -> None:
        self._with_pixels = with_pixels
        self._spool = Spool(starts_in_memory=True)
        self._layers: dict[int, list[dict[str, Any]]] = {}

    def watch(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            pixels = self._spool.write(part.pixels if self._with_pixels else np.empty(0), level=0)
            for index in range(len(part.indices)):
                own = in_layer(part.of_class(index), index)._asdict() | {"pixels": pixels}
                stored = {name: self._spool.write(one) for name, one in own.items() if isinstance(one, np.ndarray)}
                self._layers.setdefault(index, []).append(own | stored)
            yield part

    def __iter__(self) -> Iterator[Iterator[Part]]:
        return (map(self._part, layer) for layer in self._layers.values())

    def _part(self, fields: dict[str, Any]) -> Part:
        arrays = {name: self._spool.read(one) for name, one in fields.items() if isinstance(one, Spooled)}
        return Part._make((fields | arrays).values())

    def close(self) -> None:
        self._spool.close()
