"""`load`: a model to predict with in Python."""

from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.schema.plan import PredictionPrecision
from maskwright.support.files import PathLike

if TYPE_CHECKING:
    from torch import nn

    from maskwright.prediction.model import Model


def load(
    run: PathLike,
    *,
    device: str = "auto",
    precision: PredictionPrecision = "auto",
    threshold: float | None = None,
    min_size: int = 0,
    tta: bool = False,
    module: "nn.Module | None" = None,
) -> "Model":
    """The model of a run, a model folder or an ONNX file. `module` is a fresh copy of your own, if the run trained one.

    A pixel leaves the background only if it is at least `threshold` sure to, in a region of at least `min_size` pixels.
    """
    from maskwright.prediction.caution import Caution
    from maskwright.prediction.loading import ModelOptions
    from maskwright.workflows.load import load_model

    return load_model(Path(run), ModelOptions(precision, tta, module, Caution(threshold, min_size)), device)
