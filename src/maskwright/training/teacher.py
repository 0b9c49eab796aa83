"""A teacher's probabilities, as soft labels for distillation."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch

from maskwright import kit
from maskwright.inference.model import model_digest
from maskwright.inference.predictor import Predictor
from maskwright.models.segmenter import load_segmenter, place
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Plan, Precision
from maskwright.schema.sample import UNLABELLED
from maskwright.support.cache import ArrayCache, cache_key
from maskwright.support.console import progress
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.store import PixelStore, Region, whole_blocks
from maskwright.training.stream import Source
from maskwright.training.views import diverse_first

_MAX_BYTES = 700e6
_CERTAIN = 255
"""Probabilities are kept as bytes."""
_STRIDE = 4
_FINE_STRIDE = 2
_THIN = 8
"""If a class is under this many pixels wide, probabilities are kept at the fine stride."""


def _place(region: Region) -> object:
    """The same for every side of a scene in parts, each of which is a sample of its own."""
    return region.sample.name, region.sample.window, region.block


class TeacherPredictions:
    """For blocks of images in a fixed order, the unlabelled ones first. Every process must call each method."""

    def __init__(self, folder: Path, catalog: Catalog, device: torch.device, precision: Precision) -> None:
        self._folder = folder
        self._device = device
        self._precision = precision
        self._cache = ArrayCache()
        self._store = PixelStore(catalog, self._cache)
        self._identity = cache_key("teacher", model_digest(folder), precision, device.type)
        self._classes = catalog.classes.counted
        has_thin_class = any(width and width < _THIN for width in catalog.thickness)
        self._stride = _FINE_STRIDE if has_thin_class else _STRIDE
        self.unlabelled = whole_blocks(sorted(catalog.split(UNLABELLED), key=lambda sample: sample.digest))
        self.labelled = whole_blocks(diverse_first(catalog.split("train")))

    @classmethod
    def for_plan(cls, folder: Path, catalog: Catalog, device: torch.device, plan: Plan) -> Self:
        """A teacher that the run trains is there for unlabelled images or for sparse labels, and predicts only those."""
        predictions = cls(folder, catalog, device, plan.precision)
        if plan.teacher and plan.teacher.plan:
            (predictions.labelled if plan.takes_unlabelled else predictions.unlabelled).clear()
        return predictions

    def fill(self, most: int | None = None, deadline: float = math.inf) -> list[Region]:
        """Cache the probabilities of the first blocks, as far as time and memory allow. Gives those blocks."""
        blocks = self._blocks_that_fit()[:most]
        done = 0
        with progress("Teacher predicting", len(blocks)) as advance:
            for one_for_each_process in kit.groups(blocks, kit.world_size()):
                for block in kit.shard(one_for_each_process):
                    self._probabilities(block)
                done += len(one_for_each_process)
                advance(by=len(one_for_each_process))
                if any(kit.gather(time.monotonic() > deadline)):
                    break
        return blocks[:done]

    def added_to(self, labelled: Sequence[Source], blocks: int, unlabelled: float = 0.0) -> list[Source]:
        """`labelled` with the probabilities of the first `blocks`, and then the unlabelled ones among those.

        If a fraction of the pixels is to be `unlabelled`, the labelled ones weigh so much that it is no larger.
        """
        predicted = {block: torch.from_numpy(self._probabilities(block)) for block in self.fill(blocks)}
        nothing = torch.zeros((1, 1, self._classes), dtype=torch.uint8)
        by_place = {_place(block): probabilities for block, probabilities in predicted.items()}
        areas = sum(block.block.area for block in predicted) / sum(one.region.block.area for one in labelled)
        weight = max(1, areas * (1 - unlabelled) / unlabelled) if unlabelled else 1
        sources = [replace(one, teacher=by_place.get(_place(one.region), nothing), weight=weight) for one in labelled]
        for block, probabilities in predicted.items():
            if not block.sample.has_label:
                counts = probabilities.numpy().sum((0, 1)) * (self._stride**2 / _CERTAIN)
                sources.append(Source(block, counts, teacher=probabilities))
        return sources

    def _blocks_that_fit(self) -> list[Region]:
        """In memory, and at least one."""
        blocks = [*self.unlabelled, *self.labelled]
        sizes = np.cumsum([region.block.area for region in blocks]) * self._classes / self._stride**2
        return blocks[: max(1, int(np.searchsorted(sizes, _MAX_BYTES)))]

    @cached_property
    def _predictor(self) -> Predictor:
        model = place(load_segmenter(self._folder), self._device)
        if model.family.has_tokens:  # Those of the training images are probably still in the cache.
            return Predictor(model.config, FeatureStore(model, self._cache, self._precision).logits)
        return Predictor.of(model, self._device, self._precision)

    def _probabilities(self, block: Region) -> np.ndarray:
        """uint8 [y, x, class], out of 255. All are 0 where the image has no data."""
        pixels, _ = self._store.read(block)
        key = cache_key(self._identity, self._stride, pixels)
        cached = self._cache.get(key)
        if cached is not None:
            return np.array(cached)
        probabilities = self._predict(pixels)
        self._cache.put(key, probabilities)
        return probabilities

    def _predict(self, pixels: np.ndarray) -> np.ndarray:
        height, width, _ = pixels.shape
        rows, columns = math.ceil(height / self._stride), math.ceil(width / self._stride)
        cell_of_row, cell_of_column = torch.arange(height) * rows // height, torch.arange(width) * columns // width
        sums = torch.zeros(self._classes, rows * columns)
        for part in self._predictor.blend_array(pixels):
            down, across = part.box
            cells = cell_of_row[down, None] * columns + cell_of_column[across]
            has_data = torch.from_numpy(part.indices != IGNORE).reshape(-1, *cells.shape)[0]
            soft_labels = part.target.soft_labels(part.probabilities().cpu())
            sums.index_add_(1, cells.flatten(), (soft_labels * has_data).flatten(1))
        areas = cell_of_row.bincount()[:, None] * cell_of_column.bincount()
        return (sums.T.reshape(rows, columns, -1) * (_CERTAIN / areas[..., None])).round().byte().numpy()
