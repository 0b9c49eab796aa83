"""`export`: a model as one ONNX file."""

import time
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskwright.datasets.for_model import read_for_model
from maskwright.errors import FileError, count
from maskwright.runs.history import find_record
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.record import Record
from maskwright.support.console import say
from maskwright.support.files import PathLike, atomic

if TYPE_CHECKING:
    from torch import nn

_CALIBRATION_TILES = 32
_SCORED_IMAGES = 32


class Int8Cost(Record):
    """Both files on the same images, in ONNX Runtime on this machine's CPU."""

    images: int
    split: str
    miou_float: float | None
    miou_int8: float | None
    speedup: float


class ExportResult(Record):
    file: Path
    agreement: float
    """The share of test pixels on which the float32 file and PyTorch give the same class."""
    largest_difference: float
    """Between their logits."""
    int8: Int8Cost | None = None


def export(
    run: PathLike,
    data: PathLike | None = None,
    *,
    out: PathLike,
    int8: bool = False,
    overwrite: bool = False,
    module: "nn.Module | None" = None,
) -> ExportResult:
    """Write the model, with its normalisation, classes and tiling, to the ONNX file `out`.

    `int8` calibrates on the training images of `data`, or of the run. `module` is as in `load`.
    """
    from maskwright.models.segmenter import find_model, load_segmenter
    from maskwright.onnx_export.graph import check_export, to_onnx

    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise FileError(out, "does not end in .onnx. Give --out such a name.")
    if out.is_dir() or (out.exists() and not overwrite):
        raise FileError(out, "exists. Give --out a new file, or pass --overwrite.")
    folder = find_model(Path(run))
    model = load_segmenter(folder, module)
    catalog = read_for_model(model.card, find_record(folder), data, DataOptions()) if int8 else None
    say("Exporting. This can take a minute.")
    proto = to_onnx(model)
    agreement, difference = check_export(model, proto.SerializeToString())
    say(f"At other sizes it agrees with PyTorch on {agreement:.3%} of pixels, and logits differ by {difference:.1g}.")
    cost = None
    if catalog:
        proto, cost = _as_int8(proto, model.card, catalog)
    with atomic(out) as temporary:
        temporary.write_bytes(proto.SerializeToString())
    say(f"Wrote {out}, {out.stat().st_size / 1e6:.1f} MB.")
    return ExportResult(file=out, agreement=agreement, largest_difference=difference, int8=cost)


def _as_int8(proto: Any, card: Card, catalog: Catalog) -> tuple[Any, Int8Cost]:
    import torch

    from maskwright.onnx_export.graph import described
    from maskwright.onnx_export.quantisation import quantise
    from maskwright.prediction.model import Predictor
    from maskwright.prediction.onnx_runtime import forward_of, start_session
    from maskwright.sampling.pixels import PixelStore
    from maskwright.sampling.views import labelled_tiles
    from maskwright.scoring.counting import count_samples
    from maskwright.support.cache import ArrayCache

    say("Calibrating on training images.")
    store = PixelStore(catalog, ArrayCache())
    regions = islice(
        labelled_tiles(catalog.split("train") or catalog.samples, store, min(card.model.tile, 512)), _CALIBRATION_TILES
    )
    quantised = described(quantise(proto, (store.read(region)[0] for region in regions)), card)
    split = next(name for name in ("val", "test", *catalog.splits) if catalog.split(name))
    samples = catalog.split(split)[:: -(-len(catalog.split(split)) // _SCORED_IMAGES)]
    scores, seconds = [], []
    for version in (proto, quantised):
        predictor = Predictor(card, forward_of(start_session(version.SerializeToString(), torch.device("cpu"))))
        started = time.perf_counter()
        scores.append(count_samples(predictor, samples, catalog.classes).scores().miou)
        seconds.append(time.perf_counter() - started)
    cost = Int8Cost(
        images=len(samples), split=split, miou_float=scores[0], miou_int8=scores[1], speedup=seconds[0] / seconds[1]
    )
    before, after = (100 * (score or 0) for score in scores)
    say(
        f"int8 takes mIoU from {before:.1f} to {after:.1f} on {count(len(samples), f'{split} image')}, "
        f"and is {cost.speedup:.2f} times as fast as float32 here."
    )
    return quantised, cost
