"""The line that ends each command: what to run next. Words in capitals are for the user to fill in."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from maskwright.cli.parser import Invocation
from maskwright.support.console import command_line

_FIRST_BUDGET = "10m"
_FLAGS_THAT_CHANGE_MASKS = ("threshold", "min_size", "tta", "precision")


def next_step(call: Invocation, result: Any) -> str:
    return "Next, " + _STEPS[call.command](call, result)


def _only(call: Invocation, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in call.options.items() if name in names}


def _without(call: Invocation, *names: str) -> dict[str, Any]:
    return {name: value for name, value in call.options.items() if name not in names}


def _new_run(stem: str) -> Path:
    """A folder that holds no run yet."""
    path, number = Path("runs", stem), 1
    while path.exists():
        number += 1
        path = Path("runs", f"{stem}-{number}")
    return path


def _train(data: str | Path, **flags: Any) -> str:
    path = Path(data).resolve()
    name = path.stem if path.is_file() else path.name
    return command_line("train", data, **flags, out=_new_run(name), time=_FIRST_BUDGET)


def _predict(run: str | Path, **flags: Any) -> str:
    return "for new images: " + command_line("predict", run, "IMAGES", out="DIR", **flags)


def _after_demo(call: Invocation, result: Any) -> str:
    return "on your own data: " + command_line("check", "FOLDER")


def _after_check(call: Invocation, result: Any) -> str:
    data, flags = call.options["data"], _without(call, "data", "write_masks", "write_spec", "report")
    if result.ok and "write_spec" in call.options:
        return "to train: " + _train(call.options["write_spec"])
    if result.ok:
        return "to train: " + _train(data, **flags)
    return "once they are fixed: " + command_line("check", data, **flags)


def _after_paint(call: Invocation, result: Any) -> str:
    if result.strokes:
        return "to train: " + _train(call.options["out"], **_only(call, ("init",)))
    return "as nothing is painted yet: " + command_line("paint", call.options["images"], **_without(call, "images"))


def _after_training(call: Invocation, result: Any) -> str:
    if result.run is None:
        return "to train: the same command with --out, and without --dry-run"
    if result.scores is None:
        return "to score it: " + command_line("resume", result.run)
    return _predict(result.run, objects=result.plan.model.objects or None)


def _after_score(call: Invocation, result: Any) -> str:
    predicted, truth = call.options["predicted"], call.options["truth"]
    flags = _without(call, "predicted", "truth", "per_image")
    if "per_image" in call.options:
        return "for another model's masks: " + command_line("score", "PREDICTED", truth, **flags)
    return "for each image's scores: " + command_line("score", predicted, truth, **flags, per_image="FILE.csv")


def _after_predict(call: Invocation, result: Any) -> str:
    if "overlays" in call.options:
        run = call.positional[0]
        return "to answer over HTTP: " + command_line("serve", run, **_only(call, _FLAGS_THAT_CHANGE_MASKS))
    return "to look at them: " + command_line("predict", *call.positional, **call.options, overlays=True)


def _after_export(call: Invocation, result: Any) -> str:
    return "to answer over HTTP: " + command_line("serve", result.file)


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
    return "once labels are fixed or added: " + _train(record.root, **record.options.flags())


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
