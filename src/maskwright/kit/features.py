"""Features of a whole data set, and a linear probe on them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from maskwright.kit.arguments import device_of, require, require_module
from maskwright.kit.batches import Unpack, main_tensor, to_device, unpack_batch
from maskwright.kit.freezing import evaluating
from maskwright.support.files import atomic
from maskwright.support.processes import gather, on_first, rank, world_size


def linear_probe(
    features: Tensor, labels: Tensor, *, num_classes: int | None = None, l2: float = 1e-3, iterations: int = 100
) -> nn.Linear:
    """Fit multinomial logistic regression to features [rows, width] and class ids [rows], by L-BFGS.

    It minimises mean cross-entropy plus `l2 / 2` times the squared weights, on standardised features.
    The standardisation is folded into the layer, which takes the features as they are, in float32.
    """
    require("features", features, Tensor, "a tensor [rows, width], such as collect_features(...).features")
    require("labels", labels, Tensor, "a tensor of class ids")
    if features.ndim != 2 or labels.shape != features.shape[:1] or not len(labels):
        raise ValueError(
            f"features {tuple(features.shape)} and labels {tuple(labels.shape)} are not [n, width] and [n]"
        )
    x, y = features.detach().to(torch.float32, copy=True), labels.long().to(features.device)
    mean, spread = x.mean(0), x.std(0, correction=0)
    spread = torch.where(spread > 1e-6 * mean.abs(), spread, 1)
    x.sub_(mean).div_(spread)
    layer = nn.utils.skip_init(nn.Linear, x.shape[1], num_classes or int(y.max()) + 1, device=x.device)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=iterations, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(layer(x), y) + l2 / 2 * layer.weight.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    layer.requires_grad_(False).zero_grad()
    layer.weight.div_(spread)
    layer.bias.sub_(layer.weight @ mean)
    return layer


@dataclass(frozen=True)
class Features:
    """One row for each sample: `features` [samples, ...] on the CPU, and `labels` and `ids` if batches had them."""

    features: Tensor
    labels: Tensor | None = None
    ids: list[Any] | None = None


def collect_features(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    layer: str | nn.Module | None = None,
    forward: Callable[[nn.Module, Any], Tensor] | None = None,
    gradients: bool = False,
    device: str | torch.device | None = None,
    out: str | os.PathLike[str] | None = None,
    unpack: Unpack = unpack_batch,
) -> Features:
    """Run `model` over `loader`, and keep its output, the output of `layer`, or `forward(model, inputs)`.

    A DataLoader's rows come back in the data set's order and once each, whatever its sampler shuffled or padded.
    Other iterables keep their own order, process after process. Every process must call, and gets all rows.

    With `gradients`, autograd stays on and the model's mode is left alone, for models that adapt as they predict.
    With `out`, a `.npy` file that every process can reach, the features go to disk and come back memory-mapped.
    """
    require_module("model", model)
    require("layer", layer, str | nn.Module | None, "a part of the model, or its name")
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    device = device_of(model, device)
    store = _Rows(None if out is None else Path(out))
    order: list[Any] = []
    labels: list[Tensor] = []
    ids: list[Any] = []
    checksum = 0.0
    with ExitStack() as stack:
        stack.callback(store.discard)
        stack.enter_context(torch.set_grad_enabled(gradients))
        if not gradients:
            stack.enter_context(evaluating(model))
        run = _reader(model, layer, forward, stack)
        for indices, batch in _indexed(loader):
            inputs, target, names = unpack(batch)
            rows = run(to_device(inputs, device)).detach()
            if indices is not None and len(rows) != len(indices):
                raise ValueError(f"a batch of {len(indices)} samples gave {len(rows)} rows of features")
            store.add(rows)
            checksum += float(rows.cpu().double().abs().sum())
            order += indices or [(rank(), len(order) + row) for row in range(len(rows))]
            if target is not None:
                labels += torch.as_tensor(target).cpu().clone().unbind()
            if names is not None:
                ids += names.tolist() if isinstance(names, Tensor) else names

        order = _in_shared_terms(loader, order, checksum)
        parts = gather((order, torch.stack(labels) if labels else None, ids, store.finish()))
        places: dict[Any, tuple[int, int]] = {}
        for process, part in enumerate(parts):
            for row, index in enumerate(part[0]):
                places.setdefault(index, (process, row))
        if not places:
            raise ValueError("the loader gave no batch")
        picks = [places[index] for index in sorted(places)]
        first = parts[picks[0][0]]
        return Features(
            store.merge([part[3] for part in parts], picks),
            None if first[1] is None else torch.stack([parts[p][1][row] for p, row in picks]),  # type: ignore[index]
            [parts[p][2][row] for p, row in picks] if first[2] else None,
        )


def _in_shared_terms(loader: Iterable[Any], order: list[Any], checksum: float) -> list[Any]:
    """Keys for this process's rows that another process has too only for the same sample."""
    dataset = getattr(loader, "dataset", None)
    indexed = not order or isinstance(order[0], int)
    is_part = isinstance(dataset, Subset) or isinstance(getattr(loader, "sampler", None), DistributedSampler)
    is_whole = indexed and not is_part and isinstance(dataset, Sized) and len(set(order)) == len(dataset)
    wholes, sums = zip(*gather((is_whole, checksum)), strict=True)
    if all(wholes) and not np.allclose(sums, sums[0], rtol=1e-5):  # Each process has a data set of its own.
        return [(rank(), index) for index in order]
    while world_size() > 1 and indexed and isinstance(dataset, Subset):
        order, dataset = [int(dataset.indices[index]) for index in order], dataset.dataset
    return order


