"""Validation during training: the score by which weights are chosen."""

import numpy as np
import torch

from maskwright import kit
from maskwright.errors import count
from maskwright.inference.predictor import Predictor, as_forward
from maskwright.models.fast_model import FastModel
from maskwright.models.segmenter import Segmenter, as_batch
from maskwright.schema.plan import Plan, Stage
from maskwright.schema.run_folder import Run
from maskwright.training.feeds import Feeds


class Validator:
    """Scores a run's model, as it is at the time, on the validation tiles. Every process must call each method."""

    def __init__(self, run: Run, plan: Plan, model: Segmenter, feeds: Feeds) -> None:
        self._run, self._plan, self._model, self._feeds = run, plan, model, feeds
        self.key = "val_miou"
        """Of the score in the log."""

    def describe(self, score: float | None) -> str:
        return f"mIoU {100 * (score or 0):.1f} on {count(len(self._feeds.validation_tiles), 'validation tile')}"

    @torch.no_grad()
    def score(self, stage: Stage) -> float | None:
        model, feeds = self._model, self._feeds
        fast = FastModel(model, self._plan.precision)

        def with_cached_context(pixels: np.ndarray) -> torch.Tensor:
            return fast(as_batch(pixels), feeds.context(pixels))[0]

        config = model.config
        predictor = Predictor(
            config, with_cached_context if model.family.uses_cached_tokens(stage) else as_forward(fast, config)
        )
        matrix = predictor.target.confusion_matrix()
        for tile in kit.shard(feeds.validation_tiles):
            pixels, labels = feeds.pixels.read(tile)
            for prediction in predictor.blend_array(pixels):
                matrix.update(prediction.indices, labels[prediction.box])
        model.train()
        return matrix.compute().miou
