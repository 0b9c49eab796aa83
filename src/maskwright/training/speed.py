"""Timing a few real steps on throw-away models, so that a budget can become a number of steps."""

import copy
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from maskwright import kit
from maskwright.distributed.launcher import usable_cores
from maskwright.models.encoders import encoder_of, token_grid
from maskwright.models.hub import WeightsUnavailable
from maskwright.models.kernels import has_bfloat16
from maskwright.models.networks.heads import CELLS
from maskwright.models.segmenter import Segmenter, place
from maskwright.planning.machine import choose_precision
from maskwright.planning.normalisation import card_of
from maskwright.prediction.predictor import Predictor
from maskwright.prediction.rate import seconds_per_image
from maskwright.sampling.batch import Batch
from maskwright.sampling.crops import CropSampler, pixel_sources
from maskwright.sampling.features import FeatureStore
from maskwright.sampling.pixels import PixelStore
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Augment, ModelSpec, Precision, Stage
from maskwright.schema.profile import Size
from maskwright.support.cache import ArrayCache
from maskwright.training.loader import CropFeed, custom_augment, loader_workers, pinned
from maskwright.training.losses import make_objective
from maskwright.training.micro_batches import micro_batches, most_at_once
from maskwright.training.options import Options
from maskwright.training.stage import make_steps
from maskwright.training.trial import scores_by_depth

_PROBE_SHARE = 0.002
"""Of the budget, for each probe, within the next two limits in seconds. Stages correct it as they run."""
_LEAST_PROBE = 0.3
_MOST_PROBE = 8.0
_MOST_CALLS = 2000
_TRUSTED_SHARE = 0.8
"""The slowest calls are left out: a hiccup in so short a probe would cost the whole run."""
_TILE_OVERHEAD = 0.008
"""Seconds to read a tile, hash it and cache its tokens."""
_LOOP_OVERHEAD = 1.03
"""What logging and looking for signals add to a step."""
_PROBED_BLOCKS = 2
_ASKING_SPACING = 4


def best_precision(device: torch.device) -> Precision:
    """The one that suits the hardware of all processes. Every process must call."""
    return choose_precision(gpu=device.type == "cuda", native_bf16=all(kit.gather(has_bfloat16(device))))


def _architecture(spec: ModelSpec) -> dict[str, object]:
    return spec.model_dump(exclude={"scale", "tile", "overlap"})


