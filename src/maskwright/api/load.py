"""`load`: a model to predict with in Python."""

from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.api.devices import model_device
from maskwright.inference.model import Model, ModelOptions, open_model
from maskwright.inference.postprocessing import PostProcessing
from maskwright.schema.plan import PredictionPrecision
from maskwright.support.files import PathLike

if TYPE_CHECKING:
    from torch import nn


def load(
    run: PathLike,
    *,
    device: str = "auto",
    precision: PredictionPrecision = "auto",
    threshold: float | None = None,
    min_size: int | None = None,
    mpp: float | None = None,
    tta: bool = False,
    module: "nn.Module | None" = None,
) -> Model:
    """The model of a run, a model folder or an ONNX file. `module` is a fresh copy of your own, if the run trained one.

    A pixel leaves the background only if it is at least `threshold` sure to, in a region of at least `min_size` pixels.
    Without them, a model of objects takes those that it was fitted with. `mpp` is the microns per pixel at which it sees slides.
    """

    model_options = ModelOptions(precision, tta, module, PostProcessing(threshold, min_size), mpp)
    with model_device(Path(run), device, shares_work=False) as local_device:
        opened = open_model(Path(run), local_device, model_options)
        return Model(opened.predictor, opened.module)
