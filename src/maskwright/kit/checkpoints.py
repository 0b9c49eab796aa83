"""Atomic checkpoints of named objects, and restoring objects from those or from other people's files."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
import torch
from torch import nn

from maskwright.errors import FileError, MaskwrightError, some
from maskwright.kit.arguments import require, require_members, require_path, wrong
from maskwright.kit.schedules import Mode, check_mode, improves
from maskwright.kit.weight_files import (
    DamagedFile,
    Mismatch,
    clean_keys,
    find_weights,
    match_weights,
    read_file,
    without_prefix,
)
from maskwright.support.console import say
from maskwright.support.files import atomic, check_version, remove_leftovers
from maskwright.support.optimizer_state import load_optimizer_state
from maskwright.support.processes import gather, on_first, rank, world_size

_FORMAT = 1
_MARK = "maskwright_checkpoint"
_ARRAY = "numpy_array"
_LIGHTNINGS_LISTS = {"optimizer_states": torch.optim.Optimizer, "lr_schedulers": torch.optim.lr_scheduler.LRScheduler}
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".tar")
_LISTED_NAMES = 30
_OBJECTS = "a dict of named objects, such as {'model': model, 'epoch': 0}"


@dataclass(frozen=True)
class Restored:
    """What was restored. A fresh start has no `path` and step 0.

    `values` holds what was saved without being stateful, such as an epoch; on a fresh start, the plain values
    among the objects as they were given. `mismatches` holds, for each model
    that did not fit exactly, its `missing`, `unexpected` and `misshapen` keys. `defaults` names the plain values that
    the file lacks, and that are in `values` as they were given.
    """

    path: Path | None = None
    step: int = 0
    best: float | None = None
    values: dict[str, Any] = field(default_factory=dict)
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    defaults: tuple[str, ...] = ()


def _plain(value: Any, where: str) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes):
        return _big(value) if type(value) is int else value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Counter):  # MultiStepLR keeps its milestones in one.
        return Counter(_plain(dict(value), where))
    if isinstance(value, Mapping):
        return {_plain(key, where): _plain(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_plain(item, where) for item in value)
    if isinstance(value, torch.dtype | torch.device):
        return value
    raise TypeError(f"{where} is a {type(value).__name__}, which cannot be stored safely; give it a state_dict")


def _big(number: int) -> Any:
    return number if abs(number) < 2**63 else {"big_integer": str(number)}


def _revive(value: Any) -> Any:
    if type(value) is dict:
        if value.keys() == {_ARRAY}:
            return value[_ARRAY].numpy()
        if value.keys() == {"big_integer"}:
            return int(value["big_integer"])
        return {key: _revive(item) for key, item in value.items()}
    return type(value)(_revive(item) for item in value) if type(value) in (list, tuple) else value


def _is_generator(item: Any) -> bool:
    return isinstance(item, torch.Generator | np.random.Generator)


def _plain_values(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Those that have no state to load, and so come back in `Restored.values`."""
    require_members("objects", objects, ["items", "keys"], _OBJECTS)
    if isinstance(objects, nn.Module):
        raise wrong("objects", objects, _OBJECTS)
    values = {}
    for name, item in objects.items():
        if isinstance(item, type):
            raise wrong(name, item, "an instance")
        if not hasattr(item, "load_state_dict") and not _is_generator(item):
            values[name] = item
    return values


def _state(item: Any) -> Any:
    if isinstance(item, nn.Module):
        state = item.state_dict()
        return {clean: state[key] for clean, key in clean_keys(item).items()}
    if _is_generator(item):
        return item.get_state() if isinstance(item, torch.Generator) else item.bit_generator.state
    return item.state_dict()


def _load(item: Any, state: Any) -> None:
    if isinstance(item, torch.Generator):
        item.set_state(state)
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = state
    elif isinstance(item, torch.optim.Optimizer):
        load_optimizer_state(item, state)
    else:
        item.load_state_dict(state)


def _load_fraction(item: Any, states: list[Any]) -> None:
    """Give a process its own state. After a change of process count, counters are dealt out so that sums hold."""
    own = states[rank() :: world_size()]
    if hasattr(item, "add_state"):
        item.reset()
        for state in own:
            item.add_state(state)
    elif own:
        _load(item, own[0])


