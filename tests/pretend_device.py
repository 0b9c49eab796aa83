"""A pretend CUDA or MPS device, with real values.

Its tensors lie on the CPU, and their storage is tagged. Python sees the device, and torch's rules for mixing devices
hold. It knows nothing of real kernels, of their speed, or of NCCL.
"""

import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace

import torch
import torch._dynamo  # A dispatch mode imports it, and it must not see the mocks.
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")
_READS_BACK = {
    *("_local_scalar_dense", "equal", "is_nonzero", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
}
_INDEXES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}


class DeviceFault(AssertionError):
    """No RuntimeError, which the product might catch."""


def _mark(tensor, name="on_device"):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), name, False)


def _set_mark(tree, value=True, name="on_device"):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(tree):
            setattr(tensor.untyped_storage(), name, value)
    return tree


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _OfThread(threading.local):
    unchecked = False
    on_device = False
    """Whether a call that has tensors on the device is running. What it makes inside is there too."""
    may_wait = True
    graph = None


class PretendDevice:
    def __init__(self, kind):
        self.device = torch.device(kind, 0)
        self.memory = 16 << 30
        self.waits = []
        """What has made the host wait for the device."""
        self.launches = 0
        self.replays = 0
        self._state = _OfThread()
        self._in_flight = []
        """Copies to the host that nobody has waited for. They hold nonsense until then."""

    @contextmanager
    def _with(self, **values):
        before = {name: getattr(self._state, name) for name in values}
        vars(self._state).update(values)
        try:
            yield
        finally:
            vars(self._state).update(before)

    def waiting(self, *, allowed):
        """A context or a decorator."""
        return self._with(may_wait=allowed)

    def wait(self, what, copies=None):
        if self._state.graph:
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")
        if not self._state.may_wait:
            raise DeviceFault(f"the host waits for the device: {what}")
        self.waits.append(what)
        for place, values in list(self._in_flight) if copies is None else copies:
            if any(place is own for own, _ in self._in_flight):
                self._in_flight = [pair for pair in self._in_flight if pair[0] is not place]
                place.copy_(values)

    def _is_own(self, device):
        device = torch.device(self.device.type, device) if isinstance(device, int) else torch.device(device)
        if device.type not in ("cpu", "meta", self.device.type):
            raise DeviceFault(f"there is no {device}")
        return device.type == self.device.type

    def _upload(self, source, non_blocking):
        """Apple's GPUs share the host's memory."""
        if self.device.type == "cuda" and not (non_blocking and _mark(source, "is_page_locked")):
            self.wait("a copy from memory that is not pinned, or that blocks")

    def _to(self, tensor, *given, copy=False, **options):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*given, **options)
        if given and isinstance(given[0], Tensor):
            device = self.device if _mark(given[0]) else device
        goes = _mark(tensor) if device is None else self._is_own(device)
        crosses = goes != _mark(tensor)
        settings = {"dtype": dtype, "copy": copy or crosses, "memory_format": layout or torch.preserve_format}
        with self._with(unchecked=crosses):
            moved = tensor.to(device=CPU if goes else device, **settings)
            if crosses and not goes and non_blocking:
                self._in_flight.append((moved, moved.clone()))
                return moved.fill_(77)
        if crosses:
            self._upload(tensor, non_blocking) if goes else self.wait("a copy to the host")
        return self._placed(moved) if goes else moved

    def _placed(self, result):
        if self.device.type == "mps" and any(tensor.dtype == torch.float64 for tensor in _tensors(result)):
            raise DeviceFault("MPS has no float64")
        return _set_mark(result)

    def call(self, function, given, options):
        """What Python sees."""
        name, first = getattr(function, "__name__", ""), given[0] if given else None
        is_there = isinstance(first, Tensor) and _mark(first)
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            answers = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
            return answers[asked] if is_there and asked in answers else function(*given)
        if function in (Tensor.to, Tensor.type_as):
            return self._to(*given, **options)
        if function in (Tensor.cpu, Tensor.cuda):
            return self._to(first, name)
        if function is Tensor.pin_memory:
            if is_there or self.device.type != "cuda":
                raise DeviceFault("only host memory can be pinned, and only for CUDA")
            return _set_mark(first.clone(), name="is_page_locked")
        if is_there and name in ("numpy", "__array__"):
            raise DeviceFault("a tensor on the device is no NumPy array")
        if is_there and name == "tolist":
            self.wait("tolist")
        if is_there and name in ("__deepcopy__", "__reduce_ex__"):
            with self._with(unchecked=True):
                result = function(*given, **options)
            return _set_mark(result) if isinstance(result, Tensor) else result
        if options.get("device") is not None and function is not torch._C._nn._parse_to:
            device, plain = options["device"], options | {"device": None}
            if function in _FROM_DATA:
                return self._to(function(*given, **plain), device)
            goes = self._is_own(device)
            with self._with(unchecked=True):
                result = function(*given, **options | {"device": CPU if goes else device})
            return self._placed(result) if goes else result
        with self._with(on_device=is_there or any(map(_mark, _tensors((given, options))))):
            result = function(*given, **options)
        return self._placed(result) if is_there and name == "new_tensor" else result

    def launch(self, operation, given, options):
        """What the kernels see."""
        state, inputs = self._state, _tensors((given, options))
        is_there = any(map(_mark, inputs)) if inputs else state.on_device
        if state.unchecked or not is_there:
            return operation(*given, **options)
        name = operation.overloadpacket.__name__
        self._check(name, operation, given, options, inputs)
        if state.graph:
            state.graph.keep(inputs)
        result = operation(*given, **options)
        if not operation.is_view:
            self.launches += 1
            if state.graph and torch.Tag.inplace_view not in operation.tags:
                state.graph.add(operation, given, options, result)
        return result if name == "copy_" else self._placed(result)

    def _check(self, name, operation, given, options, inputs):
        if name == "copy_":
            non_blocking = options.get("non_blocking", len(given) > 2 and given[2])
            if not _mark(given[0]):
                self.wait("a copy to the host")
            elif not _mark(given[1]) and given[1].ndim:
                self._upload(given[1], non_blocking)
            return
        strays = [tensor for tensor in inputs if tensor.ndim and not _mark(tensor)]
        if name in _INDEXES and _mark(given[0]):
            indices = _tensors(given[1])
            strays = [tensor for tensor in strays if not any(tensor is index for index in indices)]
            for index in indices:
                if index.dtype == torch.bool:
                    self.wait("an index of booleans")
                elif not _mark(index):
                    self._upload(index, False)
        if strays or (name.endswith("_") and isinstance(given[0], Tensor) and not _mark(given[0])):
            raise DeviceFault(f"{operation} has tensors on {self.device} and on the CPU")
        if name in _READS_BACK:
            self.wait(name)

    @contextmanager
    def on_this_thread(self):
        pretend = self

        class Calls(TorchFunctionMode):
            def __torch_function__(self, function, _, given=(), options=None):
                return pretend.call(function, given, options or {})

        class Kernels(TorchDispatchMode):
            def __torch_dispatch__(self, operation, _, given=(), options=None):
                with torch._C.DisableTorchFunction():
                    return pretend.launch(operation, given, options or {})

        with Calls(), Kernels():
            yield

    @contextmanager
    def installed(self, monkeypatch):
        with monkeypatch.context() as patch, ExitStack() as stack:
            self._patch_torch(patch)
            facts = self._cuda(patch) if self.device.type == "cuda" else self._mps(patch)
            for name, value in facts.items():
                patch.setattr(getattr(torch, self.device.type), name, value)
            patch.setattr(threading.Thread, "_bootstrap_inner", self._under_modes(threading.Thread._bootstrap_inner))
            stack.enter_context(self.on_this_thread())
            yield self

    def _under_modes(self, function):
        @wraps(function)
        def wrapped(*given):
            with self.on_this_thread():
                return function(*given)

        return wrapped

    def _patch_torch(self, patch):
        """Where torch's own C++ sees the true device."""
        start, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
        group = torch._C._group_tensors_by_device_and_dtype

        def autocast(context, device_type, *given, **options):
            start(context, "cpu", *given, **options)

        def grouped(*given):
            found = group(*given).items()
            return {(self.device if _mark(_tensors(lists)[0]) else CPU, dtype): lists for (_, dtype), lists in found}

        patch.setattr(torch.autocast, "__init__", autocast)
        patch.setattr(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu"))
        patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)

    def _common(self):
        return {
            "synchronize": lambda *_: self.wait("synchronize"),
            "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
            "set_rng_state": lambda *_: None,
            "empty_cache": lambda: None,
        }

    def _mps(self, patch):
        patch.setattr(torch.backends.mps, "is_available", lambda: True)
        return self._common()

    def _cuda(self, patch):
        pretend = self

        class Event:
            def __init__(self, **_):
                pass

            def record(self, *_):
                self.time, self.copies = time.perf_counter(), list(pretend._in_flight)

            def query(self):
                return True

            def synchronize(self):
                pretend.wait("an event", self.copies)

            def elapsed_time(self, later):
                return 1000 * (later.time - self.time)

        @contextmanager
        def capture(graph, **_):
            try:
                with self._with(graph=graph):
                    yield
            finally:
                graph.undo()

        stream = SimpleNamespace(wait_stream=lambda _: None, is_capturing=lambda: self._state.graph is not None)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: self.device)
        patch.setattr(torch.accelerator, "current_stream", lambda: stream)
        answers = {
            "is_available": True,
            "is_initialized": True,
            "is_bf16_supported": True,
            "device_count": 1,
            "current_device": 0,
            "set_device": None,
            "get_device_name": "Pretend GPU",
            "get_device_capability": (9, 0),
            "get_arch_list": ["sm_90"],
            "memory_reserved": 0,
            "Stream": stream,
            "current_stream": stream,
            "stream": nullcontext(),
        }
        return {
            **self._common(),
            **{name: lambda *_, value=value, **__: value for name, value in answers.items()},
            "get_device_properties": lambda *_: SimpleNamespace(total_memory=self.memory, uuid="pretend"),
            "is_current_stream_capturing": stream.is_capturing,
            "Event": Event,
            "CUDAGraph": lambda: _Graph(self),
            "graph": capture,
        }


class _Graph:
    """As on CUDA, a capture changes nothing. A replay runs its kernels on the same memory, with Python's numbers as they were."""

    def __init__(self, pretend):
        self._pretend, self._kernels, self._before = pretend, [], {}

    def keep(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors if _mark(tensor)):
            if storage._cdata not in self._before:
                self._before[storage._cdata] = storage, storage.clone()

    def add(self, operation, given, options, result):
        given = tree_map_only(Tensor, lambda tensor: tensor.detach() if _mark(tensor) else tensor.clone(), given)
        self._kernels.append((operation, given, options, [tensor.detach() for tensor in _tensors(result)]))

    def undo(self):
        with self._pretend._with(unchecked=True):
            for storage, content in self._before.values():
                storage.copy_(content)
        self._before = {}

    def replay(self):
        self._pretend.replays += 1
        with self._pretend._with(unchecked=True), torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, given, options, places in self._kernels:
                for place, result in zip(places, _tensors(operation(*given, **options)), strict=True):
                    if place.data_ptr() != result.data_ptr():
                        place.copy_(result)
