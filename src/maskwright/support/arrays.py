"""The few operations that NumPy and torch spell differently. Code that takes either uses these, and imports no torch."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")
Array: TypeAlias = Any
"""A NumPy array, or a tensor on any device."""
_NOT_FINITE = -1


def namespace(array: Array) -> Any:
    """The module `numpy` or `torch`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def on_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def to_device(array: Array, device: Any) -> Array:
    """A tensor there. A copy to CUDA goes through pinned memory, so that the host need not wait for the GPU's queue."""
    tensor = sys.modules["torch"].from_numpy(array) if isinstance(array, np.ndarray) else array
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fetch(tensors: Sequence[Array]) -> Callable[[], list[np.ndarray]]:
    """Start to copy tensors to the host. On CUDA, calling the result waits for these copies and for no later work."""
    if not any(tensor.is_cuda for tensor in tensors):
        return cache(lambda: list(map(on_host, tensors)))
    cuda = sys.modules["torch"].cuda
    copies, done = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors], cuda.Event()
    done.record(cuda.current_stream(tensors[0].device))

    @cache
    def wait() -> list[np.ndarray]:
        done.synchronize()
        return list(map(on_host, copies))

    return wait


def one_behind(groups: Iterable[Sequence[T]], start: Callable[[Sequence[T]], Callable[[], None]]) -> Iterator[T]:
    """The items of each group, once it is finished and the next is started. So a GPU works on that while the host has these."""
    last: Sequence[T] = []
    finish_last = start(last)
    for group in chain(groups, [[]]):
        finish = start(group)
        finish_last()
        yield from last
        last, finish_last = group, finish


def beside(other: Array, values: np.ndarray) -> Array:
    """`values` as the kind of array that `other` is, and on its device."""
    return values if isinstance(other, np.ndarray) else to_device(values, other.device)


def copied(array: Array) -> Array:
    return array.copy("K") if isinstance(array, np.ndarray) else array.clone()


def as_float32(array: Array) -> Array:
    return array.astype(np.float32, copy=False) if isinstance(array, np.ndarray) else array.float()


def softmax(logits: Array) -> Array:
    """Over the first axis."""
    if not isinstance(logits, np.ndarray):
        return logits.softmax(0)
    powers = logits - logits.max(0)
    np.exp(powers, out=powers)
    powers /= powers.sum(0)
    return powers


def sigmoid(logits: Array) -> Array:
    return 0.5 + 0.5 * namespace(logits).tanh(0.5 * logits)


def chosen(values: Array, indices: np.ndarray) -> np.ndarray:
    """At each place of the later axes, the value that has this index along the first."""
    if isinstance(values, np.ndarray):
        return np.take_along_axis(values, indices[None], 0)[0]
    return on_host(values.gather(0, beside(values, indices[None]).long())[0])


def argmax(scores: Array) -> Array:
    """int16, over the first axis, and left on a GPU. Of equal scores the first counts. Pass the result to `checked`."""
    if isinstance(scores, np.ndarray) or (scores.is_cpu and scores.stride(-1) == 1):
        # On channels that lie apart in memory, this is five times as fast as either library's own.
        scores = on_host(scores)
        largest, last = scores.max(0), len(scores) - 1
        from_last = np.arange(len(scores), dtype=np.min_scalar_type(last))[::-1].reshape(-1, *[1] * largest.ndim)
        indices = last - ((scores == largest) * from_last).max(0).astype(np.int16)
    else:
        largest, indices = scores.max(0)
        indices = indices.short()
    return namespace(largest).where(namespace(largest).isfinite(largest), indices, _NOT_FINITE)


def at_least(scores: Array, least: np.ndarray) -> Array:
    """int16: 1 where a score reaches the `least` of its place along the first axis. Pass the result to `checked`."""
    reaches = scores >= beside(scores, least.astype(np.float32).reshape(-1, *[1] * (scores.ndim - 1)))
    reaches = reaches.astype(np.int16) if isinstance(reaches, np.ndarray) else reaches.short()
    return namespace(scores).where(namespace(scores).isfinite(scores), reaches, _NOT_FINITE)


def checked(indices: Array) -> np.ndarray:
    """What `argmax` or `at_least` gave, on the host. Raises if a deciding score was not finite."""
    indices = on_host(indices)
    if indices.min(initial=0) == _NOT_FINITE:
        raise FloatingPointError("the model's output is not finite")
    return indices
