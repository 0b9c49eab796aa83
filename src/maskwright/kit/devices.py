"""Choosing the device and the precision, and saying why a GPU that is there goes unused."""

import os
import re
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Literal

import torch

from maskwright.errors import MaskwrightError
from maskwright.support.console import say

Precision = Literal["fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_INSTALL = "Install a build of PyTorch that fits this GPU and its driver (see pytorch.org), or update the driver."
_ARCHITECTURE = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)")
_HIDING_ALL_GPUS = ("", "-1")
"""Values of CUDA_VISIBLE_DEVICES."""


def check_precision(precision: Precision) -> None:
    if precision not in list(_DTYPES):
        raise ValueError(f"precision is {precision!r}; choose from {', '.join(_DTYPES)}")


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, _DTYPES[precision])


def find_device(name: str | torch.device) -> torch.device:
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    if str(name) == "mps" and not is_alone:
        raise MaskwrightError("Processes cannot work together on MPS. Use one process, or the device cpu.")
    has_mps = is_alone and torch.backends.mps.is_available()
    if name == "auto":
        name = _best_kind(has_mps=has_mps)
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise MaskwrightError(f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda" and torch.cuda.is_available():
        return _take_gpu(device)
    if device.type == "cpu" or (device.type == "mps" and has_mps):
        return device
    cause = _why_no_cuda() if device.type == "cuda" else ""
    raise MaskwrightError(f"PyTorch finds no {device.type} device here. {cause or 'Choose the device auto or cpu.'}")


def _best_kind(*, has_mps: bool) -> str:
    cause = _why_no_cuda()
    if cause:
        say(f"  warning: this runs on the CPU. {cause}")
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if has_mps else "cpu"


def _take_gpu(device: torch.device) -> torch.device:
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise MaskwrightError(f"There is no cuda:{index}: this machine has {torch.cuda.device_count()} GPUs.")
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def _why_no_cuda() -> str:
    """Empty if CUDA works, or if there is no NVIDIA GPU that the user means to use."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own warning comes only once, and names no remedy.
        is_available = torch.cuda.is_available()
    if is_available:
        return _why_no_kernels()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _HIDING_ALL_GPUS:
        return ""
    gpu = _gpu_and_driver()
    if gpu is None:
        return ""
    if torch.version.cuda is None:
        return f"There is a GPU ({gpu}), but this PyTorch was built without CUDA. {_INSTALL}"
    return f"There is a GPU ({gpu}), but this PyTorch, which needs CUDA {torch.version.cuda}, cannot use it. {_INSTALL}"


def _why_no_kernels() -> str:
    """CUDA counts as available also on a GPU that none of the build's kernels run on."""
    built = [match for arch in torch.cuda.get_arch_list() if (match := _ARCHITECTURE.fullmatch(arch))]
    if not built:
        return ""
    own = torch.cuda.get_device_capability(0)
    if any(_runs_on(match, own) for match in built):
        return ""
    age = "old" if own < min((int(match["major"]), int(match["minor"])) for match in built) else "new"
    name = torch.cuda.get_device_name(0)
    return f"There is a GPU ({name}), but this PyTorch has no kernels for one so {age}. {_INSTALL}"


def _runs_on(built: re.Match[str], own: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on all later ones. The suffix `a` ties it to one."""
    version = int(built["major"]), int(built["minor"])
    if built["suffix"] == "a":
        return version == own
    return version <= own and (version[0] == own[0] or (built["kind"] == "compute" and not built["suffix"]))


@cache
def _gpu_and_driver() -> str | None:
    """As the driver itself reports them."""
    import pynvml

    try:
        pynvml.nvmlInit()
        name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
        return f"{name}, driver {pynvml.nvmlSystemGetDriverVersion()}"
    except pynvml.NVMLError_LibRmVersionMismatch:
        return "its driver was updated, which takes a restart"
    except pynvml.NVMLError:
        return None
