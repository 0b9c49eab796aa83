"""An exported model in 8-bit integers."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from maskwright.prediction.onnx_runtime import as_input, need

_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "MaxPool")


def _convolutional(graph: Any) -> list[str]:
    """Convolutions and what joins them. Those that give logits stay float32, where 256 levels would make ties."""
    fed: set[str] = set()
    inner = set()
    for node in reversed(graph.node):
        if fed.intersection(node.output):
            inner.add(node.name)
        if node.op_type == "Conv" or (node.name in inner and node.op_type != "Shape"):
            fed.update(node.input)
    chosen: list[str] = []
    made: set[str] = set()
    for node in graph.node:
        joins = node.op_type in _BETWEEN_CONVOLUTIONS and made.issuperset(node.input)
        is_patches = node.op_type == "Conv" and "patch_embed" in node.input[1]
        if node.name in inner and not is_patches and (node.op_type == "Conv" or joins):
            chosen.append(node.name)
            made.update(node.output)
    return chosen


def _linear(graph: Any) -> list[str]:
    """A transformer's large products with weights."""
    large = {weight.name for weight in graph.initializer if len(weight.dims) == 2 and min(weight.dims) >= 256}
    return [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in large]


def quantise(proto: Any, tiles: Iterable[np.ndarray]) -> Any:
    """Convolutions get ranges from `tiles`. A transformer's ranges vary too much for that, and are found as it runs.

    Weights take 7 bits, because processors without VNNI overflow on 8.
    """
    onnx, tools = need("onnx"), need("onnxruntime.quantization")
    inputs = map(as_input, tiles)
    shared = {"per_channel": True, "reduce_range": True, "weight_type": tools.QuantType.QInt8}
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as temporary:
            path = Path(temporary) / "model.onnx"
            onnx.save(proto, path)
            if nodes := _convolutional(proto.graph):
                tools.quantize_static(
                    path,
                    path,
                    SimpleNamespace(get_next=lambda: next(inputs, None)),
                    nodes_to_quantize=nodes,
                    op_types_to_quantize=["Conv", *_BETWEEN_CONVOLUTIONS],
                    activation_type=tools.QuantType.QUInt8,
                    extra_options={"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1},
                    **shared,
                )
            if nodes := _linear(proto.graph):
                tools.quantize_dynamic(path, path, ["MatMul"], nodes_to_quantize=nodes, **shared)
            quantised = onnx.load(path)
    finally:
        logging.disable(before)
    del quantised.graph.value_info[:]
    return quantised
