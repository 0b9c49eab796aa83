"""`train`: read, plan, train, score."""

import time as clock
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from maskwright.api.reading import DataFlags, PathLike, data_options, read_data, split_counts
from maskwright.console import listening, say
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.files import remove
from maskwright.models.presets import find_preset
from maskwright.planning.budget import parse_time
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan
from maskwright.schema.record import Record
from maskwright.schema.run import DataRecord, Run
from maskwright.schema.scores import Scores

if TYPE_CHECKING:
    from torch import Tensor, nn

    from maskwright.training.session import Session


class TrainResult(Record):
    run: Path | None
    """None after a dry run."""
    plan: Plan
    steps: int = 0
    resumed_from: int = 0
    seconds: float = 0.0
    """From the start of the command to the saved model, without downloads."""
    scores: Scores | None = None

    def __fspath__(self) -> str:
        return str(self.run)


def train(
    data: PathLike,
    *,
    out: PathLike | None = None,
    time: str | float | timedelta | None = None,
    steps: int | None = None,
    model: "str | nn.Module" = "auto",
    seed: int | None = None,
    device: str = "auto",
    workers: int | None = None,
    plan: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    checkpoint_every: int | None = None,
    folds: int | None = None,
    score: bool = True,
    dry_run: bool = False,
    overwrite: bool = False,
    loss: "Callable[[Tensor, Tensor], Tensor] | None" = None,
    sink: Callable[[int, dict[str, float]], None] | None = None,
    **flags: Unpack[DataFlags],
) -> TrainResult:
    """Train the best model that `time` or `steps` allow on the folder `data`, and save it in the run `out`.

    The options are those of the command. `set` maps keys of the plan, such as `model.scale`, to values.
    `model` may be a module from normalised pixels [batch, bands, height, width] to logits. `loss` takes logits and
    int64 class indices, with -1 for no label. `sink` is called with each logged step and its values.
    On an unfinished run, the same call goes on from the last checkpoint.
    """
    started = clock.monotonic()
    seconds = None if time is None else parse_time(time)
    _check_call(out, seconds, steps, model, plan, folds, workers, dry_run)
    if folds and not score:
        raise MaskwrightError("--folds is a way to score, so it cannot go with --no-score.")
    options = data_options(data, flags)
    given = {"seed": seed, "checkpoint_every": checkpoint_every}
    changes = {key: value for key, value in given.items() if value is not None} | dict(set or {})
    stored = None if plan is None else Plan.load(Path(plan))
    name = model if isinstance(model, str) else "custom"
    asked = {
        "--time": seconds,
        "--steps": steps,
        "--model": name,
        "--folds": folds,
        "--plan": stored and stored.model_dump_json(),
    }
    request = {key: str(value) for key, value in (asked | changes).items() if value is not None}
    run = Run(Path(out or ""))
    resuming = not dry_run and _is_unfinished(run, overwrite=overwrite, score=score)

    from maskwright import kit
    from maskwright.training.session import Session

    lines: list[str] = []
    with kit.process_group(device) as found:
        session = Session(found, started, workers, None if isinstance(model, str) else model, loss, sink)
        with listening(lines.append):
            catalog = _trainable(read_data(data, options), folds)
            record = DataRecord.of(catalog, request)
            if resuming:
                _check_unchanged(run, record)
                planned = Plan.load(run.plan)
            else:
                planned = (stored or session.make_plan(catalog, name, seconds, steps, changes)).override(changes)
                planned = _show(_without_refit(planned) if catalog.own_validation else planned)
        if dry_run:
            return TrainResult(run=None, plan=planned)
        untrained = session.build(catalog, planned)
        if not resuming:
            kit.on_first(lambda: _start(run, record, planned))
        start = planned.steps if run.model.exists() else session.fit(run, catalog, planned, untrained, lines)
        taken = clock.monotonic() - session.started
        scores = _score(session, run, catalog, planned, folds) if score else None
    return TrainResult(
        run=run.folder, plan=planned, steps=planned.steps, resumed_from=start, seconds=taken, scores=scores
    )


def _check_call(
    out: PathLike | None,
    seconds: float | None,
    steps: int | None,
    model: object,
    plan: PathLike | None,
    folds: int | None,
    workers: int | None,
    dry_run: bool,
) -> None:
    if out is None and not dry_run:
        raise MaskwrightError("Name the run's folder with --out.")
    if sum(budget is not None for budget in (seconds, steps, plan)) > 1:
        raise MaskwrightError("Give only one of --time, --steps and --plan. To change a plan's steps, use --set.")
    for flag, value, least in (("--steps", steps, 1), ("--folds", folds, 2), ("--workers", workers, 0)):
        if value is not None and value < least:
            raise MaskwrightError(f"{flag} must be at least {least}.")
    if isinstance(model, str) and model != "auto":
        find_preset(model)
        if plan is not None:
            raise MaskwrightError("A plan names its own model. Leave out --model, or change the plan with --set.")


