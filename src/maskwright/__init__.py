"""Semantic segmentation from a folder and a time budget. Each command is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maskwright.api.checking import check
    from maskwright.api.comparing import compare
    from maskwright.api.demonstration import demo
    from maskwright.api.distilling import distill
    from maskwright.api.embedding import embed
    from maskwright.api.evaluation import evaluate, score
    from maskwright.api.exporting import export
    from maskwright.api.prediction import load, predict
    from maskwright.api.reporting import report
    from maskwright.api.reviewing import review
    from maskwright.api.training import resume, train
    from maskwright.errors import MaskwrightError

__version__ = "0.1.0"
__all__ = [
    "MaskwrightError",
    "check",
    "compare",
    "demo",
    "distill",
    "embed",
    "evaluate",
    "export",
    "load",
    "predict",
    "report",
    "resume",
    "review",
    "score",
    "train",
]

# Imported on first use, so that `--help` and `maskwright.kit` load only what they need.
_HOMES = {
    "MaskwrightError": "errors",
    "check": "api.checking",
    "compare": "api.comparing",
    "demo": "api.demonstration",
    "distill": "api.distilling",
    "embed": "api.embedding",
    "evaluate": "api.evaluation",
    "export": "api.exporting",
    "load": "api.prediction",
    "predict": "api.prediction",
    "report": "api.reporting",
    "resume": "api.training",
    "review": "api.reviewing",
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
