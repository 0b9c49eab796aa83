"""Reading files of weights without running code, and matching their keys to a module's."""

import argparse
import mmap
import os
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskwright.errors import FileError, some
from maskwright.support.codecs import has_sound_tensors
from maskwright.support.files import reachable

_WRAPPERS = ("module", "_orig_mod")
_CONTAINERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")


class _Dtype:
    """Stands in for NumPy's while a file is read. That takes any state, also one that makes bytes into pointers."""

    def __init__(self, name: str, *_: object) -> None:
        self.dtype = np.dtype(name)
        if self.dtype.kind not in "biufU":
            raise pickle.UnpicklingError(f"GLOBAL numpy.dtype({name!r})")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, stand_in, is_fortran, content = state
        super().__setstate__((version, shape, stand_in.dtype, is_fortran, content))


def _empty_array(*_: object) -> _Array:
    return _Array(0)


def _scalar(stand_in: _Dtype, content: bytes) -> Any:
    return np.frombuffer(content, stand_in.dtype).item()


def _path(*parts: str) -> str:
    return os.path.join("", *parts)


_STAND_INS: list[Any] = [
    argparse.Namespace,
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    *((_empty_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_path, f"pathlib{local}.{kind}Path") for local in ("", "._local") for kind in ("Posix", "Windows")),
]
"""For the plain values that scripts save beside their weights, by the names that a file gives them."""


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
        with torch.serialization.safe_globals(_STAND_INS):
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


def without_prefix(module: nn.Module, stored: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """The module's part of the weights of a wrapper, such as the keys under `net.` of a LightningModule.

    They stay as they are if any fits already, or if several parts would and none has this `name`.
    The keys of other parts stay too, to be listed as unexpected, unless the part was asked for by its name.
    """
    own = {_bare(key) for key in clean_keys(module)}
    bare = {_bare(str(key)): value for key, value in stored.items()}
    if not own or not own.isdisjoint(bare):
        return stored
    starts = {key[: place + 1] for key in bare for place, letter in enumerate(key) if letter == "."}
    fitting = [start for start in starts if all(start + key in bare for key in own)]
    chosen = [f"{name}."] if f"{name}." in starts else fitting
    if len(chosen) != 1:
        return stored
    kept = ((key, value) for key, value in bare.items() if key.startswith(chosen[0]) or chosen[0] != f"{name}.")
    return {key.removeprefix(chosen[0]): value for key, value in kept}
