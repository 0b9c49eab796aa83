"""The tiler's sliding window as ONNX operators, around an exported network."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from maskwright.inference.onnx_runtime import import_extra
from maskwright.schema.plan import ModelSpec
from maskwright.schema.window import spans

_ROWS, _COLUMNS = 2, 3
_TRIED_LENGTHS = 4
"""In tiles. Longer sides are cut into tiles that overlap no more."""


class _Graph:
    """`graph.Add(a, 1)` adds a node and gives its output. A number becomes a constant, of int64 or float32."""

    def __init__(self, prefix: str) -> None:
        self._onnx = import_extra("onnx")
        self._names = (f"{prefix}/{number}" for number in count())
        self.nodes: list[Any] = []

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return lambda *inputs, **attributes: self.add(operator, inputs, [next(self._names)], **attributes)[0]

    def add(self, operator: str, inputs: tuple[Any, ...], outputs: list[str], **attributes: Any) -> list[str]:
        self.nodes.append(self._onnx.helper.make_node(operator, list(map(self._named, inputs)), outputs, **attributes))
        return outputs

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.array(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self.Constant(value=self._onnx.numpy_helper.from_array(array))

    def as_type(self, value: str, dtype: type) -> str:
        return self.Cast(value, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def rounded_up(self, dividend: Any, divisor: Any) -> str:
        return self.Div(self.Add(dividend, self.Sub(divisor, 1)), divisor)

    def listed(self, *scalars: Any) -> str:
        return self.Concat(*(self.Unsqueeze(scalar, [0]) for scalar in scalars), axis=0)


class _Axis(NamedTuple):
    """As `spans` has them."""

    length: str
    tiles: str
    size: str
    starts: str


def _axis(graph: _Graph, axis: int, spec: ModelSpec) -> _Axis:
    length = graph.Gather(graph.Shape("pixels"), axis)
    tiles = graph.Max(graph.rounded_up(graph.Sub(length, spec.overlap), spec.tile - spec.overlap), 1)
    gaps = graph.Sub(tiles, 1)
    size = graph.rounded_up(graph.Add(length, graph.Mul(gaps, spec.overlap)), tiles)
    starts = graph.Div(graph.Mul(graph.Range(0, tiles, 1), graph.Sub(length, size)), graph.Max(gaps, 1))
    return _Axis(length, tiles, size, starts)


def _max_tiles_over_a_pixel(spec: ModelSpec) -> int:
    """Along one side."""
    cuts = (spans(length, spec.tile, spec.overlap) for length in range(spec.tile, _TRIED_LENGTHS * spec.tile))
    return max(sum(first <= start < first + size for start, _ in cut) for cut in cuts for first, size in cut)


def _weights(graph: _Graph, axis: _Axis, spec: ModelSpec) -> list[tuple[str, str]]:
    """For the last tile over each pixel, the one before it and so on: its place among the tiles' pixels, and its weight."""
    pixels = graph.Range(0, axis.length, 1)
    has_started = graph.as_type(graph.LessOrEqual(axis.starts, graph.Unsqueeze(pixels, [1])), np.int64)
    started = graph.ReduceSum(has_started, [1], keepdims=0)
    last_place = graph.Sub(axis.size, 1)
    places, weights = [], []
    for back in range(1, _max_tiles_over_a_pixel(spec) + 1):
        tile = graph.Max(graph.Sub(started, back), 0)
        within = graph.Sub(pixels, graph.Gather(axis.starts, tile))
        covers = graph.And(graph.GreaterOrEqual(started, back), graph.LessOrEqual(within, last_place))
        from_edge = graph.Add(graph.as_type(graph.Min(within, graph.Sub(last_place, within)), np.float32), 0.5)
        taper = graph.Min(graph.Div(from_edge, float(max(spec.overlap, 0.5))), 1.0)
        weights.append(graph.Where(covers, graph.Mul(taper, taper), 0.0))
        places.append(graph.Add(graph.Mul(tile, axis.size), graph.Min(within, last_place)))
    total = graph.Sum(*weights)
    return [(place, graph.Div(weight, total)) for place, weight in zip(places, weights, strict=True)]


def _blended(graph: _Graph, stacked: str, rows: _Axis, columns: _Axis, spec: ModelSpec) -> str:
    """From [tiles, batch, channels, y, x]. The tiles are laid side by side, and each axis is then blended by itself."""
    by_tile = graph.Concat(graph.listed(rows.tiles, columns.tiles), graph.Shape(stacked, start=1), axis=0)
    in_order = graph.Transpose(graph.Reshape(stacked, by_tile), perm=[2, 3, 0, 4, 1, 5])
    values = graph.Reshape(in_order, graph.listed(0, 0, graph.Mul(rows.tiles, rows.size), -1))
    for number, axis, shape in ((_ROWS, rows, [-1, 1]), (_COLUMNS, columns, [-1])):
        terms = [
            graph.Mul(graph.Gather(values, places, axis=number), graph.Reshape(weights, shape))
            for places, weights in _weights(graph, axis, spec)
        ]
        values = graph.Sum(*terms)
    return values


def _loop_body(network: Any, rows: _Axis, columns: _Axis) -> Any:
    onnx = import_extra("onnx")
    network = onnx.compose.add_prefix_graph(network, "tile/")
    graph = _Graph("cutting")
    top = graph.Gather(rows.starts, graph.Div("number", columns.tiles))
    left = graph.Gather(columns.starts, graph.Mod("number", columns.tiles))
    ends = graph.listed(graph.Add(top, rows.size), graph.Add(left, columns.size))
    graph.add("Slice", ("pixels", graph.listed(top, left), ends, [_ROWS, _COLUMNS]), [network.input[0].name])
    graph.add("Identity", ("goes_on",), ["goes_on_still"])

    value, kinds = onnx.helper.make_tensor_value_info, onnx.TensorProto
    inputs = [value("number", kinds.INT64, []), value("goes_on", kinds.BOOL, [])]
    outputs = [value("goes_on_still", kinds.BOOL, []), *(value(one.name, kinds.FLOAT, None) for one in network.output)]
    return onnx.helper.make_graph([*graph.nodes, *network.node], "tile", inputs, outputs, network.initializer)


def with_tiling(proto: Any, spec: ModelSpec) -> Any:
    """A model with the same inputs and outputs, for images of any size."""
    onnx = import_extra("onnx")
    network, graph = proto.graph, _Graph("tiling")
    rows, columns = (_axis(graph, axis, spec) for axis in (_ROWS, _COLUMNS))
    stacks = [f"stacked/{output.name}" for output in network.output]
    graph.add("Loop", (graph.Mul(rows.tiles, columns.tiles), ""), stacks, body=_loop_body(network, rows, columns))
    for stack, output in zip(stacks, network.output, strict=True):
        graph.add("Identity", (_blended(graph, stack, rows, columns, spec),), [output.name])

    whole = onnx.helper.make_graph(graph.nodes, "tiled", network.input, network.output)
    model = onnx.helper.make_model(
        whole,
        opset_imports=proto.opset_import,
        functions=proto.functions,
        ir_version=proto.ir_version,
        doc_string=proto.doc_string,
    )
    model.metadata_props.extend(proto.metadata_props)
    return model
