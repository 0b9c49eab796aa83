"""`export`: trace the model, check the result against PyTorch, quantise it if asked, and write it."""

from contextlib import suppress
from pathlib import Path

import torch

from maskwright.datasets.for_model import read_for_model
from maskwright.errors import MaskwrightError
from maskwright.models.segmenter import find_model, load_segmenter
from maskwright.onnx_export.graph import check_export, to_onnx
from maskwright.onnx_export.tiling import with_tiling
from maskwright.runs.history import find_record
from maskwright.schema.card import refuse_volumes
from maskwright.schema.catalog import DataOptions
from maskwright.schema.results import ExportResult
from maskwright.support.console import say
from maskwright.support.files import PathLike, atomic
from maskwright.workflows.export_check import check_tiling
from maskwright.workflows.export_int8 import calibrate_and_quantise, measure_cost


def export_model(
    run: Path, data: PathLike | None, *, out: Path, int8: bool, one_tile: bool, module: torch.nn.Module | None
) -> ExportResult:
    folder = find_model(run)
    model = load_segmenter(folder, module)
    if int8:
        refuse_volumes(model.card, "--int8")
    # Before the slow export, so that a mistake in the data shows at once.
    catalog, is_tiled = None, not one_tile and model.card.model.volume is None
    if int8 or data:
        catalog = read_for_model(model.card, find_record(folder), data, DataOptions())
    elif is_tiled:
        with suppress(MaskwrightError):  # A model can be exported without its data.
            catalog = read_for_model(model.card, find_record(folder), None, DataOptions())

    say("Exporting. This can take a minute.")
    proto = to_onnx(model)
    agreement, difference = check_export(model, proto.SerializeToString())
    say(f"On single tiles it agrees with PyTorch on {agreement:.3%} of pixels, and logits differ by {difference:.1g}.")
    if is_tiled:
        agreement = min(agreement, check_tiling(model, with_tiling(proto, model.card.model), catalog))
    else:
        say("It holds the network alone, so it gives other masks than `predict` unless you tile as that does.")

    cost = None
    if int8 and catalog is not None:
        quantised = calibrate_and_quantise(proto, model.card, catalog)
        cost = measure_cost(proto, quantised, model.card, catalog)
        proto = quantised

    if is_tiled:
        proto = with_tiling(proto, model.card.model)
    with atomic(out) as temporary:
        temporary.write_bytes(proto.SerializeToString())
    say(f"Wrote {out}, {out.stat().st_size / 1e6:.1f} MB.")
    return ExportResult(file=out, agreement=agreement, largest_difference=difference, int8=cost)