def _reader(
    model: nn.Module, layer: str | nn.Module | None, forward: Callable[..., Tensor] | None, stack: ExitStack
) -> Callable[[Any], Tensor]:
    def call(inputs: Any) -> Any:
        return forward(model, inputs) if forward else model(inputs)

    if layer is None:
        return lambda inputs: main_tensor(call(inputs))
    layers = dict(model.named_modules())
    if isinstance(layer, str) and layer not in layers:
        raise ValueError(f"the model has no layer {layer!r}; its layers are {', '.join(filter(None, layers))}")
    seen: list[Tensor] = []
    # The copy keeps a later in-place activation from changing what the layer gave.
    hook = (layers[layer] if isinstance(layer, str) else layer).register_forward_hook(
        lambda _module, _inputs, output: seen.append(main_tensor(output).detach().clone())
    )
    stack.callback(hook.remove)

    def read(inputs: Any) -> Tensor:
        seen.clear()
        call(inputs)
        if len(seen) != 1:
            raise ValueError(f"the layer ran {len(seen)} times for one batch; pass forward= to pick its output")
        return seen[0]

    return read


def _indexed(loader: Iterable[Any]) -> Iterator[tuple[list[int] | None, Any]]:
    """Each batch with the data set indices in it, where a sampler knows them."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler:
        return ((None, batch) for batch in loader)
    batches = [list(map(int, indices)) for indices in loader.batch_sampler]
    if loader.drop_last and isinstance(loader.batch_size, int):
        every = list(map(int, loader.sampler))
        batches = [every[start : start + loader.batch_size] for start in range(0, len(every), loader.batch_size)]
    fixed = DataLoader(
        loader.dataset,
        batch_sampler=batches,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=loader.generator,
    )
    return zip(batches, fixed, strict=True)


class _Rows:
    """One process's rows, in memory or in a file beside the final one."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._batches: list[Tensor] = []
        self._layout: tuple[Any, ...] | None = None
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._part(rank()).write_bytes(b"")

    def _part(self, process: int) -> Path:
        assert self.path is not None
        return self.path.with_name(f".rows-{process}-{self.path.name}")

    def add(self, rows: Tensor) -> None:
        rows = rows.to("cpu", torch.float32 if rows.dtype == torch.bfloat16 else rows.dtype, copy=True)
        layout = (rows.numpy().dtype, tuple(rows.shape[1:]))
        if self._layout not in (None, layout):
            raise ValueError(f"features were {self._layout} and are now {layout}; pool them to one size in forward=")
        self._layout = layout
        if self.path:
            with self._part(rank()).open("ab") as stream:
                stream.write(rows.numpy().tobytes())
        else:
            self._batches.append(rows)

    def finish(self) -> Any:
        """What the other processes need in order to find these rows."""
        return self._layout if self.path else torch.cat(self._batches) if self._batches else None

    def merge(self, parts: list[Any], picks: list[tuple[int, int]]) -> Tensor:
        if self.path is None:
            return torch.stack([parts[process][row] for process, row in picks])
        path = self.path
        dtype, shape = parts[picks[0][0]]
        size = int(np.prod(shape)) * dtype.itemsize

        def write() -> None:
            with atomic(path) as temporary, temporary.open("wb") as stream, ExitStack() as stack:
                header = {"descr": dtype.str, "fortran_order": False, "shape": (len(picks), *shape)}
                np.lib.format.write_array_header_1_0(stream, header)
                sources = [stack.enter_context(self._part(process).open("rb")) for process in range(len(parts))]
                for process, row in picks:
                    sources[process].seek(row * size)
                    stream.write(sources[process].read(size))

        on_first(write)
        return torch.from_numpy(np.load(path, mmap_mode="c"))

    def discard(self) -> None:
        if self.path:
            self._part(rank()).unlink(missing_ok=True)
