"""`examples.npz` and `scenes.npz`: small layers of some images, so that a report needs no model or data."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from maskwright.errors import FileError
from maskwright.support.files import atomic, check_version

Examples = Mapping[str, Mapping[str, np.ndarray]]
_FORMAT = 1
_LAYERS = ("photo", "truth", "predicted", "true_objects", "predicted_objects", "fates", "sides")


def save_examples(path: Path, examples: Examples) -> None:
    arrays: dict[str, np.ndarray] = {}
    for number, layers in enumerate(examples.values()):
        arrays |= {f"{layer}{number}": layers[layer] for layer in _LAYERS if layer in layers}
    with atomic(path) as temporary, temporary.open("wb") as stream:
        np.savez_compressed(stream, allow_pickle=False, format=_FORMAT, names=np.array(list(examples), str), **arrays)


def load_examples(path: Path) -> Examples:
    if not path.is_file():
        return {}
    try:
        with np.load(path, allow_pickle=False) as stored:
            check_version(path, int(stored["format"]), _FORMAT)
            layers = [layer for layer in _LAYERS if f"{layer}0" in stored]
            return {
                str(name): {layer: stored[f"{layer}{number}"] for layer in layers}
                for number, name in enumerate(stored["names"])
            }
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise FileError(path, "is damaged. Remove it, and the report will come without these pictures.") from None
