"""Semantic segmentation from a folder and a time budget. Each command is a function here."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maskwright.commands.check import check
    from maskwright.commands.compare import compare
    from maskwright.commands.demo import demo
    from maskwright.commands.distill import distill
    from maskwright.commands.embed import embed
    from maskwright.commands.evaluate import evaluate
    from maskwright.commands.export import export
    from maskwright.commands.load import load
    from maskwright.commands.paint import paint
    from maskwright.commands.predict import predict
    from maskwright.commands.report import report
    from maskwright.commands.resume import resume
    from maskwright.commands.review import review
    from maskwright.commands.score import score
    from maskwright.commands.serve import serve
    from maskwright.commands.train import train
    from maskwright.errors import MaskwrightError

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

# Imported on first use, so that `--help` and `maskwright.kit` load only what they need.
_HOMES = {
    "MaskwrightError": "errors",
    "check": "commands.check",
    "compare": "commands.compare",
    "demo": "commands.demo",
    "distill": "commands.distill",
    "embed": "commands.embed",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "load": "commands.load",
    "paint": "commands.paint",
    "predict": "commands.predict",
    "report": "commands.report",
    "resume": "commands.resume",
    "review": "commands.review",
    "score": "commands.score",
    "serve": "commands.serve",
    "train": "commands.train",
}


def __getattr__(name: str) -> Any:
    if name == "kit":
        return importlib.import_module("maskwright.kit")
    if name not in _HOMES:
        raise AttributeError(f"module 'maskwright' has no attribute {name!r}")
    return getattr(importlib.import_module(f"maskwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
