"""Reading weight files safely, and fitting other people's keys onto a model."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskwright.errors import FileError, some
from maskwright.support.checksums import has_sound_tensors

_WRAPPERS = ("module", "_orig_mod")
_CONTAINERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")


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

    content = path.read_bytes()
    if not has_sound_tensors(content):
        raise ValueError("its checksum does not match")
    return safetensors.torch.load(content)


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
    """The stored values that fit `module`, under its own keys, and what does not fit."""
    own, keys = module.state_dict(), clean_keys(module)
    by_bare = {_bare(clean): clean for clean in keys}
    fitting, seen, unexpected, misshapen = {}, set(), [], []
    for key, value in stored.items():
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
