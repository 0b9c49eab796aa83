"""The score on the tiles that are watched during training."""

import numpy as np
import torch

from maskwright import kit
from maskwright.models.segmenter import Segmenter
from maskwright.prediction.model import as_batch
from maskwright.prediction.tiler import blend
from maskwright.schema.plan import Precision
from maskwright.scoring.accumulator import new_matrix
from maskwright.training.feeds import Feeds


@torch.no_grad()
def validate(model: Segmenter, feeds: Feeds, precision: Precision, *, cached: bool) -> float | None:
    """mIoU. With `cached`, an encoder's tokens come from the cache. Every process must call."""
    spec, classes, device = model.card.model, model.card.classes, model.mean.device
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16

    def forward(pixels: np.ndarray) -> torch.Tensor:
        context = feeds.context(pixels) if cached and model.encoder is not None else None
        with torch.autocast(device.type, dtype, enabled=precision != "fp32"):
            return model(as_batch(pixels).to(device), context)[0]

    model.eval()
    matrix = new_matrix(classes)
    for region in kit.shard(feeds.validation):
        pixels, labels = feeds.pixels.read(region)
        read = lambda window, pixels=pixels: pixels[window.slices]  # noqa: E731
        for part in blend(read, forward, labels.shape, len(classes), spec.tile, spec.overlap):
            matrix.update(part.indices(), labels[part.window.slices])
    model.train()
    return matrix.compute().miou
