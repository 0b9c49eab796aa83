"""The line that ends each command: what to do next, for this data and this call. It runs as it is printed.

Only where no real path is known is there a word in capitals to fill in.
"""

import glob
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskwright.cli.parser import Invocation
from maskwright.errors import MaskwrightError
from maskwright.support.console import command_line
from maskwright.support.files import unused_name

if TYPE_CHECKING:
    from maskwright.schema.model_config import ModelConfig
    from maskwright.schema.run_record import DataRecord

_FIRST_BUDGET = "10m"
_FLAGS_THAT_CHANGE_MASKS = ("threshold", "min_size", "tta", "precision", "mpp")
_MAX_EXAMPLE_IMAGES = 100
_PURPOSES = {
    "objects": "to count and measure the objects",
    "format": "to view them in 3D Slicer",
    "summary": "for each image's verdict",
    "overlays": "to look at them",
}
"""Of the outputs that `_outputs_for` chooses."""


def next_step(call: Invocation, result: Any) -> str:
    return "Next, " + _STEPS[call.command](call, result)


def _only(call: Invocation, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in call.options.items() if name in names}


def _without(call: Invocation, *names: str) -> dict[str, Any]:
    return {name: value for name, value in call.options.items() if name not in names}


def _new_run(data: str | Path) -> str:
    path = Path(data).resolve()
    return unused_name(Path("runs", path.stem if path.is_file() else path.name))


def _train(data: str | Path, **flags: Any) -> str:
    return command_line("train", data, **flags, out=_new_run(data), time=_FIRST_BUDGET)


def _stored(run: str | Path) -> "tuple[ModelConfig | None, DataRecord | None]":
    """An ONNX file or a model on the Hub is not opened again for this."""
    from maskwright.models.hub import find_model
    from maskwright.schema.model_config import ModelConfig
    from maskwright.schema.run_record import find_record

    if Path(run).is_dir():
        with suppress(MaskwrightError):
            folder = find_model(Path(run))
            return ModelConfig.in_folder(folder), find_record(folder)
    return None, None


def _is_for_slides(config: "ModelConfig") -> bool:
    return bool(config.model.microns or config.model.downsample)


def _outputs_for(config: "ModelConfig | None") -> dict[str, Any]:
    """The flags of `predict` that suit the model, the most useful first. A slide gets polygons without any."""
    if config is None or _is_for_slides(config):
        return {}
    first = {"objects": config.model.objects, "summary": config.model.detects_anomalies}
    view: dict[str, Any] = {"format": "slicer"} if config.model.volume else {"overlays": True}
    return {name: True for name, suits in first.items() if suits} | view


def _example_input(record: "DataRecord", *, one_file: bool) -> list[Path]:
    """A held-out image of the run's data; or its folder, if that has few files, and only images."""
    from maskwright.data import notes
    from maskwright.data.spec.reading import read_spec
    from maskwright.reports.advice import painting_of
    from maskwright.schema.spec import is_spec

    root = Path(record.root)
    if is_spec(root):
        with suppress(MaskwrightError), notes.collecting(root.parent):
            root = read_spec(root).root
    elif painting := painting_of(root):
        _, root = painting
    images = {root / name: split for name, split in record.splits.items()}
    image = min(images, key=lambda path: (images[path] != "test", images[path] != "val"))
    if not image.exists():  # Each band may be a file, as nnU-Net has them.
        return sorted(image.parent.glob(glob.escape(image.name.partition(".")[0]) + "_[0-9][0-9][0-9][0-9].*"))
    beside = list(image.parent.iterdir())
    is_whole = not one_file and len(beside) <= _MAX_EXAMPLE_IMAGES and images.keys() >= set(beside)
    return [image.parent if is_whole else image]


def _predict(run: str | Path, file: Path | None = None, **flags: Any) -> str:
    """With the model of `run`, or with the ONNX `file` that was exported from it."""
    config, record = _stored(run)
    is_large = config is not None and (_is_for_slides(config) or bool(config.model.volume))
    inputs = record and _example_input(record, one_file=is_large)
    out = unused_name(f"{_short(Path(run))}-masks" if config else "masks")
    shown = [_short(path) for path in inputs] if inputs else ["IMAGES"]
    command = command_line("predict", file or run, *shown, out=out, **(_outputs_for(config) | flags))
    return f"to predict{', here on a sample of the data' if inputs else ''}: {command}"


def _short(path: Path) -> Path:
    """From the working directory, if it lies below that."""
    path = Path(os.path.abspath(path))
    return path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path


