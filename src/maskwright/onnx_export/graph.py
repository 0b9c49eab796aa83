"""A model as one ONNX file, checked against PyTorch."""

import json
import logging
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from maskwright.errors import MaskwrightError
from maskwright.models.portable import portable
from maskwright.models.segmenter import Segmenter
from maskwright.prediction.onnx_runtime import METADATA, import_extra, outputs_of, start_session
from maskwright.schema.card import Card


class _Shape(NamedTuple):
    batch: int
    height: int
    width: int
    slices: int
    """For a 3-D network."""


class ExportCheck(NamedTuple):
    agreement: float
    """The share of pixels with the same class."""
    largest_difference: float
    """Between logits."""


_OPSET = 18
_FREE_AXES = {0: "batch", 2: "height", 3: "width"}
_FREE_AXES_IN_3D = {0: "batch", 2: "slices", 3: "height", 4: "width"}
_SHRUNK_IN_3D = 4
_TRACED_SHAPE = _Shape(2, 277, 331, 67)
"""No side is a multiple of any stride, so that tracing takes no shortcut that other sizes lack."""
_CHECKED_SHAPES = (_Shape(2, 96, 160, 16), _Shape(1, 65, 97, 9), _Shape(1, 291, 233, 35), _Shape(1, 5, 3, 2))
_NOISE_GRID = (9, 11)
_TOLERANCE = 1e-3
"""Of the largest logit. float32 sums in another order differ by far less."""
_MOST_CAUSE_CHARACTERS = 300


def to_onnx(model: Segmenter) -> Any:
    """From `pixels`, raw float32 [batch, bands, height, width] with NaN for no data, to `logits`. All sizes are free.

    Any extra channels of the model's target are further outputs.
    """
    for name in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(name)
    try:
        proto = _trace(model)
    except Exception as error:  # Tracing passes on whatever an encoder's own code raises.
        first_line, _, _ = str(error.__cause__ or error).strip().partition("\n")
        cause = first_line[:_MOST_CAUSE_CHARACTERS]
        raise MaskwrightError(f"This model cannot be exported ({cause}). `distill` makes one that can.") from error
    _clean(proto.graph, _free_axes(model.card))
    embed_card(proto, model.card)
    return proto


class _SplitOutputs(torch.nn.Module):
    """A model with a tensor for each of its target's outputs."""

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.model(pixels, with_depth=True).split(list(self.model.target.outputs.values()), 1)


def _trace(model: Segmenter) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example = _test_pixels(model.card, _TRACED_SHAPE)
    free_sizes = dict.fromkeys(_free_axes(model.card), torch.export.Dim.DYNAMIC)
    outputs = list(model.target.outputs)
    network = portable(model) if len(outputs) == 1 else _SplitOutputs(portable(model)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Traced apart, because smp pools in a way that fixes the size if it sees that ONNX is asking.
        traced = torch.export.export(network, (example,), dynamic_shapes=(free_sizes,), strict=False)
        program = torch.onnx.export(
            traced, input_names=["pixels"], output_names=outputs, opset_version=_OPSET, dynamo=True, verbose=False
        )
    assert program is not None
    return program.model_proto


def _free_axes(card: Card) -> dict[int, str]:
    return _FREE_AXES_IN_3D if card.model.is_3d else _FREE_AXES


def _clean(graph: Any, free_axes: dict[int, str]) -> None:
    """Remove what tracing left behind, and name the free axes."""
    for part in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    del graph.value_info[:]  # The sizes that tracing assumed do not hold for small images.
    for value in (graph.input[0], *graph.output):
        for axis, name in free_axes.items():
            value.type.tensor_type.shape.dim[axis].dim_param = name


def embed_card(proto: Any, card: Card) -> None:
    """With its card in its metadata, the file alone is enough to predict."""
    content = json.dumps({"format": card.FORMAT, **card.model_dump(mode="json")})
    import_extra("onnx").helper.set_model_props(proto, {METADATA: content})


def _test_pixels(card: Card, shape: _Shape) -> torch.Tensor:
    """Smooth noise, with the training images' mean and spread."""
    generator = torch.Generator().manual_seed(shape.height)
    if card.model.is_3d:  # Its voxels are standardised.
        sides = (math.ceil(side / _SHRUNK_IN_3D) for side in (shape.height, shape.width))
        return torch.randn(shape.batch, card.channels, shape.slices, *sides, generator=generator)
    coarse = torch.randn(shape.batch, len(card.mean), *_NOISE_GRID, generator=generator)
    noise = torch.nn.functional.interpolate(coarse, (shape.height, shape.width), mode="bicubic")
    return noise * torch.tensor(card.std).view(-1, 1, 1) + torch.tensor(card.mean).view(-1, 1, 1)


def generated_picture(card: Card, height: int, width: int) -> np.ndarray:
    return _test_pixels(card, _Shape(1, height, width, 1))[0].permute(1, 2, 0).numpy()


@torch.no_grad()
def check_export(model: Segmenter, content: bytes) -> ExportCheck:
    """Compare the file with the model at sizes that were not traced, and raise if they differ."""
    session = start_session(content, torch.device("cpu"))
    same_class = []
    largest_difference = 0.0
    for shape in _CHECKED_SHAPES:
        pixels = _test_pixels(model.card, shape)
        pixels[0, :, 0, 0] = torch.nan  # A pixel without data.
        expected = model(pixels, with_depth=True).numpy()
        exported = _exported_logits(session, pixels.numpy(), expected.shape)
        difference = float(np.abs(exported - expected).max())
        is_close = difference <= _TOLERANCE * max(np.abs(expected).max(), 1)
        if not is_close:
            raise MaskwrightError(
                f"The exported model differs from PyTorch by {difference:.3g} at {shape.height}x{shape.width} pixels, "
                "so nothing was written. `distill` makes a model that can be exported."
            )
        classes = len(model.card.classes)
        same_class.append((exported[:, :classes].argmax(1) == expected[:, :classes].argmax(1)).ravel())
        largest_difference = max(largest_difference, difference)
    return ExportCheck(float(np.concatenate(same_class).mean()), largest_difference)


def _exported_logits(session: Any, pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Infinite if the file cannot be run at this size, or gives another shape."""
    try:
        logits = outputs_of(session, {"pixels": pixels})
    except Exception:  # ONNX Runtime's errors share no type.
        return np.full(shape, np.inf)
    return logits if logits.shape == shape else np.full(shape, np.inf)
