"""The score on the tiles that are watched during training."""

import numpy as np
import torch

from maskwright import kit
from maskwright.models.inference import Arithmetic, FastModel
from maskwright.models.inputs import as_batch
from maskwright.models.segmenter import Segmenter
from maskwright.prediction.predictor import Predictor, as_forward
from maskwright.sampling.patches import cut
from maskwright.sampling.volumes import Prepared
from maskwright.schema.plan import ModelSpec, Precision, Stage
from maskwright.training.feeds import Feeds


@torch.no_grad()
def validate(model: Segmenter, feeds: Feeds, stage: Stage, precision: Precision) -> float | None:
    """mIoU. Every process must call."""
    feeds.complete_model()  # An int8 model is scored as it would be saved.
    fast = FastModel(model, Arithmetic.in_training(model, precision))

    def with_cached_context(pixels: np.ndarray) -> torch.Tensor:
        return fast(as_batch(pixels), feeds.context(pixels))[0]

    card = model.card
    predictor = Predictor(card, with_cached_context if feeds.uses_cached_tokens(stage) else as_forward(fast, card))
    matrix = predictor.target.confusion_matrix()
    for tile in kit.shard(feeds.validation_tiles):
        if card.model.is_3d:
            pixels, labels = _around_labels(feeds.pixels.volume(tile.sample), card.model)
        else:
            pixels, labels = feeds.pixels.read(tile)
        for prediction in predictor.blend_array(pixels):
            matrix.update(prediction.indices, labels[prediction.box])
    model.train()
    if not feeds.uses_cached_tokens(stage):  # The encoder goes on changing.
        model.forget_byte_grids()
    return matrix.compute().miou


def _around_labels(volume: Prepared, spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """One tile."""
    assert spec.volume is not None
    shape = np.array(volume.labels.shape)
    size = np.minimum(shape, (spec.volume.depth, spec.tile, spec.tile))
    centre = np.median(volume.points[:, 1:], axis=0) if len(volume.points) else shape / 2
    return cut(volume, (centre - size / 2).clip(0, shape - size), size)