def restore(
    path: str | os.PathLike[str] | None,
    objects: Mapping[str, Any],
    *,
    strict: bool = False,
    log: Callable[[str], None] | None = say,
) -> Restored:
    """Load a checkpoint, or someone else's weights, into the named objects. With no path, start afresh.

    `module.` and `_orig_mod.` in keys do not matter. A model's keys that do not fit are reported, or refused
    with `strict`. It is an error when no key fits, or when the file lacks an object; nothing is loaded then.
    A plain value among the objects, such as an epoch, cannot be changed in place: read it from the result's `values`.
    One that the file lacks keeps its default, unless `strict`.

    It reads `.pt`, `.ckpt` and `.safetensors`. From Lightning's, it takes the weights under a prefix such as `net.`,
    and the optimizers and schedulers in order. If two prefixes fit, name the model after one. NumPy values, paths and
    an `argparse.Namespace` are read without running code, and a file with any other Python object is refused.
    """
    plain = _plain_values(objects)
    if path is None or path == "":
        return Restored(values=plain)
    require_path("path", path)
    path = Path(path)
    content = read_file(path)
    if not isinstance(content, Mapping):
        raise FileError(path, f"holds a {type(content).__name__} and no state dict. Save `model.state_dict()`.")
    ours = _MARK in content
    if ours:
        check_version(path, content[_MARK], _FORMAT)
        content = _revive(content)
    values = content["values"] if ours else _foreign_values(content, plain)
    objects = {name: item for name, item in objects.items() if name not in values}
    shared, by_process = (content["objects"], content["by_process"]) if ours else (_foreign(content, objects), {})
    absent = [name for name in objects if name not in shared and name not in by_process]
    defaults = {name: plain[name] for name in absent if name in plain and not strict}
    if lacking := [name for name in absent if name not in defaults]:
        held = some([*shared, *by_process, *values] if ours else content, _LISTED_NAMES) or "no state"
        raise FileError(path, f"holds nothing for {some(lacking)}. It holds: {held}.")
    values |= defaults
    objects = {name: item for name, item in objects.items() if name not in defaults}
    for name in plain.keys() & objects.keys():
        raise wrong(name, plain[name], f"the object whose state {path} holds")

    weights, mismatches = {}, {}
    for name, item in objects.items():
        if isinstance(item, nn.Module):
            weights[name], mismatch = match_weights(item, shared[name])
            if mismatch and (strict or not any("num_batches_tracked" not in key for key in weights[name])):
                raise FileError(path, f"does not fit {name}: {mismatch}. Is it a checkpoint of another model?")
            if mismatch:
                mismatches[name] = mismatch
    for name, item in objects.items():
        if name in weights:
            item.load_state_dict({**item.state_dict(), **weights[name]})
        elif name in by_process:
            _load_fraction(item, by_process[name])
        else:
            _load(item, shared[name])
    for name, mismatch in mismatches.items():
        if log:
            log(f"{path}: not loaded into {name}: {mismatch}")
    if defaults and log:
        log(f"{path}: has no {some(defaults, _LISTED_NAMES)}, so the values that were passed stay.")
    if ours:
        return Restored(path, content["step"], content["best"], values, mismatches, tuple(defaults))
    step = values.get("step", values.get("global_step"))
    return Restored(path, step if isinstance(step, int) else 0, None, values, mismatches, tuple(defaults))


def _foreign_values(content: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key in asked or isinstance(value, int | float | str)}


