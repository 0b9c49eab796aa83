"""The rate that closes every run. Every process must call each function."""

import copy

import torch

from maskwright import kit
from maskwright.models.backends import describe_device
from maskwright.models.inference import choose_arithmetic
from maskwright.models.segmenter import Segmenter, load_segmenter
from maskwright.planning.measures import typical_size
from maskwright.prediction.model import Predictor
from maskwright.prediction.rate import seconds_per_image
from maskwright.runs.folder import Run
from maskwright.schema.catalog import Catalog
from maskwright.schema.rate import Rate
from maskwright.support.console import say
from maskwright.workflows.runtime import Runtime


def measure_rate(model: Segmenter, catalog: Catalog, device: torch.device) -> Rate:
    """In the first process, while the others wait."""

    def measure() -> Rate:
        height, width = typical_size([(sample.height, sample.width) for sample in catalog.split("train")])
        seconds = seconds_per_image(Predictor.of(model, device), (height, width))
        arithmetic = str(choose_arithmetic(model, "auto"))
        return Rate(
            fps=1 / seconds, height=height, width=width, hardware=describe_device(device), arithmetic=arithmetic
        )

    return kit.on_first(measure)


def record_rate(run: Run, catalog: Catalog, asked_fps: float | None, runtime: Runtime) -> Rate:
    model = load_segmenter(run.model, copy.deepcopy(runtime.options.module))
    rate = measure_rate(model, catalog, runtime.device)
    kit.on_first(lambda: rate.save(run.rate))
    say(f"The model predicts {rate}.")
    if asked_fps and rate.fps < asked_fps:
        say(f"  warning: that is below --fps {asked_fps:g}. The machine is slower now than when the run was planned.")
    return rate
