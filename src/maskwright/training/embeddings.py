"""A model's features at labelled pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.networks.resizing import features_at
from maskwright.models.segmenter import Segmenter, as_batch
from maskwright.schema.catalog import Catalog
from maskwright.schema.sample import Sample
from maskwright.support.cache import ArrayCache
from maskwright.support.console import progress
from maskwright.training.store import PixelStore, Region, in_tiles, whole_blocks


class Points(NamedTuple):
    """A row for each point."""

    features: Tensor
    """float16 [points, width]."""
    labels: Tensor
    positions: Tensor
    """Its row and column in its sample."""
    samples: list[Sample]


class _Query(NamedTuple):
    pixels: Tensor
    """One tile, [1, bands, height, width]."""
    places: Tensor
    """The row and column of each point in the tile."""


def _features_at(model: nn.Module, query: _Query) -> Tensor:
    assert isinstance(model, Segmenter)
    size = query.pixels.shape[2:]
    return torch.cat([features_at(level, query.places, size) for level in model.feature_maps(query.pixels)], 1)


@dataclass
class _Queries:
    """Each tile's query, and for each of its points the class, the row, the column and the tile's number."""

    numbered_tiles: Sequence[tuple[int, Region]]
    store: PixelStore
    points: int

    def __iter__(self) -> Iterator[tuple[_Query, Tensor]]:
        with progress("Embedding", len(self.numbered_tiles)) as advance:
            for number, tile in self.numbered_tiles:
                pixels, labels = self.store.read(tile)
                rows, columns = self._pick(tile, labels)
                if len(rows):
                    places = np.column_stack([rows, columns])
                    query = _Query(as_batch(pixels), torch.tensor(places))
                    in_sample = tile.window.inside(tile.block)
                    positions = np.add(places, (in_sample.top, in_sample.left))
                    facts = np.column_stack([labels[rows, columns], positions, np.full(len(rows), number)])
                    yield query, torch.tensor(facts)
                advance()

    def _pick(self, tile: Region, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of some labelled pixels, which depend on nothing but the tile."""
        labelled = np.flatnonzero(labels >= 0)
        rng = np.random.default_rng([int(tile.sample.digest[:8], 16), *tile.block, *tile.window])
        picked = np.sort(rng.choice(labelled, min(self.points, len(labelled)), replace=False))
        return np.divmod(picked, labels.shape[1])


def collect_points(model: Segmenter, catalog: Catalog, samples: Sequence[Sample], points: int) -> Points:
    """Up to `points` from each tile, in the data's order. Every process must call."""
    if not any(sample.pixels.any() for sample in samples):
        raise MaskwrightError("These images have no labelled pixel. Check --ignore.")
    regions = in_tiles(whole_blocks(samples), model.config.model.tile)
    queries = _Queries(kit.shard(list(enumerate(regions))), PixelStore(catalog, ArrayCache()), points)
    found = kit.collect_features(model, queries, forward=_features_at)
    assert found.labels is not None
    labels, rows, columns, numbers = found.labels.unbind(1)
    order = numbers.argsort(stable=True)
    return Points(
        features=found.features[order],
        labels=labels[order],
        positions=torch.stack([rows, columns], 1)[order],
        samples=[regions[number].sample for number in numbers[order].tolist()],
    )
