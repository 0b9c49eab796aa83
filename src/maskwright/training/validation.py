"""Validation during training: the score by which weights are chosen, and what is fitted to the validation tiles."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from maskwright import kit
from maskwright.confusion import Metrics
from maskwright.errors import some
from maskwright.inference.predictor import Predictor, as_forward
from maskwright.models.fast_model import FastModel
from maskwright.models.segmenter import Segmenter, as_batch
from maskwright.schema.classes import IGNORE
from maskwright.schema.metrics import CASE_DICE, FOREGROUND_IOU, MIOU, OBJECT_F1, overlap_metric, percent
from maskwright.schema.model_config import ModelConfig, PostProcessingConfig
from maskwright.schema.plan import Plan, Stage
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.sample import SPARSE_FRACTION
from maskwright.scoring.calibration import fit_temperature
from maskwright.scoring.matching import Numbers
from maskwright.support.arrays import on_host
from maskwright.support.console import say
from maskwright.training.components import classes_of_one_component
from maskwright.training.feeds import Feeds
from maskwright.training.postprocessing import THRESHOLDS, TileBasins, fit_postprocessing, tally, tile_basins, unfitted
from maskwright.training.store import Region
from maskwright.training.thresholds import LogitHistogram

_FITTED = ("temperature", "thresholds", "postprocessing")
_MAX_FITTED_PIXELS = 1 << 23
"""Post-processing is fitted on no further tiles, so that it takes a second or two."""
_MAX_CALIBRATED_PIXELS = 1 << 21
_MAX_CALIBRATED_VALUES = 1 << 19
_FRACTION_FOR_COMPONENTS = 0.03
"""Of the pixels that a run trains on, so many may be predicted to decide on components."""


def _case_of(tile: Region) -> object:
    """An image or a volume. The held-out parts of a scene lie apart, so there each tile counts."""
    return tile if tile.sample.side else tile.sample.name


class Validator:
    """Scores a run's model, as it is at the time, on the validation tiles. Every process must call each method."""

    def __init__(self, run: Run, plan: Plan, model: Segmenter, feeds: Feeds) -> None:
        self._run, self._plan, self._model, self._feeds = run, plan, model, feeds
        self._by_objects = plan.validates_objects and model.target.has_instances
        self.key = "val_object_f1" if self._by_objects else "val_miou"
        """Of the score in the log."""
        self.criterion = OBJECT_F1 if self._by_objects else MIOU
        self.latest = ""
        """The last validation, in the metric that the final scores lead with. That need not be the `criterion`."""

    def score(self, stage: Stage) -> float | None:
        tiles = self._feeds.validation_tiles
        if self._by_objects:
            score = tally(self._basins(stage, tiles, THRESHOLDS[:1]), unfitted(self._smallest_object())).f1
            self.latest = f"val {OBJECT_F1} {percent(score)}"
        else:
            metrics = self._metrics(stage, tiles)
            score, self.latest = metrics.miou, f"val {self._headline(metrics)}"
        self._model.train()
        return score

    def _headline(self, metrics: Metrics) -> str:
        classes = self._model.config.classes
        foreground = len(classes) - (classes.sure_background != IGNORE)
        name = overlap_metric(len(classes), foreground, of_volumes=self._plan.model.volume is not None)
        if name == CASE_DICE:  # Tiles are no cases, so they are pooled.
            background = None if classes.background == IGNORE else classes.background
            return f"Dice {percent(replace(metrics, background=background).mean_dice)}"
        if name == FOREGROUND_IOU:
            index = 1 - classes.background
            return f"{FOREGROUND_IOU} {percent(metrics.iou[index])}, Dice {percent(metrics.dice[index])}"
        return f"{MIOU} {percent(metrics.miou)}"

    def complete_model(self) -> None:
        """Fit the model's temperature, thresholds and post-processing. Call before it is saved, before a refit and after it."""
        model, before_refit = self._model, self._run.held_out_model
        if kit.on_first(lambda: is_saved(before_refit)):  # A refit learns the validation tiles by heart.
            fitted = kit.on_first(lambda: ModelConfig.in_folder(before_refit))
            model.config = model.config.replace(**{name: getattr(fitted, name) for name in _FITTED})
            return
        if model.target.is_multi_label:
            self._fit_thresholds()
        else:
            model.config = model.config.replace(temperature=self._fit_temperature())
        if model.config.classes.empty_label != IGNORE:
            settings = self._fit_postprocessing() if model.target.has_instances else self._fit_components()
            if settings:
                say(f"Post-processing: {settings}")
            model.config = model.config.replace(postprocessing=settings)
        model.train()

    def _tiles_to_fit(self, most_pixels: int) -> list[Region]:
        tiles = self._feeds.validation_tiles if self._plan.validations else []
        pixels_before = accumulate((tile.area for tile in tiles), initial=0)
        return [tile for tile, before in zip(tiles, pixels_before, strict=False) if before < most_pixels]

    @torch.no_grad()
    def _fit_temperature(self) -> float | None:
        """None without validation. Strokes keep away from edges, where the errors are, and cannot calibrate either."""
        tiles, found = self._tiles_to_fit(_MAX_CALIBRATED_PIXELS), {}
        predictor, area = self._predictor(self._plan.last_before_refit), sum(tile.area for tile in tiles)
        stride = 1 + 2 * (area * len(self._model.config.classes) // _MAX_CALIBRATED_VALUES)
        for place in kit.shard(range(len(tiles))):
            pixels, labels = self._feeds.pixels.read(tiles[place])
            for number, part in enumerate(predictor.blend_array(pixels)):
                truth, logits = labels[part.box].ravel()[::stride], on_host(part.logits().flatten(1)[:, ::stride])
                found[place, number] = logits[:, truth != IGNORE], truth[truth != IGNORE]
        parts = sorted(item for shard in kit.gather(found) for item in shard.items())
        if sum(len(truth) for _, (_, truth) in parts) * stride <= SPARSE_FRACTION * area:
            return None
        return fit_temperature(
            *(np.concatenate(arrays, -1) for arrays in zip(*(pair for _, pair in parts), strict=True))
        )

    @torch.no_grad()
    def _fit_thresholds(self) -> None:
        """With the temperature, from one pass. Without validation, all stay at 0.5."""
        config, predictor = self._model.config, self._predictor(self._plan.last_before_refit)
        tiles = self._tiles_to_fit(_MAX_FITTED_PIXELS)
        cases = list(dict.fromkeys(map(_case_of, tiles)))
        own, total = (LogitHistogram(config.classes, len(cases)) for _ in range(2))
        for tile in kit.shard(tiles):
            pixels, labels = self._feeds.pixels.read(tile)
            own.add_tile(cases.index(_case_of(tile)), predictor.blend_array(pixels), labels)
        for histogram in kit.gather(own):
            total.add(histogram)
        if temperature := total.temperature():
            thresholds = total.thresholds(temperature)
            self._model.config = config.replace(temperature=temperature, thresholds=thresholds)
            shown = (f"{name} {value:.2f}" for name, value in zip(config.classes.names, thresholds, strict=True))
            say(f"Thresholds, fitted on validation: {some(shown, 8)}.")

    def _fit_components(self) -> PostProcessingConfig | None:
        if not self._plan.validations:
            return None
        plan, model = self._plan, self._model
        if model.family.uses_cached_tokens(self._plan.last_before_refit):
            pixels = plan.cached_views * (plan.view or plan.model.tile) ** 2
        else:
            pixels = sum(stage.steps * stage.batch_pixels for stage in plan.stages if not stage.is_on_tokens)
        predictor = Predictor(model.config, as_forward(FastModel(model, plan.precision), model.config))
        classes = classes_of_one_component(predictor, self._feeds.as_read, _FRACTION_FOR_COMPONENTS * pixels)
        return PostProcessingConfig(largest_only=classes) if classes else None

    def _fit_postprocessing(self) -> PostProcessingConfig:
        """A volume's tiles are resampled or sliced, so they would not show the objects that prediction finds."""
        if self._plan.model.volume or not self._plan.validations:
            return unfitted(self._smallest_object())
        basins = self._basins(self._plan.last_before_refit, self._tiles_to_fit(_MAX_FITTED_PIXELS), THRESHOLDS)
        return fit_postprocessing(basins, self._smallest_object())

    def _smallest_object(self) -> int:
        """In all that the run trains on, or 0."""
        sizes = (sample.smallest_object for sample in self._feeds.samples(self._plan.stages[-1]))
        return min(filter(None, sizes), default=0)

    def _predictor(self, stage: Stage) -> Predictor:
        model, config = self._model, self._model.config
        fast = FastModel(model, self._plan.precision)

        def with_cached_context(pixels: np.ndarray) -> torch.Tensor:
            return fast(as_batch(pixels), self._feeds.context(pixels))[0]

        return Predictor(
            config, with_cached_context if model.family.uses_cached_tokens(stage) else as_forward(fast, config)
        )

    @torch.no_grad()
    def _metrics(self, stage: Stage, tiles: Sequence[Region]) -> Metrics:
        predictor = self._predictor(stage)
        matrix = predictor.target.confusion_matrix()
        for tile in kit.shard(tiles):
            pixels, labels = self._feeds.pixels.read(tile)
            for prediction in predictor.blend_array(pixels):
                matrix.update(prediction.indices, labels[prediction.box])
        return matrix.compute()

    @torch.no_grad()
    def _basins(self, stage: Stage, tiles: Sequence[Region], thresholds: Sequence[float | None]) -> list[TileBasins]:
        """Those of all processes, in the order of the tiles."""
        predictor, found = self._predictor(stage), {}
        for place in kit.shard(range(len(tiles))):
            arrays = self._feeds.pixels.arrays(tiles[place])
            assert arrays.instances is not None
            truth = Numbers(arrays.instances, arrays.labels)
            found[place] = tile_basins(predictor.blend_array(arrays.pixels), truth, thresholds)
        found = {place: basins for shard in kit.gather(found) for place, basins in shard.items()}
        return [found[place] for place in range(len(tiles))]
