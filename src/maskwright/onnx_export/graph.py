"""A model as one ONNX file, checked against PyTorch."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import torch

from maskwright.errors import MaskwrightError
from maskwright.models.portable import portable
from maskwright.models.segmenter import Segmenter
from maskwright.prediction.onnx_runtime import METADATA, need, start_session
from maskwright.schema.card import Card

_CHECKED_SHAPES = ((2, 96, 160), (1, 65, 97), (1, 291, 233), (1, 5, 3))
_TOLERANCE = 1e-3
"""Of the largest logit. float32 sums in another order differ by far less."""


def to_onnx(model: Segmenter) -> Any:
    """From `pixels`, raw float32 [batch, bands, height, width] with NaN for no data, to `logits`. All sizes are free."""
    for name in ("onnx", "onnxscript", "onnxruntime"):
        need(name)
    free = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Traced apart, because smp pools in a way that fixes the size if it sees that ONNX is asking.
            example, sizes = _pixels(model.card, 2, 277, 331), {0: free, 2: free, 3: free}
            traced = torch.export.export(portable(model), (example,), dynamic_shapes=(sizes,), strict=False)
            program = torch.onnx.export(
                traced, input_names=["pixels"], output_names=["logits"], opset_version=18, dynamo=True, verbose=False
            )
    except Exception as error:  # Tracing passes on whatever an encoder's own code raises.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise MaskwrightError(f"This model cannot be exported ({cause}). `distill` makes one that can.") from error
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    for part in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    del graph.value_info[:]  # The sizes that tracing assumed do not hold for small images.
    for value in (graph.input[0], graph.output[0]):
        for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
            value.type.tensor_type.shape.dim[axis].dim_param = name
    embed_card(proto, model.card)
    return proto


def embed_card(proto: Any, card: Card) -> None:
    need("onnx").helper.set_model_props(
        proto, {METADATA: json.dumps({"format": card.FORMAT, **card.model_dump(mode="json")})}
    )


def _pixels(card: Card, batch: int, height: int, width: int) -> torch.Tensor:
    """Smooth noise, with the training images' mean and spread."""
    coarse = torch.randn(batch, len(card.mean), 9, 11, generator=torch.Generator().manual_seed(height))
    noise = torch.nn.functional.interpolate(coarse, (height, width), mode="bicubic")
    return noise * torch.tensor(card.std).view(-1, 1, 1) + torch.tensor(card.mean).view(-1, 1, 1)


@torch.no_grad()
def check_export(model: Segmenter, content: bytes) -> tuple[float, float]:
    """The share of pixels with the same class, and the largest difference in logits, at sizes that were not traced."""
    session = start_session(content, torch.device("cpu"))
    same, total, worst = 0, 0, 0.0
    for shape in _CHECKED_SHAPES:
        pixels = _pixels(model.card, *shape)
        pixels[0, :, 0, 0] = torch.nan
        expected = model(pixels).numpy()
        try:
            found = session.run(None, {"pixels": pixels.numpy()})[0]
            difference = float(np.abs(found - expected).max()) if found.shape == expected.shape else np.inf
        except Exception:  # ONNX Runtime's errors share no type.
            difference = np.inf
        if not difference <= _TOLERANCE * max(np.abs(expected).max(), 1):
            raise MaskwrightError(
                f"The exported model differs from PyTorch by {difference:.3g} at {shape[1]}x{shape[2]} pixels, "
                "so nothing was written. `distill` makes a model that can be exported."
            )
        same, total = same + int((found.argmax(1) == expected.argmax(1)).sum()), total + int(np.prod(shape))
        worst = max(worst, difference)
    return same / total, worst
