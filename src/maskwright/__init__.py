"""Semantic segmentation from a folder and a time budget. Each command is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

from maskwright.errors import MaskwrightError

if TYPE_CHECKING:
    from maskwright.api.check import check
    from maskwright.api.compare import compare
    from maskwright.api.demo import demo
    from maskwright.api.distill import distill
    from maskwright.api.embed import embed
    from maskwright.api.evaluate import evaluate
    from maskwright.api.export import export
    from maskwright.api.load import load
    from maskwright.api.paint import paint
    from maskwright.api.predict import predict
    from maskwright.api.report import report
    from maskwright.api.resume import resume
    from maskwright.api.review import review
    from maskwright.api.score import score
    from maskwright.api.serve import serve
    from maskwright.api.train import train

__version__ = "0.3.0"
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
    "paint",
    "predict",
    "report",
    "resume",
    "review",
    "score",
    "serve",
    "train",
]


def __getattr__(name: str) -> Any:
    """Each is imported on first use, so that `--help` and `maskwright.kit` load only what they need."""
    if name == "kit":
        return importlib.import_module("maskwright.kit")
    if name not in __all__:
        raise AttributeError(f"module 'maskwright' has no attribute {name!r}")
    return getattr(importlib.import_module(f"maskwright.api.{name}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