def _after_demo(call: Invocation, result: Any) -> str:
    return "on your own data: " + command_line("check", "FOLDER")


def _after_check(call: Invocation, result: Any) -> str:
    data, flags = call.options["data"], _without(call, "data", "write_masks", "write_spec", "report", "verbose")
    if result.ok and "write_spec" in call.options:
        return "to train: " + _train(call.options["write_spec"], **_only(call, ("anomaly", "skip_bad")))
    if result.ok:
        return "to train: " + _train(data, **flags)
    return "once they are fixed: " + command_line("check", data, **flags)


def _after_paint(call: Invocation, result: Any) -> str:
    if result.strokes:
        return "to train: " + _train(call.options["out"], **_only(call, ("init",)))
    return "as nothing is painted yet: " + command_line("paint", call.options["images"], **_without(call, "images"))


def _after_training(call: Invocation, result: Any) -> str:
    if result.run is None:
        data, changes = call.options["data"], [f"{key}={value}" for key, value in call.options.get("set", {}).items()]
        flags = {"out": _new_run(data)} | _without(call, "data", "dry_run") | {"set": changes}
        return "to train: " + command_line("train", data, **flags)
    if result.scores is None:
        return "to score it: " + command_line("resume", result.run)
    return _predict(result.run)


def _after_score(call: Invocation, result: Any) -> str:
    predicted, truth = call.options["predicted"], call.options["truth"]
    if "per_image" in call.options:
        return f"open {call.options['per_image']} for each image's scores"
    flags = _without(call, "predicted", "truth") | {"per_image": unused_name("scores", ".csv")}
    return "for each image's scores: " + command_line("score", predicted, truth, **flags)


def _after_predict(call: Invocation, result: Any) -> str:
    out, (config, _) = Path(call.options["out"]), _stored(call.positional[0])
    if (out / "polygons").is_dir() and any(mask.name.endswith(".ome.tif") for mask in result.masks):
        return f"in QuPath: open a slide, and File > Import objects from file, with its file in {out / 'polygons'}"
    for name, value in _outputs_for(config).items():
        if name not in call.options:
            flags = _without(call, "overwrite") | {name: value}
            return f"{_PURPOSES[name]}: " + command_line("predict", *call.positional, **flags)
    if "slicer" in call.options.get("format", ()):
        return f"in 3D Slicer: open a volume, and drop its .seg.nrrd from {out / 'slicer'} on the window"
    written = {"summary": "images.csv", "objects": "counts.csv", "areas": "areas.csv", "overlays": "overlays"}
    return f"open {out / next((file for flag, file in written.items() if flag in call.options), '')}"


def _after_export(call: Invocation, result: Any) -> str:
    config, _ = _stored(call.options["run"])
    if config and (config.model.objects or config.model.volume or _is_for_slides(config)):
        return _predict(call.options["run"], result.file)
    return "to serve it over HTTP: " + command_line("serve", result.file)


def _after_use(call: Invocation, result: Any) -> str:
    return _predict(call.options["run"], **_only(call, _FLAGS_THAT_CHANGE_MASKS))


def _after_evaluate(call: Invocation, result: Any) -> str:
    point = result.verdicts and result.verdicts.at_miss_rate
    if not point:
        return _after_use(call, result)
    flags = _only(call, _FLAGS_THAT_CHANGE_MASKS) | {"threshold": point.threshold, "min_size": point.min_size}
    return _predict(call.options["run"], summary=True, **flags)


def _after_review(call: Invocation, result: Any) -> str:
    from maskwright.schema.run_folder import Run
    from maskwright.schema.run_record import DataRecord

    record = DataRecord.load(Run(Path(call.options["run"])).data)
    return "once labels are fixed or added: " + _train(_short(Path(record.root)), **record.options.flags())


def _after_compare(call: Invocation, result: Any) -> str:
    return _predict(result.best)


def _after_embed(call: Invocation, result: Any) -> str:
    return f'in Python: numpy.load({str(result.file)!r})["features"]'


_STEPS: dict[str, Callable[[Invocation, Any], str]] = {
    "demo": _after_demo,
    "check": _after_check,
    "paint": _after_paint,
    "train": _after_training,
    "resume": _after_training,
    "distill": _after_training,
    "evaluate": _after_evaluate,
    "serve": _after_use,
    "report": _after_use,
    "score": _after_score,
    "predict": _after_predict,
    "export": _after_export,
    "review": _after_review,
    "compare": _after_compare,
    "embed": _after_embed,
}
