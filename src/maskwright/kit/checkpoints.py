"""Atomic checkpoints of named objects, and other people's weight files. Both load without running code."""

import mmap
import os
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
import torch
from torch import Tensor, nn

from maskwright.errors import FileError, MaskwrightError, some
from maskwright.kit.arguments import require, require_members, require_path, wrong
from maskwright.kit.schedules import Mode, check_mode, improves
from maskwright.support.codecs import has_sound_tensors
from maskwright.support.console import say
from maskwright.support.files import atomic, check_version, reachable, remove_leftovers
from maskwright.support.processes import gather, on_first, rank, world_size

_WRAPPERS = ("module", "_orig_mod")
_CONTAINERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")
_FORMAT = 1
_MARK = "maskwright_checkpoint"
_ARRAY = "numpy_array"
_OBJECTS = "a dict of named objects, such as {'model': model, 'epoch': 0}"


class DamagedFile(FileError):
    """The file's bytes are not what was written."""


@dataclass(frozen=True)
class Mismatch:
    """Keys that were not loaded: absent from the file, absent from the model, or of another shape."""

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    misshapen: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshapen)

    def __str__(self) -> str:
        return "; ".join(f"{len(keys)} {kind} ({some(keys)})" for kind, keys in vars(self).items() if keys)


def read_file(path: Path) -> Any:
    """Tensors and plain values from a torch or safetensors file. No code in it can run."""
    if not path.is_file():
        raise FileError(path, "is not a file. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                # torch.load does not look at the checksums; files written without them hold zeros there.
                if all(entry.CRC for entry in archive.infolist() if entry.file_size) and archive.testzip():
                    raise ValueError("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise FileError(
                path,
                "holds Python objects besides tensors, and loading those could run code. "
                "If you trust it, open it yourself and save only its state dict.",
            ) from None
        reason = str(error).partition("\n")[0][:120] or type(error).__name__
        raise DamagedFile(path, f"is damaged or is no checkpoint ({reason}). Use another copy.") from None


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    import safetensors.torch

    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if not has_sound_tensors(content):
            raise ValueError("its checksum does not match")
    return safetensors.torch.load_file(reachable(path))


def find_weights(content: Any, name: str) -> Mapping[str, Tensor] | None:
    """The state dict in a foreign file: under `name`, under a usual key, or the file itself."""
    if not isinstance(content, Mapping):
        return None
    for key in (name, *_CONTAINERS):
        if (found := find_weights(content.get(key), name)) is not None:
            return found
    return content if any(isinstance(value, Tensor) for value in content.values()) else None


def clean_keys(module: nn.Module) -> dict[str, str]:
    """Each key of the module's state dict without what parallel and compiled wrappers add, mapped to the key."""
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    parallel = {path for path, part in module.named_modules(remove_duplicate=False) if isinstance(part, wrappers)}
    keys = {}
    for key in module.state_dict():
        parts = key.split(".")
        kept = (
            part
            for depth, part in enumerate(parts)
            if part != "_orig_mod" and not (part == "module" and ".".join(parts[:depth]) in parallel)
        )
        keys[".".join(kept)] = key
    return keys


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def match_weights(module: nn.Module, stored: Mapping[str, Any]) -> tuple[dict[str, Any], Mismatch]:
    """The stored values that fit `module`, under its own keys, and what does not fit.

    Keys that start with one of the module's `obsolete_keys`, if it has that attribute, are left out.
    """
    obsolete = tuple(getattr(module, "obsolete_keys", ()))
    own, keys = module.state_dict(), clean_keys(module)
    by_bare = {_bare(clean): clean for clean in keys}
    fitting, seen, unexpected, misshapen = {}, set(), [], []
    for key, value in stored.items():
        if str(key).startswith(obsolete):
            continue
        clean = key if key in keys else by_bare.get(_bare(str(key)))
        if clean is None or clean in seen:
            unexpected.append(str(key))
            continue
        seen.add(clean)
        wanted = own[keys[clean]]
        if (
            isinstance(wanted, Tensor)
            and not nn.parameter.is_lazy(wanted)
            and wanted.shape != getattr(value, "shape", None)
        ):
            misshapen.append(clean)
        else:
            fitting[keys[clean]] = value
    return fitting, Mismatch(tuple(key for key in keys if key not in seen), tuple(unexpected), tuple(misshapen))


@dataclass(frozen=True)
class Restored:
    """What was restored. A fresh start has no `path` and step 0.

    `values` holds what was saved without being stateful, such as an epoch; on a fresh start, the plain values
    among the objects as they were given. `mismatches` holds, for each model
    that did not fit exactly, its `missing`, `unexpected` and `misshapen` keys.
    """

    path: Path | None = None
    step: int = 0
    best: float | None = None
    values: dict[str, Any] = field(default_factory=dict)
    mismatches: dict[str, Mismatch] = field(default_factory=dict)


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
    if absent := [name for name in objects if name not in shared and name not in by_process]:
        held = some([*shared, *by_process, *values]) or "no state"
        raise FileError(path, f"holds nothing for {some(absent)}. It holds: {held}.")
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
    if ours:
        return Restored(path, content["step"], content["best"], values, mismatches)
    step = values.get("step", values.get("global_step"))
    return Restored(path, step if isinstance(step, int) else 0, None, values, mismatches)


def _foreign_values(content: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key in asked or isinstance(value, int | float | str)}


def _foreign(content: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    several = sum(isinstance(item, nn.Module) for item in objects.values()) > 1
    states = {}
    for name, item in objects.items():
        state = content.get(name, content.get(f"{name}_state_dict"))
        if isinstance(item, nn.Module):
            state = find_weights(state if several or isinstance(state, Mapping) else content, name)
        if state is not None:
            states[name] = state
    return states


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
        objects whose `per_process` is true, are stored for each process.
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
        return restore(None, objects)
