"""`evaluate`: a model's scores on labelled data."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from maskwright.commands.flags import DataFlags, data_options
from maskwright.distributed.launcher import in_processes
from maskwright.schema.plan import PredictionPrecision
from maskwright.schema.scores import Scores
from maskwright.scoring.request import ScoringRequest
from maskwright.support.files import PathLike

if TYPE_CHECKING:
    import torch


@in_processes
def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    per_image: PathLike | None = None,
    boundaries: bool = False,
    spacing: str | float | Sequence[float] | None = None,
    tolerance: float | None = None,
    threshold: float | None = None,
    min_size: int = 0,
    tta: bool = False,
    device: str = "auto",
    processes: int = 1,
    precision: PredictionPrecision = "auto",
    module: "torch.nn.Module | None" = None,
    **flags: Unpack[DataFlags],
) -> Scores:
    """Score a model at the labels' own size: on the run's held-out images, or on all of `data`, unless a split is named.

    `run` may be an ONNX file. `per_image` names a CSV file. `module` is a fresh copy of your own, if the run trained one.
    `threshold` and `min_size` are those of `predict`.
    """
    from maskwright.prediction.caution import Caution
    from maskwright.prediction.loading import ModelOptions
    from maskwright.workflows.evaluate import evaluate_model, locate_model

    request = ScoringRequest.from_flags(split, per_image, boundaries, spacing, tolerance)
    model = locate_model(Path(run))
    options = data_options(data or model.data_root, flags, request.voxel)
    return evaluate_model(
        model, data, options, request, ModelOptions(precision, tta, module, Caution(threshold, min_size)), device
    )
