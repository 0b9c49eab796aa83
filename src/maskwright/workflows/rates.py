"""The throughput that closes every run. Every process must call each function."""

import copy
import math

import torch

from maskwright import kit
from maskwright.models.backends import describe_device
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.planning.measures import typical_size
from maskwright.prediction.predictor import Predictor
from maskwright.prediction.rate import seconds_per_image
from maskwright.runs.folder import Run
from maskwright.schema.catalog import Catalog
from maskwright.schema.rate import Rate
from maskwright.support.console import say
from maskwright.workflows.runtime import Runtime


def measure_rate(model: Segmenter, catalog: Catalog, device: torch.device) -> Rate:
    """In the first process, while the others wait."""

    def measure() -> Rate:
        predictor, training = Predictor.of(model, device), catalog.split("train")
        volume, slices = model.card.model.volume, None
        if volume:
            scans = sorted((sample.scan for sample in training if sample.scan), key=lambda scan: math.prod(scan.shape))
            typical = scans[len(scans) // 2]
            slices, height, width = typical.shape
            seconds = seconds_per_image(predictor, volume.prepared_shape(typical))
        else:
            height, width = typical_size([(sample.height, sample.width) for sample in training])
            seconds = seconds_per_image(predictor, (height, width))
        return Rate(
            fps=1 / seconds,
            height=height,
            width=width,
            slices=slices,
            hardware=describe_device(device),
            arithmetic=str(predictor.arithmetic),
        )

    return kit.on_first(measure)


def record_rate(run: Run, catalog: Catalog, asked_fps: float | None, runtime: Runtime) -> Rate:
    model = load_segmenter(run.model, copy.deepcopy(runtime.options.module))
    throughput = measure_rate(model, catalog, runtime.device)
    kit.on_first(lambda: throughput.save(run.rate))
    say(f"The model predicts {throughput}.")
    if asked_fps and throughput.fps < asked_fps:
        say(f"  warning: that is below --fps {asked_fps:g}. The machine is slower now than when the run was planned.")
    return throughput
