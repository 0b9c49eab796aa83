"""What the planner measures: the speed of a few real steps on throw-away models, and a linear probe of an encoder's depths."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright import kit
from maskwright.inference.predictor import Predictor, seconds_per_image
from maskwright.models.encoders import encoder_of, token_grid
from maskwright.models.fast_model import frozen_encoder
from maskwright.models.hub import WeightsUnavailable
from maskwright.models.kernels import has_bfloat16
from maskwright.models.networks.heads import CELLS
from maskwright.models.segmenter import Segmenter, as_batch, place
from maskwright.models.stroke_classifier import fit_ridge
from maskwright.models.targets import Target
from maskwright.planning.inputs import choose_precision
from maskwright.planning.model_choice import TRIAL_TILES
from maskwright.planning.profile import model_config_of
from maskwright.schema.catalog import Catalog
from maskwright.schema.classes import IGNORE
from maskwright.schema.plan import Augment, ModelSpec, Precision, Stage
from maskwright.schema.profile import Size
from maskwright.schema.sample import Sample
from maskwright.support.arrays import checked, to_device
from maskwright.support.cache import ArrayCache
from maskwright.training.batch import Batch, Batches
from maskwright.training.feature_cache import FeatureStore
from maskwright.training.graphs import STEPS_BEFORE_REPLAY, GraphedSteps
from maskwright.training.loader import cores_of_process, custom_augment, loader_workers
from maskwright.training.options import Options
from maskwright.training.sampler import CropSampler
from maskwright.training.step import make_objective, make_steps, micro_batch_size, micro_batches
from maskwright.training.store import PixelStore
from maskwright.training.stream import Source, pixel_sources
from maskwright.training.token_pool import label_points
from maskwright.training.views import labelled_tiles

_TOKENS_PER_TILE = 300
_MIN_TOKENS = 500
"""In each half. Fewer, as from a few strokes, cannot rank encoders."""
_RIDGE_PENALTY = 0.05
_MIN_CLASS_FRACTION = 1e-4
_MIN_STD = 1e-2
_PROBE_FRACTION = 0.002
"""Of the budget, for each probe, within the next two limits in seconds. Stages correct it as they run."""
_MIN_PROBE = 0.3
_MAX_PROBE = 8.0
_MAX_CALLS = 2000
_TRUSTED_FRACTION = 0.8
"""The slowest calls are left out: a hiccup in so short a probe would cost the whole run."""
_TILE_OVERHEAD = 0.005
"""Seconds to read a tile, hash it and cache its tokens."""
_LOOP_OVERHEAD = 1.03
"""What logging and looking for signals add to a step."""
_PROBED_BLOCKS = 2
_MAX_PROBED_ARRIVALS = 32
_ASKING_SPACING = 4


class _Tokens(NamedTuple):
    by_depth: Tensor
    """[depth, token, width]."""
    labels: Tensor
    """[token, point]: the class indices on a fine grid under each token."""


@torch.no_grad()
def scores_by_depth(
    model: Segmenter, precision: Precision, samples: Sequence[Sample], store: PixelStore, depths: Sequence[int]
) -> dict[int, float]:
    """The mIoU with only so many blocks. Empty if the labels are too few. The model must have tokens."""
    encoder = frozen_encoder(model, precision)
    tiles = []
    for tile in islice(labelled_tiles(samples, store, model.config.model.tile), TRIAL_TILES):
        pixels, labels = store.read(tile)
        normalised = model.normalise(to_device(as_batch(pixels), model.device))
        tiles.append(_labelled(torch.cat(encoder.at_depths(normalised, depths)).cpu(), labels))
    if min(sum(len(tile.labels) for tile in tiles[start::2]) for start in (0, 1)) < _MIN_TOKENS:
        return {}
    points = torch.cat([tile.labels for tile in tiles])
    folds = torch.cat([torch.full((len(tile.labels),), number % 2) for number, tile in enumerate(tiles)])
    by_depth = torch.cat([tile.by_depth for tile in tiles], 1)
    return {
        depth: _cross_validated_miou(tokens, points, folds, model.target)
        for depth, tokens in zip(depths, by_depth, strict=True)
    }


def _labelled(tokens: Tensor, labels: np.ndarray) -> _Tokens:
    """Of tokens [depth, rows, columns, width], some that have a label, evenly spread."""
    _, rows, columns, _ = tokens.shape
    points = torch.tensor(label_points(labels, (rows, columns))).flatten(1).long()
    labelled = (points != IGNORE).any(1).nonzero()[:, 0]
    kept = labelled[np.linspace(0, len(labelled) - 1, min(len(labelled), _TOKENS_PER_TILE)).astype(int)]
    return _Tokens(tokens.flatten(1, 2)[:, kept], points[kept])


def _cross_validated_miou(tokens: Tensor, points: Tensor, folds: Tensor, target: Target) -> float:
    """Of ridge regression onto each token's fractions of the classes, with rare classes weighted up."""
    classes = target.classes
    counts = torch.zeros(len(points), 1 + classes.label_count).scatter_add_(1, points + 1, torch.ones(points.shape))
    labelled = counts[:, 1:].numpy()  # The first column counts the points without a label.
    fractions = torch.from_numpy(classes.by_class(labelled)) / points.shape[1]
    weights = F.normalize(fractions @ fractions.mean(0).clamp(min=_MIN_CLASS_FRACTION).rsqrt(), p=1, dim=0)
    ridge = fit_ridge(tokens / tokens.std(0).clamp(min=_MIN_STD), fractions, weights, folds, _RIDGE_PENALTY)
    # Over a half, an overlapping class is there. The likeliest of other classes stays the same.
    mask = checked(target.decode(ridge.held_out[:, : len(classes)].T.numpy() - 0.5))
    matrix = target.confusion_matrix()
    matrix.update(np.repeat(mask[..., None], points.shape[1], -1), points.short().numpy())
    return matrix.compute(all_processes=False).miou or 0.0


