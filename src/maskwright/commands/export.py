"""`export`: a model as one ONNX file."""

from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.errors import FileError
from maskwright.schema.results import ExportResult
from maskwright.support.files import PathLike, check_new_file

if TYPE_CHECKING:
    from torch import nn


def export(
    run: PathLike,
    data: PathLike | None = None,
    *,
    out: PathLike,
    int8: bool = False,
    one_tile: bool = False,
    overwrite: bool = False,
    module: "nn.Module | None" = None,
) -> ExportResult:
    """Write the model, with its normalisation, classes and tiling, to the ONNX file `out`.

    `int8` calibrates on the training images of `data`, or of the run. `module` is as in `load`.
    With `one_tile`, the graph is the network alone, for runtimes that have no loops.
    """
    from maskwright.workflows.export import export_model

    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise FileError(out, "does not end in .onnx. Give --out such a name.")
    check_new_file(out, overwrite=overwrite)
    return export_model(Path(run), data, out=out, int8=int8, one_tile=one_tile, module=module)
