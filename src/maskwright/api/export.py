"""`export`: a model as one ONNX file, checked on a real image, and what int8 costs."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from maskwright.data.reading import read_for_model
from maskwright.errors import FileError, MaskwrightError, count
from maskwright.inference.onnx_export import agreeing, check_export, embed_config, generated_image, to_onnx
from maskwright.inference.onnx_int8 import quantise
from maskwright.inference.onnx_runtime import as_input, forward_of, start_session
from maskwright.inference.onnx_tiling import with_tiling
from maskwright.inference.postprocessing import PostProcessing
from maskwright.inference.predictor import Predictor
from maskwright.io.sample_reader import SampleReader
from maskwright.models.hub import find_model
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.classes import IGNORE, Classes
from maskwright.schema.model_config import ModelConfig, refuse_volumes
from maskwright.schema.results import ExportResult, Int8Cost
from maskwright.schema.run_record import find_record
from maskwright.schema.sample import Sample
from maskwright.schema.scores import Scores
from maskwright.schema.window import Window
from maskwright.scoring.counting import count_samples
from maskwright.support.cache import ArrayCache
from maskwright.support.console import command_line, say
from maskwright.support.files import PathLike, atomic, check_new_file
from maskwright.training.slides import at_level_of
from maskwright.training.store import PixelStore
from maskwright.training.views import labelled_tiles

_CHECKED_FRACTIONS_OF_A_TILE = (1.1, 1.3)
_MIN_AGREEMENT = 0.999
_CALIBRATION_TILES = 32
_LARGEST_CALIBRATION_TILE = 512
_MAX_SCORED_IMAGES = 32


def export(
    run: PathLike,
    data: PathLike | None = None,
    *,
    out: PathLike,
    int8: bool = False,
    one_tile: bool = False,
    threshold: float | None = None,
    min_size: int | None = None,
    overwrite: bool = False,
    module: nn.Module | None = None,
) -> ExportResult:
    """Write the model, with its normalisation, classes and tiling, to the ONNX file `out`.

    `int8` calibrates on the training images of `data`, or of the run. `module` is as in `load`.
    With `one_tile`, the graph is the network alone, for runtimes that have no loops.
    `threshold` and `min_size` are stored in the file, and are what `predict`, `evaluate`, `serve` and `load` then take.
    """

    out = Path(out)
    if out.suffix.lower() != ".onnx":
        raise FileError(out, "does not end in .onnx. Give --out such a name.")
    check_new_file(out, overwrite=overwrite)

    folder = find_model(Path(run))
    model, flags = load_segmenter(folder, module), PostProcessing(threshold, min_size)
    flags.check(model.config)
    if flags != PostProcessing() and model.config.classes.empty_label != IGNORE:
        model.config = model.config.replace(postprocessing=flags.settings(model.config))
    if int8:
        refuse_volumes(model.config, "--int8")
    # Before the slow export, so that a mistake in the data shows at once.
    catalog, is_tiled = None, not one_tile and model.config.model.volume is None
    if int8 or data:
        catalog = read_for_model(model.config, find_record(folder), data, DataOptions())
    elif is_tiled:
        with suppress(MaskwrightError):  # A model can be exported without its data.
            catalog = read_for_model(model.config, find_record(folder), None, DataOptions())

    say("Exporting. This can take a minute.")
    proto = to_onnx(model)
    agreement, difference = check_export(model, proto.SerializeToString())
    say(
        f"On single tiles it agrees with PyTorch on {agreement:.3%} of pixels; logits differ by at most {difference:.1g}."
    )
    if is_tiled:
        agreement = min(agreement, check_tiling(model, with_tiling(proto, model.config.model), catalog))
    else:
        say("The file has no sliding window. To get the masks of `predict`, tile the input as it does.")

    cost = None
    if int8 and catalog is not None:
        quantised = calibrate_and_quantise(proto, model.config, catalog)
        cost = measure_cost(proto, quantised, model.config, catalog)
        proto = quantised

    if is_tiled:
        proto = with_tiling(proto, model.config.model)
    with atomic(out) as temporary:
        temporary.write_bytes(proto.SerializeToString())
    say(f"Wrote {out}, {out.stat().st_size / 1e6:.1f} MB.")
    if flags != PostProcessing() and model.config.postprocessing:
        stored = command_line(threshold=threshold, min_size=min_size).removeprefix("maskwright ")
        say(f"  It stores {stored}, which `predict`, `evaluate` and `serve` then use.")
    if model.config.classes.overlap:
        say(f"  {proto.doc_string}")
    return ExportResult(file=out, agreement=agreement, largest_difference=difference, int8=cost)


def check_tiling(model: Segmenter, tiled: Any, catalog: Catalog | None) -> float:
    """The fraction of pixels that ONNX Runtime alone gives the class that `predict` gives them."""
    pixels, source = _larger_than_a_tile(model.config, catalog)
    session = start_session(tiled.SerializeToString())
    exported = session.run(["logits"], as_input(pixels))[0][0]
    parts = Predictor.of(model, torch.device("cpu")).blend_array(pixels)
    same = sum(int(agreeing(model.config, part.logits().numpy(), exported[:, *part.box]).sum()) for part in parts)
    found, (height, width) = same / exported[0].size, exported[0].shape
    if found < _MIN_AGREEMENT:
        raise MaskwrightError(
            f"On {source}, the file agrees with `predict` on only {found:.2%} of pixels, so nothing was written. Try --one-tile."
        )
    say(f"On {source}, at {width} x {height} pixels, it agrees with `predict` on {found:.3%}.")
    return found


def _larger_than_a_tile(config: ModelConfig, catalog: Catalog | None) -> tuple[np.ndarray, str]:
    """A part of the largest image, mirrored at its edges if it is too small; and what that is, in words."""
    height, width = (round(fraction * config.model.tile) for fraction in _CHECKED_FRACTIONS_OF_A_TILE)
    if catalog is None:
        return generated_image(config, height, width), "generated pixels, since the run's data was not found"
    catalog = at_level_of(catalog, config.model) if catalog.has_slides else catalog
    sample = max(catalog.samples, key=lambda sample: sample.window.area)
    with SampleReader.of(sample, catalog.classes, config.bands) as reader:
        pixels = reader.pixels(Window(0, 0, min(height, sample.height), min(width, sample.width)))
    return np.pad(pixels, [(0, height - len(pixels)), (0, width - pixels.shape[1]), (0, 0)], "symmetric"), sample.name


class _Trial(NamedTuple):
    scores: Scores
    seconds: float


def calibrate_and_quantise(proto: Any, config: ModelConfig, catalog: Catalog) -> Any:
    say("Calibrating int8 quantisation on training images.")
    catalog = at_level_of(catalog, config.model) if catalog.has_slides else catalog
    store = PixelStore(catalog, ArrayCache())
    samples = catalog.split("train") or catalog.samples
    side = min(config.model.tile, _LARGEST_CALIBRATION_TILE)
    regions = islice(labelled_tiles(samples, store, side), _CALIBRATION_TILES)
    tiles = (pixels for pixels, _ in map(store.read, regions))
    quantised = quantise(proto, tiles)
    embed_config(quantised, config)
    return quantised


def measure_cost(proto: Any, quantised: Any, config: ModelConfig, catalog: Catalog) -> Int8Cost:
    split = next(name for name in ("val", "test", *catalog.splits) if catalog.split(name))
    samples = catalog.split(split)
    samples = samples[:: math.ceil(len(samples) / _MAX_SCORED_IMAGES)]
    before = _score_on_cpu(proto, config, samples, catalog.classes)
    after = _score_on_cpu(quantised, config, samples, catalog.classes)
    speedup = before.seconds / after.seconds
    lead = before.scores.headline
    later = next((one for one in after.scores.metrics if one.name == lead.name), lead._replace(value=None))
    say(
        f"int8 takes {lead.name} from {lead.figure} to {later.figure} "
        f"on {count(len(samples), f'{split} image')}, and is {speedup:.2f} times as fast as float32 here."
    )
    return Int8Cost(
        images=len(samples),
        split=split,
        metric=lead.name,
        score_float=lead.value,
        score_int8=later.value,
        miou_float=before.scores.miou,
        miou_int8=after.scores.miou,
        speedup=speedup,
    )


def _score_on_cpu(proto: Any, config: ModelConfig, samples: Sequence[Sample], classes: Classes) -> _Trial:
    session = start_session(proto.SerializeToString())
    predictor = Predictor(config, forward_of(session))
    started = time.perf_counter()
    scores = count_samples(predictor, samples, classes).scores()
    return _Trial(scores, time.perf_counter() - started)
