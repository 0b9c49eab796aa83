"""A run, a model folder or an ONNX file as a Predictor."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from maskwright.errors import MaskwrightError
from maskwright.models.backends import describe_device
from maskwright.models.hub_models import on_this_machine
from maskwright.models.segmenter import Segmenter, find_model, load_segmenter
from maskwright.prediction.caution import Caution
from maskwright.prediction.onnx_runtime import open_onnx
from maskwright.prediction.predictor import Predictor
from maskwright.schema.card import CARD_FILE, WEIGHTS_FILE, Card
from maskwright.schema.plan import PredictionPrecision
from maskwright.support.console import say
from maskwright.support.files import digest


@dataclass(frozen=True)
class ModelOptions:
    """How a saved model is run."""

    precision: PredictionPrecision = "auto"
    tta: bool = False
    module: torch.nn.Module | None = None
    """A fresh copy of the user's own module, if the run trained one."""
    postprocessing: Caution = field(default_factory=Caution)


class OpenModel(NamedTuple):
    predictor: Predictor
    module: Segmenter | None
    """The network behind it. An ONNX file has none."""


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not on_this_machine(path).is_dir()


def open_model(path: Path, device: torch.device, options: ModelOptions) -> OpenModel:
    opened = _open(path, device, options)
    options.postprocessing.check(opened.predictor.card.classes)
    opened.predictor.postprocessing = options.postprocessing
    return opened


def _open(path: Path, device: torch.device, options: ModelOptions) -> OpenModel:
    if is_onnx(path):
        if options.precision not in ("auto", "fp32"):
            raise MaskwrightError("An ONNX file has the precision that it was exported with. Leave out --precision.")
        card, forward = open_onnx(path, device)
        return OpenModel(Predictor(card, forward, tta=options.tta), None)
    model = load_segmenter(path, options.module)
    return OpenModel(Predictor.of(model, device, options.precision, tta=options.tta), model)


def say_device(predictor: Predictor, device: torch.device) -> None:
    say(f"Predicting on {describe_device(device)}, in {predictor.arithmetic}.")


def model_digest(path: Path) -> str:
    if is_onnx(path):
        return digest(path)
    folder = find_model(path)
    return digest(folder / CARD_FILE, folder / WEIGHTS_FILE)


def prediction_identity(path: Path, card: Card, options: ModelOptions) -> str:
    """Differs whenever the same image could get another mask. Ledgers store it."""
    flips = "tta" if options.tta else ""
    is_exact_anyway = options.precision == "auto" and (is_onnx(path) or card.model.precision == "fp32")
    return model_digest(path) + ("fp32" if is_exact_anyway else options.precision) + flips + str(options.postprocessing)
