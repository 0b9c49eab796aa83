"""`demo`: the whole job on generated data."""

from pathlib import Path

from maskwright.commands.predict import predict
from maskwright.commands.train import train
from maskwright.models.presets import PRESETS
from maskwright.schema.results import TrainResult
from maskwright.support.console import say
from maskwright.support.files import PathLike
from maskwright.workflows.demo_data import write_scenes


def demo(
    *, out: PathLike = "runs/demo", time: str | float = "60s", device: str = "auto", overwrite: bool = False
) -> TrainResult:
    """Generate a small labelled set in `out`, train on it, score the model, and write masks for the test images."""
    data = Path(out) / "synthetic-data"
    model = _available_model()
    say(f"The demo's data is synthetic: drawn shapes, in {data}. Its scores say nothing about real data.")
    write_scenes(data)
    result = train(data, out=out, time=time, model=model, device=device, overwrite=overwrite)
    predict(out, data / "test" / "images", out=Path(out) / "predicted", device=device)
    return result


def _available_model() -> str:
    from maskwright.models.hub import WeightsUnavailable
    from maskwright.models.presets import download

    try:
        download(PRESETS["dinov2-small"])
    except WeightsUnavailable as error:
        say(f"{error}\nThe demo falls back to --model tiny, which needs no network.")
        return "tiny"
    return "dinov2-small"
