"""Where each stage's batches come from."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.heads import TokenHead
from maskwright.models.segmenter import Segmenter
from maskwright.runs.folder import Run
from maskwright.sampling.crops import Batch, Crops, Source
from maskwright.sampling.features import FeatureStore, TokenPool
from maskwright.sampling.pixels import PixelStore, Region, whole_blocks
from maskwright.sampling.views import View, choose_views, class_counts, labelled_tiles
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan, Stage
from maskwright.schema.sample import Sample
from maskwright.support.cache import ArrayCache
from maskwright.support.signals import ignore_signals
from maskwright.training.memory import fit_workers
from maskwright.training.teaching import Teaching

Batches = Generator[Batch, None, None]


@dataclass
class CropFeed:
    """This process's share of the batch of each step."""

    crops: Crops
    size: int
    share: Sequence[int]

    def __getitem__(self, step: int) -> Batch:
        return self.crops.batch([step * self.size + place for place in self.share])

    def batch_or_error(self, step: int) -> Batch | MaskwrightError:
        """A loader would turn a worker's error into one of another type, with a traceback in its message."""
        try:
            return self[step]
        except MaskwrightError as error:
            return error


class Feeds:
    """The data of one run. Whatever a stage needs is made when it starts, from the caches and the model as it is."""

    def __init__(
        self, run: Run, catalog: Catalog, plan: Plan, model: Segmenter, device: torch.device, workers: int
    ) -> None:
        self._catalog, self._plan, self._model, self._device, self._workers = catalog, plan, model, device, workers
        self._run, self._cache = run, ArrayCache()
        self.pixels = PixelStore(catalog, self._cache)
        self._features: FeatureStore | None = None
        self._views: dict[str, list[View]] = {}
        watched = labelled_tiles(catalog.split("val"), self.pixels, plan.model.tile)
        self.validation: list[Region] = list(islice(watched, plan.validation_tiles))

    def samples(self, stage: Stage) -> tuple[Sample, ...]:
        return self._catalog.split("train", "val") if stage.refit else self._catalog.split("train")

    @property
    def features(self) -> FeatureStore:
        if self._features is None:
            self._features = FeatureStore(self._model, self._cache, self._device, self._plan.precision)
        return self._features

    def _encoded(self, split: str) -> list[View]:
        """The cached views of a split. Validation images get as many for their size as training images."""
        if split not in self._views:
            plan, samples = self._plan, self._catalog.split(split)
            share = _area(samples) / _area(self._catalog.split("train"))
            number = math.ceil(plan.cached_views * share)
            self._views[split] = choose_views(samples, self.pixels, plan.model.tile, plan.augment, number)
            self.features.fill(self._views[split], self.pixels)
        return self._views[split]

    def _stage_views(self, stage: Stage) -> list[View]:
        return self._encoded("train") + (self._encoded("val") if stage.refit else [])

    def batches(self, stage: Stage, start: int) -> Batches:
        """This process's batches, from the stage's step `start` on. Every process must call."""
        seed = (self._plan.seed, self._plan.stages.index(stage))
        share = kit.shard(range(stage.batch))
        if stage.kind == "head":
            return _pinned(self._token_feed(stage, seed, share), range(start, stage.steps), self._device)
        if stage.kind == "detail" and self._model.encoder is not None:
            sources = [self._with_context(view) for view in self._stage_views(stage)]
        else:
            self._features, self._views = None, {}  # The encoder is about to change.
            sources = pixel_sources(self.samples(stage))
            if teacher := self._plan.teacher:
                teaching = Teaching(self._run.teacher, self._catalog, self._device, self._plan.precision)
                sources = teaching.sources(sources, teacher.blocks)
        crops = Crops(sources, self.pixels, self._model.card, self._plan.augment, stage.crop, seed)
        return load(CropFeed(crops, stage.batch, share), range(start, stage.steps), self._workers, self._device)

    def _token_feed(self, stage: Stage, seed: tuple[int, ...], share: Sequence[int]) -> Callable[[int], Batch]:
        pool = TokenPool(self._stage_views(stage), self.pixels, self.features, len(self._catalog.classes))
        if not len(pool.tokens):
            raise MaskwrightError("The labels are too sparse for the token head to see. Use --model tiny.")
        head = self._model.head
        assert isinstance(head, TokenHead)
        if (head.std == 1).all():  # A head that has trained keeps the statistics that it knows.
            mean, std = pool.statistics()
            head.mean.copy_(mean)
            head.std.copy_(std)
        pool.standardise(head.mean.cpu(), head.std.cpu())
        own = np.array(share)

        def batch(step: int) -> Batch:
            rows, points = pool.draw(np.random.default_rng([*seed, step]), stage.batch)
            return pool.batch(rows[own], points[own])

        return batch

    @torch.no_grad()
    def context(self, pixels: np.ndarray) -> Tensor:
        """The head's log-probabilities [1, classes, y, x] for a tile, from cached tokens."""
        assert self._model.head is not None
        self._model.head.eval()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._plan.precision == "bf16"):
            return self._model.context(self.features.tokens(pixels).to(self._device)[None])

    def _with_context(self, view: View) -> Source:
        pixels, labels = self.pixels.read(view.region)
        context = self.context(view.apply(pixels))[0].permute(1, 2, 0).to("cpu", torch.float16).numpy()
        return Source(view.region, class_counts(labels, context.shape[2]), view.undo(context))


def _area(samples: Sequence[Sample]) -> int:
    return sum(sample.height * sample.width for sample in samples)


def pixel_sources(samples: Sequence[Sample]) -> list[Source]:
    """Each block, with its image's class counts shared out by area. No pixel is read."""
    return [Source(r, r.sample.pixels * (r.block.area / _area([r.sample]))) for r in whole_blocks(samples)]


def _start_worker(_: int) -> None:
    ignore_signals()
    cv2.setNumThreads(0)


def _pinned(feed: Callable[[int], Batch], steps: range, device: torch.device) -> Batches:
    for inputs, target in map(feed, steps):
        yield (
            (tuple(x.pin_memory() for x in inputs), target.pin_memory()) if device.type == "cuda" else (inputs, target)
        )


def load(feed: CropFeed, steps: range, workers: int, device: torch.device) -> Batches:
    """Close the result, because its workers outlast any signal."""
    if not workers or not (workers := fit_workers(workers, feed[steps.start])):
        yield from _pinned(feed.__getitem__, steps, device)
        return
    loader: DataLoader[Any] = DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        num_workers=workers,
        collate_fn=feed.batch_or_error,  # type: ignore[arg-type]
        worker_init_fn=_start_worker,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or else starting the loader would draw from the global generator.
    )
    batches: Any = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, MaskwrightError):
                raise batch
            yield batch
    finally:
        batches._shutdown_workers()
