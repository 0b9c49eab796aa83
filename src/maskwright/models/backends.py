"""torch's process-wide settings, for the length of a block. Afterwards the caller has its own again."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import init
from torch.overrides import TorchFunctionMode

from maskwright.schema.plan import Precision
from maskwright.support.threads import describe_cpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DATA_DIVISOR = 4
"""One part in so many of a GPU's memory may hold training data."""


def allow_repeatable_products() -> None:
    """cuBLAS reads this once, at its first use, which comes before a plan has said whether it must repeat."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Left alone, cuDNN rounds the inputs of a float32 convolution to ten bits."""
    if device.type != "cuda":
        yield
        return
    cudnn, products = torch.backends.cudnn, torch.backends.cuda.matmul
    with ExitStack() as stack:
        # torch has two sets of these switches, and raises when they disagree.
        for holder, parts in ((cudnn, (cudnn.conv, cudnn.rnn)), (products, (products,))):  # type: ignore[attr-defined]
            was = [part.fp32_precision for part in parts]
            for part, precision in zip(parts, was, strict=True):
                stack.callback(setattr, part, "fp32_precision", precision)
            stack.callback(setattr, holder, "allow_tf32", was[0] == "tf32")
            holder.allow_tf32 = False  # type: ignore[union-attr]
        yield


@contextmanager
def computing_in(precision: Precision, device: torch.device) -> Iterator[None]:
    """float32 is exact, whatever the caller has set."""
    if precision == "fp32":
        with torch.autocast(device.type, enabled=False), exact_float32(device):
            yield
    else:
        with torch.autocast(device.type, DTYPES[precision]):
            yield


@contextmanager
def training_kernels(device: torch.device, precision: Precision, *, deterministic: bool) -> Iterator[None]:
    """The usual kernels, or the repeatable ones. cuDNN tunes only inside `tuning_kernels`."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    with ExitStack() as stack:
        for holder, name in ((cudnn, "benchmark"), (cudnn, "deterministic"), (mkldnn, "deterministic")):
            stack.callback(setattr, holder, name, getattr(holder, name))
        cudnn.benchmark = False
        if deterministic:
            stack.callback(torch.use_deterministic_algorithms, was_deterministic)
            cudnn.deterministic = mkldnn.deterministic = True  # type: ignore[assignment]
            torch.use_deterministic_algorithms(True)
        if precision == "fp32":
            stack.enter_context(exact_float32(device))
        yield


@contextmanager
def tuning_kernels() -> Iterator[None]:
    """For training steps, whose shapes repeat. cuDNN tunes anew for each shape, so images of mixed sizes must not."""
    cudnn = torch.backends.cudnn
    was, cudnn.benchmark = cudnn.benchmark, not torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        cudnn.benchmark = was


class WithoutRandomWeights(TorchFunctionMode):
    """Layers that are built in this block keep whatever their memory held, so all of their weights must be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (init.kaiming_uniform_, init.uniform_, init.normal_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def takes_channels_last(device: torch.device) -> bool:
    """On Apple's GPUs that layout gives BatchNorm wrong gradients (pytorch issue 175189), and slow convolutions."""
    return device.type != "mps"


def keep_contiguous(model: torch.nn.Module) -> None:
    """A layer that permutes, as a LayerNorm over channels does, would bring that layout back."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.conv._ConvNd):
            layer.register_forward_pre_hook(_contiguous)


def _contiguous(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return (inputs[0].contiguous(), *inputs[1:])


def room_for_data(device: torch.device, on_host: int) -> int:
    """The bytes of training data that may stay on a device. It is the same each time, so that a resumed run draws alike."""
    if device.type != "cuda":
        return on_host
    return max(on_host, torch.cuda.get_device_properties(device).total_memory // _DATA_DIVISOR)


def describe_device(device: torch.device) -> str:
    """Such as `2 CPU cores` or `NVIDIA H100`."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple's GPU (MPS)"
    return describe_cpu()