def best_precision(device: torch.device) -> Precision:
    """The one that suits the hardware of all processes. Every process must call."""
    return choose_precision(gpu=device.type == "cuda", native_bf16=all(kit.gather(has_bfloat16(device))))


def _architecture(spec: ModelSpec) -> dict[str, object]:
    return spec.model_dump(exclude={"scale", "tile", "overlap"})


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
        self._arrival_seconds: float | None = None
        self._probe_seconds = min(max(_PROBE_FRACTION * self.left(), _MIN_PROBE), _MAX_PROBE)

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
        key = (spec.encoder, spec.blocks, stage.kind, stage.batch, stage.window, stage.crop_shape, detail, scale)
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
        if self._model is None or _architecture(self._model.config.model) != _architecture(spec):
            self._download(spec)
            model = Segmenter(
                model_config_of(self._catalog, spec), load=True, custom=copy.deepcopy(self._options.module)
            )
            self._model = place(model, self._device)
        self._model.respecify(spec)
        return self._model

    def _time_encoder(self, model: Segmenter, height: int, width: int) -> float:
        features = FeatureStore(model, None, self._precision)
        shape = (height, width, model.config.channels)
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        seconds = self._time(lambda _: features.encode([pixels] * features.batch_size), warmup=1)
        return seconds / sum(kit.gather(features.batch_size)) + _TILE_OVERHEAD

    def _time_step(self, model: Segmenter, stage: Stage) -> float:
        objective = make_objective(model.target, stage, np.ones(self._catalog.classes.counted), self._device)
        with closing((self._token_batches if stage.is_on_tokens else self._crop_batches)(model, stage)) as batches:
            asked, least = self._options.micro_batch, model.family.least_batch(stage)
            most = micro_batch_size(model, stage, objective, self._precision, next(batches), asked=asked)
            steps = make_steps(model, stage, objective, self._precision, graph=self._options.allows_graphs)
            warmup = STEPS_BEFORE_REPLAY if isinstance(steps, GraphedSteps) else 2
            seconds = _LOOP_OVERHEAD * self._time(
                lambda _: steps.train(*micro_batches(next(batches), most, least)), warmup
            )
        if model.family.uses_cached_tokens(stage):
            return seconds
        loading = max(kit.gather(self._loading_seconds(model, stage)))
        # Workers load during the steps, so the slower of the two sets the pace.
        return max(seconds, loading / min(self._workers, cores_of_process())) if self._workers else seconds + loading

    def _loading_seconds(self, model: Segmenter, stage: Stage) -> float:
        """What one core takes to load a step's share of a set that streams through the pool, and else 0."""
        stream = self._sampler(self._sources, model, stage).stream
        if not stream.arrivals_per_crop or stream.keeps_all:
            return 0.0
        if self._arrival_seconds is None:
            started, arrivals = time.perf_counter(), 0
            while not arrivals or (
                arrivals < _MAX_PROBED_ARRIVALS and time.perf_counter() - started < self._probe_seconds
            ):
                stream.load([arrivals])
                arrivals += 1
            self._arrival_seconds = (time.perf_counter() - started) / arrivals
        return self._arrival_seconds * stream.arrivals_per_crop * stage.batch

    @cached_property
    def _sources(self) -> list[Source]:
        return pixel_sources(self._catalog.split("train"), self._store)

    def _sampler(self, sources: Sequence[Source], model: Segmenter, stage: Stage) -> CropSampler:
        return CropSampler(sources, self._store, model.config, Augment(), stage, (0,), self._device)

    @cached_property
    def _workers(self) -> int:
        return loader_workers(self._options, self._device)

    def _time(self, work: Callable[[int], object], warmup: int) -> float:
        """The mean time of a call, in the slowest process."""
        timer = kit.Timer(device=self._device, warmup=warmup)
        for call in range(_MAX_CALLS):
            with timer:
                work(call)
            # Reading the timer waits for the device, so a quick one is asked seldom and its queue stays full.
            is_asked = call > warmup and call % max(1, call // _ASKING_SPACING) == 0
            if is_asked and min(kit.gather(timer.total)) > self._probe_seconds:
                break
        fastest = sorted(timer.times)[: math.ceil(_TRUSTED_FRACTION * len(timer.times))]
        return max(kit.gather(float(np.mean(fastest))))

    def _token_batches(self, model: Segmenter, stage: Stage) -> Batches:
        """Random tokens, gathered anew for each step as from a pool."""
        size, side = len(kit.shard(range(stage.windows))), stage.window
        tokens = torch.randn(size, side, side, encoder_of(model.config.model).width).half()
        labels = torch.randint(self._catalog.classes.label_count, (size, side * CELLS, side * CELLS), dtype=torch.int16)
        pixels = model.token_head.pixels_under(torch.randn(size, model.config.channels, side, side), side, side)
        batch = Batch(tokens=tokens, pixels=pixels, labels=labels).to(self._device)
        while True:
            yield batch.map(torch.clone)

    def _crop_batches(self, model: Segmenter, stage: Stage) -> Batches:
        """Real crops from a few blocks, with a made-up context if the stage takes one."""
        spec, labelled = model.config.model, [one for one in self._catalog.split("train") if one.pixels.any()]
        sources = [one for one in pixel_sources(labelled[:_PROBED_BLOCKS], self._store) if one.counts.any()]
        sources = sources[:_PROBED_BLOCKS]
        if model.family.uses_cached_tokens(stage):
            rows, columns = token_grid(spec, spec.tile, spec.tile)
            context = torch.full((rows * CELLS, columns * CELLS, len(model.config.classes)), -1, dtype=torch.float16)
            sources = [replace(source, context=context) for source in sources]
        largest_shard = range(max(math.ceil(stage.batch / kit.world_size()), model.family.least_batch(stage)))
        sampler = self._sampler(sources, model, stage.replace(batch=max(stage.batch, len(largest_shard))))
        return sampler.batches(range(2 * _MAX_CALLS), self._workers, largest_shard)
