"""Semantic segmentation from a folder and a time budget. Each command is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maskwright.api.checking import check
    from maskwright.api.demonstration import demo
    from maskwright.api.embedding import embed
    from maskwright.api.evaluation import evaluate, score
    from maskwright.api.prediction import load, predict
    from maskwright.api.training import train
    from maskwright.errors import MaskwrightError

__version__ = "0.1.0"
__all__ = ["MaskwrightError", "check", "demo", "embed", "evaluate", "load", "predict", "score", "train"]

# Imported on first use, so that `--help` and `maskwright.kit` load only what they need.
_HOMES = {
    "MaskwrightError": "errors",
    "check": "api.checking",
    "demo": "api.demonstration",
    "embed": "api.embedding",
    "evaluate": "api.evaluation",
    "load": "api.prediction",
    "predict": "api.prediction",
    "score": "api.evaluation",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name == "kit":
        return importlib.import_module("maskwright.kit")
    if name not in _HOMES:
        raise AttributeError(f"module 'maskwright' has no attribute {name!r}")
    return getattr(importlib.import_module(f"maskwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
