"""A model as one ONNX file: tracing it, checking it against PyTorch, tiling inside the graph, and int8 quantisation."""

import copy
import json
import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from maskwright.errors import MaskwrightError
from maskwright.inference.onnx_runtime import METADATA, as_input, import_extra, outputs_of, start_session
from maskwright.inference.postprocessing import PostProcessing
from maskwright.models.networks.resizing import pool_by_products
from maskwright.models.segmenter import Segmenter
from maskwright.models.targets import target_of
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import ModelSpec
from maskwright.schema.window import spans

_ROWS, _COLUMNS = 2, 3
_TRIED_LENGTHS = 4
"""In tiles. Longer sides are cut into tiles that overlap no more."""
_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "MaxPool")
_SUREST = 1e-15
_MULTI_LABEL = (
    "Multi-label: classes overlap, so take no argmax. A pixel has each class whose logit is at least "
    "that class's number in the metadata `logit_thresholds`."
)
_NESTED = (
    " Then, for each [inner, outer] in the metadata `nested_classes`, a pixel with class inner also has class outer."
)
_MIN_MATRIX_SIDE = 256
"""Smaller products stay float32."""
_CALIBRATION = {"CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1}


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
    if thresholds := PostProcessing().thresholds(config):
        bounded = np.clip(thresholds, _SUREST, 1 - _SUREST)
        metadata["logit_thresholds"] = json.dumps(
            ((config.temperature or 1) * np.log(bounded / (1 - bounded))).tolist()
        )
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