def _cores_of_process() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class MeasuredSpeed:
    """The planner's Speed. Every process must ask the same questions, and all get the same answers."""

    def __init__(
        self,
        catalog: Catalog,
        device: torch.device,
        precision: Precision,
        options: Options,
        *,
        left: Callable[[], float],
        download: Callable[[ModelSpec], None],
    ) -> None:
        """`left` gives the seconds of the budget that remain. `download` fetches weights, and stops that clock."""
        self._catalog = catalog
        self._device = device
        self._precision = precision
        self._left = left
        self._download = download
        self._options = options
        self._store = PixelStore(catalog, ArrayCache(), custom_augment(options, catalog))
        self._model: Segmenter | None = None
        self._measured: dict[object, float] = {}
        self._probe_seconds = min(max(_PROBE_SHARE * self.left(), _LEAST_PROBE), _MOST_PROBE)

    def left(self) -> float:
        return min(kit.gather(self._left()))

    def encode(self, spec: ModelSpec, height: int, width: int) -> float:
        key = (spec.encoder, spec.blocks, token_grid(spec, height, width))
        if key not in self._measured:
            self._measured[key] = self._time_encoder(self._model_for(spec), height, width)
        return self._measured[key]

    def step(self, spec: ModelSpec, stage: Stage) -> float:
        # A field that does not bear on this kind of stage must not cause another probe.
        detail = None if stage.is_on_tokens else spec.detail
        scale = spec.scale if stage.is_end_to_end else None
        key = (spec.encoder, spec.blocks, stage.kind, stage.batch, stage.crop_shape, detail, scale)
        if key not in self._measured:
            self._measured[key] = self._time_step(self._model_for(spec), stage)
        return self._measured[key]

    def predict(self, spec: ModelSpec, size: Size) -> float:
        """For one image, in the first process."""
        predictor = Predictor.of(self._model_for(spec), self._device)
        return kit.on_first(lambda: seconds_per_image(predictor, size))

    def trial(self, spec: ModelSpec, depths: tuple[int, ...]) -> dict[int, float]:
        """In the first process. An encoder that cannot be downloaded is not tried."""
        try:
            model = self._model_for(spec)
        except WeightsUnavailable:
            return {}
        samples = self._catalog.split("train")
        return kit.on_first(lambda: scores_by_depth(model, self._precision, samples, self._store, depths))

    def _model_for(self, spec: ModelSpec) -> Segmenter:
        """Another scale or tile needs no other weights."""
        if self._model is None or _architecture(self._model.card.model) != _architecture(spec):
            self._download(spec)
            model = Segmenter(card_of(self._catalog, spec), load=True, custom=copy.deepcopy(self._options.module))
            self._model = place(model, self._device)
            if model.needs_byte_grids:  # Any will do for timing.
                side = 2 * encoder_of(spec).stride
                model.measure_byte_grids([torch.rand(1, model.card.channels, side, side)])
        self._model.respecify(spec)
        return self._model

    def _time_encoder(self, model: Segmenter, height: int, width: int) -> float:
        features = FeatureStore(model, None, self._precision)
        shape = (height, width, model.card.channels)
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        seconds = self._time(lambda _: features.tokens(pixels), warmup=1)
        return seconds / kit.world_size() + _TILE_OVERHEAD

    def _time_step(self, model: Segmenter, stage: Stage) -> float:
        objective = make_objective(model.target, stage, np.ones(len(self._catalog.classes)), self._device)
        batch_at = self._token_batches(model, stage) if stage.is_on_tokens else self._crop_batches(model, stage)
        most = most_at_once(model, stage, objective, self._precision, batch_at(0), asked=self._options.micro_batch)
        least = model.family.least_batch(stage)
        steps = make_steps(model, stage, objective, self._precision)

        def train(batch: Batch) -> None:
            steps.train(*micro_batches(batch, most, least))

        if stage.is_on_tokens or not self._workers:
            return _LOOP_OVERHEAD * self._time(lambda step: train(batch_at(step)), warmup=2)
        # Workers make the next batches during a step, so the slower of the two sets the pace.
        (ready,) = pinned([batch_at(0)], self._device)
        loading = self._time(batch_at, warmup=1) / min(self._workers, _cores_of_process())
        return _LOOP_OVERHEAD * max(self._time(lambda _: train(ready), warmup=2), loading)

    @cached_property
    def _workers(self) -> int:
        return loader_workers(self._options, self._device)

    def _time(self, work: Callable[[int], object], warmup: int) -> float:
        """The mean time of a call, in the slowest process."""
        timer = kit.Timer(device=self._device, warmup=warmup)
        for call in range(_MOST_CALLS):
            with timer:
                work(call)
            # Reading the timer waits for the device, so a quick one is asked seldom and its queue stays full.
            is_asked = call > warmup and call % max(1, call // _ASKING_SPACING) == 0
            if is_asked and min(kit.gather(timer.total)) > self._probe_seconds:
                break
        fastest = sorted(timer.times)[: math.ceil(_TRUSTED_SHARE * len(timer.times))]
        return max(kit.gather(float(np.mean(fastest))))

    def _token_batches(self, model: Segmenter, stage: Stage) -> Callable[[int], Batch]:
        """Random tokens, gathered anew for each step as from a pool."""
        size = len(kit.shard(range(stage.batch)))
        tokens = torch.randn(size, encoder_of(model.card.model).width).half()
        labels = torch.randint(len(self._catalog.classes), (size, CELLS**2), dtype=torch.int16)
        return lambda _: Batch(tokens=tokens[torch.randperm(size)], labels=labels)

    def _crop_batches(self, model: Segmenter, stage: Stage) -> Callable[[int], Batch]:
        """Real crops, with a made-up context if the stage takes one."""
        labelled = [sample for sample in self._catalog.split("train") if sample.pixels.any()]
        largest_share = range(max(math.ceil(stage.batch / kit.world_size()), model.family.least_batch(stage)))
        spec = model.card.model
        sources = pixel_sources(labelled[:_PROBED_BLOCKS])[:_PROBED_BLOCKS]
        if model.family.uses_cached_tokens(stage):
            rows, columns = token_grid(spec, spec.tile, spec.tile)
            context = np.full((rows * CELLS, columns * CELLS, len(model.card.classes)), -1, np.float16)
            sources = [replace(source, context=context) for source in sources]
        crops = CropSampler(sources, self._store, model.card, Augment(), stage.crop_shape, seed=(0,))
        return CropFeed(crops, stage.batch, largest_share).__getitem__
