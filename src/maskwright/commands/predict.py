"""`predict`: masks for images and folders."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.distributed.launcher import in_processes
from maskwright.schema.plan import PredictionPrecision
from maskwright.schema.results import PredictResult
from maskwright.schema.volume import voxel_spacing
from maskwright.support.files import PathLike

if TYPE_CHECKING:
    from torch import nn


@in_processes
def predict(
    run: PathLike,
    *inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    confidence: bool = False,
    overlays: bool = False,
    polygons: bool = False,
    areas: bool = False,
    spacing: str | Sequence[float] | None = None,
    tta: bool = False,
    device: str = "auto",
    processes: int = 1,
    precision: PredictionPrecision = "auto",
    overwrite: bool = False,
    module: "nn.Module | None" = None,
) -> PredictResult:
    """Write a mask for each image file, and for each image under each folder, in the training labels' own encoding.

    A mask has its input's size, relative path and stem. A bad file is named in an error after the rest are done.
    `confidence`, `overlays` and `polygons` each fill a subfolder of that name, and `areas` writes `areas.csv`.
    `spacing` replaces that in the header of a volume.
    """
    from maskwright.prediction.loading import ModelOptions
    from maskwright.prediction.outputs import outputs_named
    from maskwright.workflows.predict import predict_images

    return predict_images(
        Path(run),
        _flatten(inputs),
        out=Path(out),
        outputs=outputs_named(mask=True, confidence=confidence, overlays=overlays, polygons=polygons, areas=areas),
        model_options=ModelOptions(precision, tta, module),
        device=device,
        overwrite=overwrite,
        spacing=voxel_spacing(spacing),
    )


def _flatten(inputs: Sequence[PathLike | Iterable[PathLike]]) -> list[Path]:
    paths = []
    for item in inputs:
        if isinstance(item, str | os.PathLike):
            paths.append(Path(item))
        else:
            paths.extend(map(Path, item))
    return paths
