"""`predict`: masks for images and folders."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.distributed.launcher import in_processes
from maskwright.errors import MaskwrightError, some
from maskwright.schema.plan import PredictionPrecision
from maskwright.schema.results import PredictResult
from maskwright.schema.volume import parse_spacing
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
    objects: bool = False,
    format: str | Iterable[str] = (),
    spacing: str | float | Sequence[float] | None = None,
    threshold: float | None = None,
    min_size: int = 0,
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
    `objects` writes numbered masks to its subfolder, with `objects.csv` and `counts.csv`.
    `format` is `coco`, `labelme`, `cvat` or `label-studio`, or several: each fills a subfolder for that tool to import.
    `spacing` replaces that in the header of a volume, or is the size of a picture's pixels for its objects.
    A pixel leaves the background only if it is at least `threshold` sure to, in a region of at least `min_size` pixels.
    """
    from maskwright.prediction.caution import Caution
    from maskwright.prediction.loading import ModelOptions
    from maskwright.prediction.outputs import FORMATS, outputs_named
    from maskwright.workflows.predict import predict_images

    formats = [format] if isinstance(format, str) else list(format or ())
    if not set(formats) <= set(FORMATS):
        raise MaskwrightError(f"--format is one of {', '.join(FORMATS)}, and not {some(formats)}.")
    return predict_images(
        Path(run),
        _flatten(inputs),
        out=Path(out),
        outputs=outputs_named(
            mask=True,
            confidence=confidence,
            overlays=overlays,
            polygons=polygons,
            areas=areas,
            objects=objects,
            **dict.fromkeys(formats, True),
        ),
        model_options=ModelOptions(precision, tta, module, Caution(threshold, min_size)),
        device=device,
        overwrite=overwrite,
        spacing=parse_spacing(spacing),
    )


def _flatten(inputs: Sequence[PathLike | Iterable[PathLike]]) -> list[Path]:
    paths = []
    for item in inputs:
        if isinstance(item, str | os.PathLike):
            paths.append(Path(item))
        else:
            paths.extend(map(Path, item))
    return paths
