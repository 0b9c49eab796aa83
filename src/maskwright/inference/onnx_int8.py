"""Quantising an exported model to int8."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from maskwright.inference.onnx_runtime import as_input, import_extra

_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "MaxPool")
_MIN_MATRIX_SIDE = 256
"""Smaller products stay float32."""
_CALIBRATION = {"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1}


def _nodes_before_a_convolution(graph: Any) -> set[str]:
    """Those whose values, and not merely their shapes, reach a later convolution."""
    needed_values: set[str] = set()
    names = set()
    for node in reversed(graph.node):
        if needed_values.intersection(node.output):
            names.add(node.name)
        passes_values_on = node.name in names and node.op_type != "Shape"
        if node.op_type == "Conv" or passes_values_on:
            needed_values.update(node.input)
    return names


def _weight_name(node: Any) -> str:
    """Of a Conv or a MatMul."""
    return node.input[1]


def _convolutional_nodes(graph: Any) -> list[str]:
    """Convolutions and what joins them. Those that give logits stay float32, where 256 levels would make ties."""
    inner = _nodes_before_a_convolution(graph)
    chosen: list[str] = []
    quantised_values: set[str] = set()
    for node in graph.node:
        is_convolution = node.op_type == "Conv" and "patch_embed" not in _weight_name(node)
        joins_chosen = node.op_type in _BETWEEN_CONVOLUTIONS and quantised_values.issuperset(node.input)
        if node.name in inner and (is_convolution or joins_chosen):
            chosen.append(node.name)
            quantised_values.update(node.output)
    return chosen


def _linear_nodes(graph: Any) -> list[str]:
    """A transformer's large products with weights."""
    matrices = [weight for weight in graph.initializer if len(weight.dims) == 2]
    large = {weight.name for weight in matrices if min(weight.dims) >= _MIN_MATRIX_SIDE}
    return [node.name for node in graph.node if node.op_type == "MatMul" and _weight_name(node) in large]


@contextmanager
def _without_logged_warnings() -> Iterator[None]:
    earlier_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier_level)


def quantise(proto: Any, tiles: Iterable[np.ndarray]) -> Any:
    """Convolutions get ranges from `tiles`. A transformer's ranges vary too much for that, and are found as it runs.

    Weights take 7 bits, because processors without VNNI overflow on 8.
    """
    onnx = import_extra("onnx")
    quantization = import_extra("onnxruntime.quantization")
    inputs = map(as_input, tiles)
    weight_options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    convolutional = _convolutional_nodes(proto.graph)
    linear = _linear_nodes(proto.graph)
    with _without_logged_warnings(), tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary) / "model.onnx"
        onnx.save(proto, path)
        if convolutional:
            quantization.quantize_static(
                path,
                path,
                SimpleNamespace(get_next=lambda: next(inputs, None)),
                nodes_to_quantize=convolutional,
                op_types_to_quantize=["Conv", *_BETWEEN_CONVOLUTIONS],
                activation_type=quantization.QuantType.QUInt8,
                extra_options=dict(_CALIBRATION),
                **weight_options,
            )
        if linear:
            quantization.quantize_dynamic(path, path, ["MatMul"], nodes_to_quantize=linear, **weight_options)
        quantised = onnx.load(path)
    del quantised.graph.value_info[:]
    return quantised
