"""A model's features at labelled pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.segmenter import Segmenter
from maskwright.sampling.pixels import PixelStore, Region, whole_blocks
from maskwright.schema.catalog import Catalog
from maskwright.schema.sample import Sample
from maskwright.schema.window import tiles
from maskwright.support.cache import ArrayCache
from maskwright.support.console import progress


def _at_points(model: nn.Module, inputs: tuple[Tensor, Tensor]) -> Tensor:
    assert isinstance(model, Segmenter)
    pixels, points = inputs
    grid = (points.flip(1) + 0.5) / torch.tensor(pixels.shape[:1:-1], device=points.device) * 2 - 1
    sampled = (
        F.grid_sample(level.float(), grid[None, None], padding_mode="border", align_corners=False)
        for level in model.feature_maps(pixels)
    )
    return torch.cat(list(sampled), 1)[0, :, 0].T.half()


@dataclass
class _Tiles:
    regions: Sequence[tuple[int, Region]]
    store: PixelStore
    points: int

    def __iter__(self) -> Iterator[tuple[tuple[Tensor, Tensor], Tensor]]:
        """Pixels and points, and for each point its class, row, column and tile."""
        with progress("Embedding", len(self.regions)) as advance:
            for number, region in self.regions:
                pixels, labels = self.store.read(region)
                if len(labelled := np.flatnonzero(labels >= 0)):
                    rng = np.random.default_rng([int(region.sample.digest[:8], 16), *region.block, *region.window])
                    picked = np.sort(rng.choice(labelled, min(self.points, len(labelled)), replace=False))
                    places = np.stack(np.divmod(picked, labels.shape[1]), 1)
                    corner = np.add(region.block[:2], region.window[:2])
                    facts = np.column_stack([labels[tuple(places.T)], places + corner, np.full(len(places), number)])
                    yield (torch.tensor(pixels)[None].permute(0, 3, 1, 2), torch.tensor(places)), torch.tensor(facts)
                advance()


def collect_points(
    model: Segmenter, catalog: Catalog, samples: Sequence[Sample], points: int
) -> tuple[Tensor, Tensor, Tensor, list[Sample]]:
    """float16 features, class indices, positions and each row's sample, in the data's order. Every process must call."""
    if not any(sample.pixels.any() for sample in samples):
        raise MaskwrightError("These images have no labelled pixel. Check --ignore.")
    size = model.card.model.tile
    regions = [replace(block, window=w) for block in whole_blocks(samples) for w in tiles(*block.window[2:], size)]
    loader = _Tiles(kit.shard(list(enumerate(regions))), PixelStore(catalog, ArrayCache()), points)
    found = kit.collect_features(model, loader, forward=_at_points)
    assert found.labels is not None
    order = found.labels[:, 3].argsort(stable=True)
    facts = found.labels[order]
    return (
        found.features[order],
        facts[:, 0],
        facts[:, 1:3],
        [regions[number].sample for number in facts[:, 3].tolist()],
    )
