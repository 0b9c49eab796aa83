"""The fastest way that this machine has to multiply by fixed weights.

On x86, torch's own float32 products run at as little as half the speed of the oneDNN kernels that it ships with.
Those have no public name, so each is tried on a known answer before it is trusted. Elsewhere plain torch computes
the same numbers.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.models.backends import takes_channels_last

_TYPICAL_ROWS = 1024
"""A hint for the layout of packed weights. Any number of rows works."""
_TRIAL_WIDTH = 64
_CPU = torch.device("cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in it. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _is_x86() and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def is_native(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16(device))


def has_packed_floats(device: torch.device) -> bool:
    return device.type == "cpu" and _float_kernel_works()


def has_packed_convolutions(device: torch.device) -> bool:
    return has_packed_floats(device) and _convolution_kernel_works()


def _is_x86() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def _float_kernel_works() -> bool:
    ones = torch.ones(_TRIAL_WIDTH, _TRIAL_WIDTH)
    return _gives(lambda: Linear(ones, ones[0], torch.float32, packed=True)(ones), _TRIAL_WIDTH + 1)


@cache
def _convolution_kernel_works() -> bool:
    ones = torch.ones(_TRIAL_WIDTH, _TRIAL_WIDTH, 1, 1)
    geometry = [0, 0], [1, 1], [1, 1], 1
    return _gives(lambda: _convolve(ones, _packed_filters(ones, geometry), None, geometry), _TRIAL_WIDTH)


def _gives(product: Callable[[], Tensor], expected: float) -> bool:
    if not _is_x86():
        return False
    try:
        with torch.autocast(_CPU.type, enabled=False):
            return torch.allclose(product(), torch.tensor(float(expected)))
    except (AttributeError, RuntimeError, TypeError):  # Another release of torch may have other kernels.
        return False


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` through oneDNN. `right` must be contiguous, or the transpose of such: else it crawls."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class Linear:
    """A linear layer in `dtype`, perhaps followed by a GELU."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype, *, packed: bool, gelu: bool = False) -> None:
        self._weight, self._bias = weight.to(dtype).contiguous(), bias.to(dtype)
        self._packed, self._gelu = packed, gelu
        if packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self._bias.dtype)
        if self._packed:
            activation, variant = ("gelu", "none") if self._gelu else ("none", "")
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, activation, [], variant)
        x = F.linear(x, self._weight, self._bias)
        return F.gelu(x) if self._gelu else x


def _packed_filters(weight: Tensor, geometry: Sequence[object]) -> Tensor:
    """`geometry` is the padding, the stride, the dilation and the groups."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry)


def _convolve(x: Tensor, packed: Tensor, bias: Tensor | None, geometry: Sequence[object], relu: bool = True) -> Tensor:
    return torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *geometry, "relu" if relu else "none", [], "")


class FusedConv(nn.Module):
    """A convolution, the BatchNorm after it and perhaps a ReLU as one step, in `dtype`."""

    def __init__(
        self,
        conv: nn.Conv2d | nn.Conv3d,
        norm: nn.BatchNorm2d | nn.BatchNorm3d,
        dtype: torch.dtype,
        *,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self._relu = relu
        self._conv = nn.utils.fuse_conv_bn_eval(conv, norm).to(dtype)
        self._geometry = list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups
        self._packed = None
        if has_packed_convolutions(conv.weight.device):
            self._packed = _packed_filters(self._conv.weight, self._geometry)

    def forward(self, x: Tensor) -> Tensor:
        conv = self._conv
        channels_last = torch.channels_last if isinstance(conv, nn.Conv2d) else torch.channels_last_3d
        layout = channels_last if takes_channels_last(x.device) else torch.contiguous_format
        x = x.to(conv.weight.dtype, memory_format=layout)
        if self._packed is None:
            return conv(x).relu_() if self._relu else conv(x)
        return _convolve(x, self._packed, conv.bias, self._geometry, self._relu)