def _is_unfinished(run: Run, *, overwrite: bool, score: bool) -> bool:
    if run.folder.exists() and not run.folder.is_dir():
        raise FileError(run.folder, "is a file. Give --out a folder.")
    if not run.plan.exists():
        # Without a plan this is no run, so not even --overwrite may remove what is here.
        if strangers := [path.name for path in run.contents() if path.exists() and not _is_record(run, path)]:
            raise FileError(run.folder, f"is not a run, but holds {some(strangers)}. Choose another --out.")
        return False
    if not _is_record(run, run.data):
        raise FileError(run.folder, "holds a plan.json, but is not a run. Choose another --out.")
    if not overwrite and (run.scores.exists() or (run.model.exists() and not score)):
        raise FileError(run.folder, "holds a finished run. Choose another --out, or replace it with --overwrite.")
    return not overwrite


def _is_record(run: Run, path: Path) -> bool:
    return path == run.data and path.is_file() and b'"digests"' in path.read_bytes()


def _trainable(catalog: Catalog, folds: int | None) -> Catalog:
    if folds and not catalog.own_validation:  # The folds give the held-out score, so the model can have every image.
        samples = (replace(s, split="train") if s.split == "val" else s for s in catalog.samples)
        catalog = replace(catalog, samples=tuple(samples))
    if not any(sample.pixels.any() for sample in catalog.split("train")):
        raise MaskwrightError(f"{catalog.root} has no labelled training image. Check --ignore and the split folders.")
    if folds and len(groups := {sample.group for sample in catalog.split("train")}) < folds:
        raise MaskwrightError(f"--folds {folds} needs as many distinct training images, and there are {len(groups)}.")
    say(f"{split_counts(catalog.splits)}; {count(len(catalog.classes), 'class')}: {some(catalog.classes.names, 20)}.")
    return catalog


def _without_refit(plan: Plan) -> Plan:
    """A validation split that the data brought is never trained on, whatever data the plan was made for."""
    reasons = {topic: reason for topic, reason in plan.reasons.items() if topic != "refit"}
    return plan.replace(stages=tuple(stage.replace(refit=False) for stage in plan.stages), reasons=reasons)


def _show(plan: Plan) -> Plan:
    say("Plan:")
    for topic, reason in plan.reasons.items():
        say(f"  {topic}: {reason}")
    return plan


def _start(run: Run, record: DataRecord, plan: Plan) -> None:
    for path in run.contents():
        remove(path)
    record.save(run.data)
    plan.save(run.plan)


def _check_unchanged(run: Run, now: DataRecord) -> None:
    was = DataRecord.load(run.data)
    differences = [
        f"{key} was {was.request.get(key, 'not given')[:40]} and is {now.request.get(key, 'not given')[:40]}"
        for key in sorted({*was.request, *now.request})
        if was.request.get(key) != now.request.get(key)
    ]
    if was.reading != now.reading:
        differences.append("the classes, ignored values or bands differ")
    names = sorted({*was.digests, *now.digests})
    if changed := [
        n for n in names if (was.digests.get(n), was.splits.get(n)) != (now.digests.get(n), now.splits.get(n))
    ]:
        differences.append(f"these images or their labels changed: {some(changed)}")
    if differences:
        raise FileError(
            run.folder,
            f"holds an unfinished run that this command does not continue: {'; '.join(differences)}. "
            "Repeat the first command, choose another --out, or start afresh with --overwrite.",
        )


def _score(session: "Session", run: Run, catalog: Catalog, plan: Plan, folds: int | None) -> Scores:
    from maskwright import kit
    from maskwright.api.evaluation import score_run
    from maskwright.api.folds import cross_validate

    with _appending(run):
        scores = cross_validate(session, run, catalog, plan, folds) if folds else None
        if scores is None or catalog.split("test"):
            scores = score_run(
                run.model, catalog, DataRecord.load(run.data), None, session.device, custom=session.custom
            )
            say(str(scores))
    kit.on_first(lambda: scores.save(run.scores))
    return scores


@contextmanager
def _appending(run: Run) -> Iterator[None]:
    with run.log.open("a", encoding="utf-8") as log, listening(lambda line: print(line, file=log, flush=True)):
        yield
