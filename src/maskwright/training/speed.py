"""Timing a few real steps on throw-away models, so that a budget can become a number of steps."""

import copy
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from maskwright import kit
from maskwright.models.heads import CELLS
from maskwright.models.presets import TRANSFORMERS
from maskwright.models.segmenter import Segmenter, place
from maskwright.planning.profile import card_of
from maskwright.sampling.crops import Batch, Crops, Source
from maskwright.sampling.features import FeatureStore
from maskwright.sampling.pixels import PixelStore
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Augment, ModelSpec, Precision, Stage
from maskwright.support.cache import ArrayCache
from maskwright.training.feeds import CropFeed, pixel_sources
from maskwright.training.memory import fit_micro_batch, split
from maskwright.training.stage import least_batch, make_steps


def best_precision(device: torch.device) -> Precision:
    """bfloat16 where all hardware computes in it, float16 on older GPUs, and else float32. Every process must call."""
    if device.type == "cuda":
        return "bf16" if all(kit.gather(torch.cuda.is_bf16_supported(including_emulation=False))) else "fp16"
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return "bf16" if all(kit.gather(device.type == "cpu" and native)) else "fp32"


class MeasuredSpeed:
    """Every process must ask the same questions, and all get the same answers."""

    def __init__(
        self,
        catalog: Catalog,
        device: torch.device,
        precision: Precision,
        deadline: float,
        custom: nn.Module | None,
        micro_batch: int | None,
    ) -> None:
        self._catalog, self._device, self._precision, self._deadline = catalog, device, precision, deadline
        self._custom, self._micro_batch = custom, micro_batch
        self._store = PixelStore(catalog, ArrayCache())
        self._model: Segmenter | None = None
        self._known: dict[object, float] = {}
        self._patience = min(max(0.006 * self.left(), 0.4), 8.0)

    def left(self) -> float:
        return min(kit.gather(self._deadline - time.monotonic()))

    def _build(self, spec: ModelSpec) -> Segmenter:
        card = card_of(self._catalog, spec)
        if self._model is None or self._model.card.model.detail != spec.detail:
            self._model = place(Segmenter(card, load=True, custom=copy.deepcopy(self._custom)), self._device)
        self._model.card = card
        if self._model.encoder is not None:
            self._model.encoder.spec = spec
        return self._model

    def _time(self, work: Callable[[int], object], warmup: int) -> float:
        """The mean of the faster four fifths of the calls: a hiccup in so short a probe would cost the whole run."""
        timer = kit.Timer(device=self._device, warmup=warmup)
        for call in range(2000):
            with timer:
                work(call)
            if call > warmup and min(kit.gather(timer.total)) > self._patience:
                break
        times = sorted(timer.times)
        return max(kit.gather(float(np.mean(times[: math.ceil(0.8 * len(times))]))))

    def encode(self, spec: ModelSpec, height: int, width: int) -> float:
        key = (spec.encoder, spec.grid(height, width))
        if key not in self._known:
            features = FeatureStore(self._build(spec), None, self._device, self._precision)
            pixels = np.random.default_rng(0).integers(
                256, size=(height, width, len(self._catalog.bands.chosen)), dtype=np.uint8
            )
            self._known[key] = self._time(lambda _: features.tokens(pixels), 1) / kit.world_size() + 0.008
        return self._known[key]

    def step(self, spec: ModelSpec, stage: Stage) -> float:
        key = (
            stage.kind,
            stage.batch,
            stage.crop,
            stage.kind != "head" and spec.detail,
            stage.kind == "whole" and spec.scale,
        )
        if key not in self._known:
            model = self._build(spec)
            pixels, least = np.ones(len(self._catalog.classes)), least_batch(spec, stage)
            steps_of = partial(make_steps, stage=stage, pixels=pixels, device=self._device, precision=self._precision)
            batch = self._tokens(spec, stage) if stage.kind == "head" else self._crops(model, stage)
            most = self._micro_batch
            if most is None and self._device.type == "cuda":
                most = fit_micro_batch(model, partial(steps_of, alone=True), batch(0), least)
            steps, most = steps_of(model), None if stage.kind == "head" else most
            self._known[key] = self._time(lambda call: steps.train(*split(batch(call), most, least)), 2) * 1.03
        return self._known[key]

    def _tokens(self, spec: ModelSpec, stage: Stage) -> Callable[[int], Batch]:
        assert spec.encoder is not None
        shape, size = TRANSFORMERS[spec.encoder], len(kit.shard(range(stage.batch)))
        tokens = torch.randn(size, shape.width * len(shape.taps)).half()
        labels = torch.randint(len(self._catalog.classes), (size, CELLS**2), dtype=torch.int16)
        return lambda _: ((tokens[torch.randperm(size)],), labels)

    def _crops(self, model: Segmenter, stage: Stage) -> Callable[[int], Batch]:
        sources = pixel_sources([sample for sample in self._catalog.split("train") if sample.pixels.any()][:2])[:2]
        if stage.kind == "detail" and model.encoder is not None:
            shape = (
                *(side * CELLS for side in model.card.model.grid(*[model.card.model.tile] * 2)),
                len(model.card.classes),
            )
            sources = [Source(source.region, source.counts, np.full(shape, -1, np.float16)) for source in sources]
        share = range(max(-(-stage.batch // kit.world_size()), least_batch(model.card.model, stage)))
        crops = Crops(sources, self._store, model.card, Augment(), stage.crop, (0,))
        return CropFeed(crops, stage.batch, share).__getitem__
