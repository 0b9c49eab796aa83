"""A model as one ONNX file: tracing it, and checking it against PyTorch."""

import copy
import json
import logging
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from maskwright.errors import MaskwrightError
from maskwright.inference.onnx_runtime import METADATA, import_extra, outputs_of, start_session
from maskwright.inference.postprocessing import PostProcessing
from maskwright.models.networks.resizing import pool_by_products
from maskwright.models.segmenter import Segmenter
from maskwright.models.targets import MultiLabelTarget, target_of
from maskwright.schema.model_config import ModelConfig

_SUREST = 1e-15
_MULTI_LABEL = (
    "Multi-label: classes overlap, so take no argmax. A pixel has each class whose logit is at least "
    "that class's number in the metadata `logit_thresholds`."
)
_NESTED = (
    " Then, for each [inner, outer] in the metadata `nested_classes`, a pixel with class inner also has class outer."
)


def portable(model: Segmenter) -> Segmenter:
    model = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format)
    if model.family.has_tokens:
        model.token_encoder.shrinks_by_products = True
    pool_by_products(model)
    return model.eval().requires_grad_(False)


class _Shape(NamedTuple):
    batch: int
    height: int
    width: int
    slices: int
    """For a 3-D network."""


class ExportCheck(NamedTuple):
    agreement: float
    """The fraction of pixels with the same class."""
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
_MAX_CAUSE_CHARACTERS = 300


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
        cause = first_line[:_MAX_CAUSE_CHARACTERS]
        raise MaskwrightError(f"This model cannot be exported ({cause}). `distill` makes one that can.") from error
    _clean(proto.graph, _free_axes(model.config))
    embed_config(proto, model.config)
    return proto


class _SplitOutputs(torch.nn.Module):
    """A model with a tensor for each of its target's outputs."""

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.model(pixels, all_channels=True).split(list(self.model.target.outputs.values()), 1)


def _trace(model: Segmenter) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    example = _test_pixels(model.config, _TRACED_SHAPE)
    free_sizes = dict.fromkeys(_free_axes(model.config), torch.export.Dim.DYNAMIC)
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


def _free_axes(config: ModelConfig) -> dict[int, str]:
    return _FREE_AXES_IN_3D if config.model.is_3d else _FREE_AXES


def _clean(graph: Any, free_axes: dict[int, str]) -> None:
    """Remove what tracing left behind, and name the free axes."""
    for part in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    del graph.value_info[:]  # The sizes that tracing assumed do not hold for small images.
    for value in (graph.input[0], *graph.output):
        for axis, name in free_axes.items():
            value.type.tensor_type.shape.dim[axis].dim_param = name


def embed_config(proto: Any, config: ModelConfig) -> None:
    """With its config in its metadata, the file alone is enough to predict."""
    content = json.dumps({"format": config.FORMAT, **config.model_dump(mode="json")})
    metadata = {METADATA: content}
    if isinstance(target := target_of(config), MultiLabelTarget):
        bounded = np.clip(np.array(PostProcessing().thresholds(config)), _SUREST, 1 - _SUREST)
        metadata["logit_thresholds"] = json.dumps(target.logits_of(bounded).tolist())
        proto.doc_string = _MULTI_LABEL
        if nesting := config.classes.nesting:
            metadata["nested_classes"] = json.dumps(nesting)
            proto.doc_string += _NESTED
    import_extra("onnx").helper.set_model_props(proto, metadata)


def _test_pixels(config: ModelConfig, shape: _Shape) -> torch.Tensor:
    """Smooth noise, with the training images' mean and spread."""
    generator = torch.Generator().manual_seed(shape.height)
    if config.model.is_3d:  # Its voxels are standardised.
        sides = (math.ceil(side / _SHRUNK_IN_3D) for side in (shape.height, shape.width))
        return torch.randn(shape.batch, config.channels, shape.slices, *sides, generator=generator)
    coarse = torch.randn(shape.batch, len(config.mean), *_NOISE_GRID, generator=generator)
    noise = torch.nn.functional.interpolate(coarse, (shape.height, shape.width), mode="bicubic")
    return noise * torch.tensor(config.std).view(-1, 1, 1) + torch.tensor(config.mean).view(-1, 1, 1)


def generated_image(config: ModelConfig, height: int, width: int) -> np.ndarray:
    return _test_pixels(config, _Shape(1, height, width, 1))[0].permute(1, 2, 0).numpy()


@torch.no_grad()
def check_export(model: Segmenter, content: bytes) -> ExportCheck:
    """Compare the file with the model at sizes that were not traced, and raise if they differ."""
    session = start_session(content)
    same_class = []
    largest_difference = 0.0
    for shape in _CHECKED_SHAPES:
        pixels = _test_pixels(model.config, shape)
        pixels[0, :, 0, 0] = torch.nan  # A pixel without data.
        expected = model(pixels, all_channels=True).numpy()
        exported = _exported_logits(session, pixels.numpy(), expected.shape)
        difference = float(np.abs(exported - expected).max())
        is_close = difference <= _TOLERANCE * max(np.abs(expected).max(), 1)
        if not is_close:
            raise MaskwrightError(
                f"The exported model differs from PyTorch by {difference:.3g} at {shape.height}x{shape.width} pixels, "
                "so nothing was written. `distill` makes a model that can be exported."
            )
        same_class += [agreeing(model.config, *pair).ravel() for pair in zip(exported, expected, strict=True)]
        largest_difference = max(largest_difference, difference)
    return ExportCheck(float(np.concatenate(same_class).mean()), largest_difference)


def agreeing(config: ModelConfig, outputs: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The pixels at which two outputs [channels, ...] give the same classes."""
    target = target_of(config)
    same = target.decode(target.class_logits(outputs)) == target.decode(target.class_logits(others))
    return same.all(0) if target.is_multi_label else same


def _exported_logits(session: Any, pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Infinite if the file cannot be run at this size, or gives another shape."""
    try:
        logits = outputs_of(session, {"pixels": pixels})
    except Exception:  # ONNX Runtime's errors share no type.
        return np.full(shape, np.inf)
    return logits if logits.shape == shape else np.full(shape, np.inf)
