"""Where each stage's batches come from."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from maskwright import kit
from maskwright.errors import MaskwrightError
from maskwright.models.backends import room_for_data
from maskwright.models.encoders import token_grid
from maskwright.models.segmenter import Segmenter
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan, Stage
from maskwright.schema.run_folder import Run
from maskwright.schema.sample import GAP, UNLABELLED, Sample
from maskwright.support.cache import ArrayCache
from maskwright.training.batch import Batches
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.loader import custom_augment, loader_workers
from maskwright.training.options import Options
from maskwright.training.pseudo_labels import near_own_labels, with_pseudo_labels, with_self_training
from maskwright.training.sampler import CropSampler
from maskwright.training.store import PixelStore, Region, as_trained, class_counts, whole_blocks
from maskwright.training.stream import Source, pixel_sources
from maskwright.training.teacher import TeacherPredictions
from maskwright.training.token_pool import POOL_BYTES, TokenPool, token_statistics
from maskwright.training.views import View, grid_views, labelled_tiles, random_views


class Feeds:
    """The data of one run. Whatever a stage needs is made when it starts, from the caches and the model as it is."""

    def __init__(self, run: Run, catalog: Catalog, plan: Plan, model: Segmenter, options: Options) -> None:
        self._run = run
        self.as_read = catalog
        """With whole volumes, on their own grids."""
        self._catalog = catalog = as_trained(catalog, plan.model.volume)
        self._plan = plan
        self._model = model
        self._workers = loader_workers(options, model.device)
        self._cache = ArrayCache()
        self._features: FeatureStore | None = None
        self._pools: dict[str, TokenPool] = {}
        """Of labelled and of unlabelled views. They last for as long as one stage of the head follows another."""
        self._views_by_split: dict[tuple[str, ...], list[View]] = {}
        self._pseudo_labelled: tuple[list[View], list[View]] = [], []
        """The last views that got pseudo-labels, before and after."""
        self.pixels = PixelStore(catalog, self._cache, custom_augment(options, catalog), plan.seed)
        self.validation_tiles = list(islice(self._tiles_to_validate(), plan.validation_tiles))

    def _tiles_to_validate(self) -> Iterable[Region]:
        """The most varied first. For a 3-D network, one tile of each volume."""
        samples, spec = self._catalog.split("val"), self._plan.model
        if spec.volume is None or spec.volume.in_slices:
            return labelled_tiles(samples, self.pixels, spec.tile)
        tile = (spec.volume.depth, spec.tile, spec.tile)
        return (self.pixels.around_labels(one, tile) for one in whole_blocks(samples) if one.sample.pixels.any())

    def samples(self, stage: Stage) -> tuple[Sample, ...]:
        return self._catalog.split(*_splits(stage))

    def batches(self, stage: Stage, start: int) -> Batches:
        """This process's batches, from the stage's step `start` on. Every process must call."""
        seed = (self._plan.seed, [planned.name for planned in self._plan.stages].index(stage.name))
        steps = range(start, stage.steps)
        if stage.is_on_tokens:
            return self._windows(stage, seed, steps)
        self._pools = {}
        model = self._model
        crops = CropSampler(
            self._sources(stage), self.pixels, model.config, self._plan.augment, stage, seed, model.device
        )
        return crops.batches(steps, self._workers)

    def _windows(self, stage: Stage, seed: tuple[int, int], steps: range) -> Batches:
        windows = min(round(stage.unlabelled * stage.windows), stage.windows - kit.world_size())
        own = stage.replace(batch=stage.batch - windows * stage.window**2)
        labelled = self._labelled_pool(stage).batches(own, seed, steps)
        if windows < kit.world_size():
            return labelled
        guessed = stage.replace(batch=windows * stage.window**2, dropout=0)
        unlabelled = self._unlabelled_pool().batches(guessed, (*seed, 1), steps)
        return with_self_training(labelled, unlabelled, self._model, self._plan.precision, (*seed, 2), steps)

    def encode_until(self, enough: Callable[[int], bool], most: int) -> int:
        """Encode views of the training images until so many are `enough`. Their number replaces the plan's."""
        views = self._encode(self._catalog.split("train"), most, enough)
        self._views_by_split["train",] = views
        self._plan = self._plan.replace(cached_views=len(views))
        return len(views)

    @torch.no_grad()
    def context(self, pixels: np.ndarray) -> Tensor:
        """The head's log-probabilities [1, classes, y, x] for a tile, from cached tokens."""
        device = self._model.device
        self._model.token_head.eval()
        with torch.autocast(device.type, torch.bfloat16, enabled=self._plan.precision == "bf16"):
            return self._feature_store().context(pixels)

    def _sources(self, stage: Stage) -> list[Source]:
        if self._model.family.uses_cached_tokens(stage):
            return [self._with_context(view) for view in self._encoded_views(stage, most=self._plan.detail_views)]
        self._features, self._views_by_split = None, {}  # The encoder is about to change.
        sources = pixel_sources(self.samples(stage), self.pixels)
        if self._plan.teacher is None or not self._plan.is_taught(stage):
            return sources
        teacher = TeacherPredictions.for_plan(self._run.teacher, self._catalog, self._model.device, self._plan)
        return teacher.added_to(sources, self._plan.teacher.blocks, stage.unlabelled)

    def _with_context(self, view: View) -> Source:
        pixels, labels = self.pixels.read(view.region)
        context = self.context(view.apply(pixels))[0]
        channels_last = context.permute(1, 2, 0).half()
        return Source(view.region, class_counts(labels, self.pixels.classes), context=view.undo(channels_last))

    def _labelled_pool(self, stage: Stage) -> TokenPool:
        """Standardised as the head will standardise tokens."""
        views, features, head = self._encoded_views(stage), self._feature_store(), self._model.token_head
        if (head.std == 1).all():  # A head that has trained keeps the statistics that it knows.
            mean, std = token_statistics(views, self.pixels, features)
            head.mean.copy_(mean)
            head.std.copy_(std)
        return self._pool("labelled", views, aimed=self._plan.augment.rare if stage.window > 1 else 0)

    def _unlabelled_pool(self) -> TokenPool:
        if (UNLABELLED,) not in self._views_by_split:
            samples = self._catalog.split(UNLABELLED)
            self._views_by_split[UNLABELLED,] = self._encode(samples, self._plan.unlabelled_views)
        if not self._views_by_split[UNLABELLED,]:
            raise MaskwrightError("No unlabelled image has a pixel with data. Leave out --unlabelled.")
        return self._pool(UNLABELLED, self._views_by_split[UNLABELLED,], aimed=0)

    def _pool(self, name: str, views: list[View], *, aimed: float) -> TokenPool:
        features = self._feature_store()
        slot_tokens = max(math.prod(token_grid(features.spec, *view.shape)) for view in views)
        if name not in self._pools or self._pools[name].slot_tokens != slot_tokens:
            room = min(kit.gather(room_for_data(self._model.device, POOL_BYTES)))
            room //= 2 if self._plan.unlabelled_views else 1
            self._pools.pop(name, None)  # Or else the device would hold both for a moment.
            self._pools[name] = TokenPool(self.pixels, features, self._model.token_head, slot_tokens, room)
        self._pools[name].show(views, aimed)
        return self._pools[name]

    def _feature_store(self) -> FeatureStore:
        if self._features is None:
            self._features = FeatureStore(self._model, self._cache, self._plan.precision)
        return self._features

    def _encoded_views(self, stage: Stage, most: int | None = None) -> list[View]:
        views = self._views_with_own_labels(stage, most)
        if not self._plan.fill:
            return views
        # A map is of the very scene that is filled, and its small classes gain from all of the guesses as they are.
        is_for_other_images = not any(sample.cut or sample.side for sample in self._catalog.samples)
        if self._pseudo_labelled[0] != views:
            features, config = self._feature_store(), self._model.config
            self._pseudo_labelled = (
                views,
                with_pseudo_labels(views, self.pixels, features, config, by_area=is_for_other_images),
            )
        if stage.is_on_tokens and is_for_other_images:
            return [near_own_labels(view, self.pixels, self._model.config) for view in self._pseudo_labelled[1]]
        return self._pseudo_labelled[1]

    def _views_with_own_labels(self, stage: Stage, most: int | None) -> list[View]:
        """`most` counts those of the training images. Validation images get as many for their size."""
        views = []
        for splits in self._encoded_apart(stage):
            samples = self._catalog.split(*splits)
            fraction = _area(samples) / _area(self._catalog.split("train"))
            if splits not in self._views_by_split:
                self._views_by_split[splits] = self._encode(samples, math.ceil(self._plan.cached_views * fraction))
            views += self._views_by_split[splits][: most and math.ceil(most * fraction)]
        return views

    def _encoded_apart(self, stage: Stage) -> list[tuple[str, ...]]:
        """A refit keeps the views of the training images. Scenes in parts get theirs again, with all labels."""
        if not stage.refit or self._catalog.cuts:
            return [_splits(stage)]
        return [("train",), ("val", GAP)]

    def _encode(self, samples: Sequence[Sample], most: int, enough: Callable[[int], bool] | None = None) -> list[View]:
        """Choose views and cache their tokens."""
        plan = self._plan
        if plan.view:
            views = random_views(samples, self.pixels, min(plan.view, plan.model.tile), plan.augment, plan.seed)
        else:
            views = grid_views(samples, self.pixels, plan.model.tile, plan.augment)
        expected = min(most, plan.cached_views) if enough else most
        return self._feature_store().fill(islice(views, most), self.pixels, expected, enough)


def _splits(stage: Stage) -> tuple[str, ...]:
    return Catalog.REFITTED if stage.refit else ("train",)


def _area(samples: Sequence[Sample]) -> int:
    return sum(sample.height * sample.width for sample in samples)
