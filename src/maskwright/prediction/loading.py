"""A run, a model folder or an ONNX file as a Predictor."""

from pathlib import Path

import torch

from maskwright.errors import MaskwrightError
from maskwright.models.segmenter import find_model, load_segmenter
from maskwright.prediction.model import Predictor
from maskwright.prediction.onnx_runtime import open_onnx
from maskwright.schema.plan import Precision
from maskwright.support.files import digest


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def open_model(
    path: Path, device: torch.device, precision: Precision, custom: torch.nn.Module | None, *, tta: bool = False
) -> tuple[Predictor, torch.nn.Module | None]:
    """With the torch module behind it, if there is one."""
    if is_onnx(path):
        if precision != "fp32":
            raise MaskwrightError("An ONNX file has the precision that it was exported with. Leave out --precision.")
        return Predictor(*open_onnx(path, device), tta=tta), None
    model = load_segmenter(path, custom)
    return Predictor.of(model, device, precision, tta=tta), model


def model_digest(path: Path) -> str:
    return digest(path) if is_onnx(path) else digest(*sorted(find_model(path).glob("model.*")))