def _foreign(content: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    several = sum(isinstance(item, nn.Module) for item in objects.values()) > 1
    states: dict[str, Any] = {}
    for key, kind in _LIGHTNINGS_LISTS.items():  # They have no names, so they go by their order.
        names = [name for name, item in objects.items() if isinstance(item, kind)]
        if isinstance(content.get(key), list) and len(content[key]) == len(names):
            states |= dict(zip(names, content[key], strict=True))
    for name, item in objects.items():
        state = content.get(name, content.get(f"{name}_state_dict"))
        if isinstance(item, nn.Module):
            state = _weights_for(item, name, state if isinstance(state, Mapping) else None, content, several=several)
        if state is not None:
            states[name] = state
    return states


def _weights_for(module: nn.Module, name: str, named: Any, content: Any, *, several: bool) -> Mapping[str, Any] | None:
    """One of several modules must be named, by a key of the file or by the start of its weights' keys."""
    weights = find_weights(content if named is None else named, name)
    if weights is None or (several and named is None and not any(str(key).startswith(f"{name}.") for key in weights)):
        return None
    return without_prefix(module, weights, name)


def _save(content: dict[str, Any], path: Path) -> None:
    try:
        with atomic(path) as temporary, temporary.open("wb") as stream:
            torch.save(content, stream)
    except (RuntimeError, OSError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch buries a full disk in its own error.
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None


class Checkpoints:
    """A folder with the last `keep` checkpoints, `step-N.pt`, and the one with the best score, `best.pt`."""

    def __init__(self, folder: str | os.PathLike[str], *, keep: int = 3, mode: Mode = "max") -> None:
        if keep < 1:
            raise ValueError(f"keep is {keep}; it must be at least 1")
        require_path("folder", folder)
        check_mode(mode)
        self.folder = Path(folder)
        self.keep = keep
        self.mode = mode
        self.best_path = self.folder / "best.pt"
        self._best: float | None = None
        self._knows_best = False

    def paths(self) -> list[Path]:
        """The step files, oldest first."""
        return [path for _, path in self._numbered()]

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in self.folder.glob("step-*.pt"))
        return sorted((int(match[1]), self.folder / match[0]) for match in matches if match)

    def _read_best(self) -> float | None:
        try:
            return float(read_file(self.best_path)["best"])
        except FileError as error:
            if isinstance(error, DamagedFile):
                say(f"{error} The next scored checkpoint replaces it.")
            return None

    @property
    def best(self) -> float | None:
        """The score in `best.pt`, also from an earlier process."""
        if not self._knows_best:
            self._best, self._knows_best = self._read_best(), True
        return self._best

    def save(self, step: int, objects: Mapping[str, Any], *, score: float | None = None) -> Path:
        """Write one file, whole or not at all. Every process must call; the first one writes.

        An object is anything with `state_dict`, a torch or NumPy generator, or a plain value. Generators, and
        objects whose `per_process` is true, are stored for each process. On another process count, an object with
        `reset` and `add_state` gets its share of those states, so that its sums hold.

        The file loads with `torch.load(weights_only=True)`: NumPy scalars and paths are stored as numbers and strings.
        Saving an earlier step than the folder has renames the later files to `.abandoned`.
        """
        require("step", step, SupportsInt, "the step's number, and then the objects")
        _plain_values(objects)
        content: dict[str, Any] = {_MARK: _FORMAT, "step": int(step), "objects": {}, "by_process": {}, "values": {}}
        for name, item in objects.items():
            if _is_generator(item) or getattr(item, "per_process", False):
                content["by_process"][name] = gather(_plain(_state(item), name))
            elif hasattr(item, "state_dict"):
                content["objects"][name] = _plain(_state(item), name)
            else:
                content["values"][name] = _plain(item, name)
        path = self.folder / f"step-{step:08d}.pt"
        self._best = on_first(lambda: self._write(path, content, None if score is None else float(score)))
        self._knows_best = True
        return path

    def _write(self, path: Path, content: dict[str, Any], score: float | None) -> float | None:
        better = score is not None and improves(score, self.best, self.mode)
        content["best"] = score if better else self.best
        for target in [self.best_path, path] if better else [path]:
            _save(content, target)
        for step, later in self._numbered():
            if step > content["step"]:  # Left by a run that was rolled back: `restore` must not take it for the newest.
                later.replace(later.with_suffix(".abandoned"))
        for stale in self.paths()[: -self.keep]:
            stale.unlink(missing_ok=True)
        remove_leftovers(self.folder)
        return content["best"]

    def restore(self, objects: Mapping[str, Any], *, log: Callable[[str], None] | None = say) -> Restored:
        """Load the newest sound checkpoint, strictly, or start afresh if the folder has none.

        A damaged file is named and passed over. If all are damaged, that is an error and not a fresh start.
        """
        damaged = []
        for path in reversed(self.paths()):
            try:
                return restore(path, objects, strict=True)
            except DamagedFile as error:
                damaged.append(path)
                if log:
                    log(f"{error} Trying the checkpoint before it.")
        if damaged:
            raise MaskwrightError(f"Every checkpoint is damaged: {some(damaged)}. Remove them to start afresh.")
        others = sorted(path.name for path in self.folder.glob("*") if path.suffix in _WEIGHT_SUFFIXES)
        if others and log:
            log(
                f"Starting afresh: {self.folder} has no step-N.pt. It holds {some(others)}; "
                "to go on from one of those, pass its path to kit.restore."
            )
        return restore(None, objects)
