"""The score on the tiles that are watched during training."""

import numpy as np
import torch

from maskwright import kit
from maskwright.models.inference import Arithmetic, FastModel
from maskwright.models.inputs import as_batch
from maskwright.models.segmenter import Segmenter
from maskwright.prediction.predictor import Predictor, as_forward
from maskwright.schema.plan import Precision, Stage
from maskwright.training.feeds import Feeds


@torch.no_grad()
def validate(model: Segmenter, feeds: Feeds, stage: Stage, precision: Precision) -> float | None:
    """mIoU. Every process must call."""
    feeds.complete_model()  # An int8 model is scored as it would be saved.
    fast = FastModel(model, Arithmetic.in_training(model, precision))

    def with_cached_context(pixels: np.ndarray) -> torch.Tensor:
        return fast(as_batch(pixels), feeds.context(pixels))[0]

    card = model.card
    predictor = Predictor(
        card, with_cached_context if model.family.uses_cached_tokens(stage) else as_forward(fast, card)
    )
    matrix = predictor.target.confusion_matrix()
    for tile in kit.shard(feeds.validation_tiles):
        pixels, labels = feeds.pixels.read(tile)
        for prediction in predictor.blend_array(pixels):
            matrix.update(prediction.indices, labels[prediction.box])
    model.train()
    if not model.family.uses_cached_tokens(stage):  # The encoder goes on changing.
        model.forget_byte_grids()
    return matrix.compute().miou
