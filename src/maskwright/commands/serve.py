"""`serve`: a model behind HTTP."""

from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.schema.plan import PredictionPrecision
from maskwright.support.files import PathLike

if TYPE_CHECKING:
    from torch import nn


def serve(
    run: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    threshold: float | None = None,
    min_size: int = 0,
    tta: bool = False,
    device: str = "auto",
    precision: PredictionPrecision = "auto",
    module: "nn.Module | None" = None,
) -> None:
    """Answer `POST /predict` until Ctrl+C or SIGTERM. The options are those of `predict`.

    Beyond loopback, the environment variable MASKWRIGHT_TOKEN must hold a token. `port` 0 takes any that is free.
    """
    from maskwright.prediction.caution import Caution
    from maskwright.prediction.loading import ModelOptions
    from maskwright.workflows.serve import serve_model

    serve_model(Path(run), host, port, ModelOptions(precision, tta, module, Caution(threshold, min_size)), device)
