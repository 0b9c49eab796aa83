"""A teacher's probabilities as a second target, beside the labels."""

import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright import kit
from maskwright.models.segmenter import load_segmenter, place
from maskwright.prediction.loading import model_digest
from maskwright.prediction.model import Predictor
from maskwright.rasters.images import missing_in
from maskwright.sampling.crops import Source
from maskwright.sampling.features import FeatureStore
from maskwright.sampling.pixels import PixelStore, Region, whole_blocks
from maskwright.sampling.views import diverse_first
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Precision
from maskwright.schema.sample import UNLABELLED
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.console import progress

_MOST_BYTES = 700e6


class Teaching:
    """The teacher's answers for blocks of images, in a fixed order. Every process must call each method."""

    def __init__(self, folder: Path, catalog: Catalog, device: torch.device, precision: Precision) -> None:
        self._folder, self._device, self._precision = folder, device, precision
        self._cache = ArrayCache()
        self._store = PixelStore(catalog, self._cache)
        self._identity = cache_key("teacher", model_digest(folder), precision, device.type)
        self._classes = len(catalog.classes)
        widths = [width for width in catalog.thickness if width]
        self._stride = 2 if min(widths, default=99) < 8 else 4
        new = whole_blocks(sorted(catalog.split(UNLABELLED), key=lambda sample: sample.digest))
        self.unlabelled = len(new)
        self.blocks = [*new, *whole_blocks(diverse_first(catalog.split("train")))]

    @cached_property
    def _predictor(self) -> Predictor:
        with torch.random.fork_rng([]):
            model = place(load_segmenter(self._folder), self._device)
        if model.encoder is None:
            return Predictor.of(model, self._device, self._precision)
        return Predictor(model.card, FeatureStore(model, self._cache, self._device, self._precision).logits)

    def _answer(self, block: Region) -> np.ndarray:
        """uint8 [y, x, class]: probabilities out of 255, and nothing where the image has no data."""
        pixels = self._store.read(block)[0]
        key = cache_key(self._identity, self._stride, pixels)
        if (found := self._cache.get(key)) is not None:
            return np.array(found)
        whole = torch.zeros(self._classes, *pixels.shape[:2], dtype=torch.uint8)
        for part in self._predictor.blend(lambda window: pixels[window.slices], pixels.shape[:2]):
            whole[:, *part.window.slices] = (255 * part.probabilities()).round().to("cpu", torch.uint8)
        if (missing := missing_in(pixels)) is not None:
            whole[:, torch.tensor(missing)] = 0
        size = -(-pixels.shape[0] // self._stride), -(-pixels.shape[1] // self._stride)
        answer = torch.stack([F.adaptive_avg_pool2d(own[None].float(), size)[0] for own in whole], 2).round().byte()
        self._cache.put(key, answer.numpy())
        return answer.numpy()

    def fill(self, most: int, deadline: float = float("inf")) -> int:
        """Cache the answers for the first blocks, as far as time and memory allow. Gives their number."""
        sizes = np.cumsum([block.block.area for block in self.blocks]) * self._classes / self._stride**2
        blocks, done = self.blocks[: min(most, max(1, int(np.searchsorted(sizes, _MOST_BYTES))))], 0
        with progress("Teaching", len(blocks)) as advance:
            while done < len(blocks) and not (done and any(kit.gather(time.monotonic() > deadline))):
                turn = blocks[done : done + kit.world_size()]
                for block in kit.shard(turn):
                    self._answer(block)
                done += len(turn)
                advance(by=len(turn))
        kit.gather(None)
        return done

    def sources(self, labelled: Sequence[Source], taught: int) -> list[Source]:
        """`labelled` with the answers there are, and the unlabelled blocks that have one."""
        answers = {block: self._answer(block) for block in self.blocks[: self.fill(taught)]}
        silence = np.zeros((1, 1, self._classes), np.uint8)
        new = (
            Source(block, answer.sum((0, 1)) * (self._stride**2 / 255), answer)
            for block, answer in answers.items()
            if not block.sample.has_label
        )
        return [*(Source(s.region, s.counts, answers.get(s.region, silence)) for s in labelled), *new]


def soft_loss(logits: Tensor, answer: Tensor) -> Tensor:
    """Cross-entropy against the teacher's probabilities out of 255, at their size, over the pixels that have any."""
    log_p = F.avg_pool2d(logits.float(), 2, ceil_mode=True).log_softmax(1)
    shares = answer.float()
    return -(shares * log_p).sum() / shares.sum().clamp(min=1)
