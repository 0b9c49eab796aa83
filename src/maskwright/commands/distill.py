"""`distill`: a small convolutional model that learns from a run's predictions and from the labels."""

import os
import time as clock
from datetime import timedelta
from pathlib import Path

from maskwright.datasets.reading import read_data, with_unlabelled
from maskwright.distributed.launcher import in_processes
from maskwright.errors import FileError, MaskwrightError, count
from maskwright.models.presets import find_preset
from maskwright.planning.budget import parse_time
from maskwright.runs.folder import DataRecord, Run
from maskwright.runs.history import find_record, run_data
from maskwright.runs.ownership import Claim
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog
from maskwright.schema.plan import Plan, Teacher
from maskwright.schema.results import TrainResult
from maskwright.support.files import PathLike
from maskwright.support.signals import handling, stop_now
from maskwright.training.options import Options

_TEACHING_SHARE = 0.12
_TEACHING_SHARE_WITH_NEW_IMAGES = 0.35
_SLOWER_WITH_TEACHER = 1.1


@in_processes
def distill(
    run: PathLike,
    unlabelled: PathLike | None = None,
    *,
    out: PathLike,
    time: str | float | timedelta | None = None,
    steps: int | None = None,
    model: str = "auto",
    seed: int = 0,
    device: str = "auto",
    processes: int = 1,
    workers: int | None = None,
    micro_batch: int | None = None,
    compile: bool = False,
    profile: bool = False,
    score: bool = True,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> TrainResult:
    """Train a fast model on the run's data and on the images in `unlabelled`, and save it in the run `out`.

    The options are those of `train`. `time` covers the teacher's predictions too, and is ten minutes by default.
    """
    started, how = clock.monotonic(), Options(workers, micro_batch, compile, profile)
    if steps is not None and (time is not None or steps < 1):
        raise MaskwrightError("Give either --time, or --steps of at least 1.")
    seconds = None if steps else parse_time("10m" if time is None else time)

    from maskwright import kit
    from maskwright.distributed.process_group import join_process_group
    from maskwright.training.speed import best_precision
    from maskwright.training.teaching import Teaching
    from maskwright.workflows.session import Session
    from maskwright.workflows.training import Job

    folder, source, card = _teacher(Path(run), Path(out))
    name = model if model != "auto" else "compact" if card.model.pretrained else "tiny"
    if find_preset(name).has_tokens:
        raise MaskwrightError(f"--model {model} is no convolutional model. Choose compact, tiny or one such as fpn.")
    extra = None if unlabelled is None else os.path.abspath(unlabelled)
    asked = {"teacher": folder, "--time": seconds, "--steps": steps, "--model": name, "seed": seed}
    request = {key: str(value) for key, value in asked.items() if value is not None}

    def read() -> Catalog:
        root, options = run_data(source, None)
        catalog = read_data(root, options.replace(skip_bad=skip_bad or options.skip_bad))
        if catalog.classes.names != card.classes.names or catalog.bands != card.bands:
            raise FileError(root, "has other classes or bands now than the run trained on. Train the run again.")
        return with_unlabelled(catalog, extra)

    def plan(catalog: Catalog) -> Plan:
        session.fetch(find_preset(name))
        teaching = Teaching(folder, catalog, found, best_precision(found))
        if seconds is None:
            blocks, left = teaching.fill(len(teaching.blocks)), None
        else:
            share = _TEACHING_SHARE_WITH_NEW_IMAGES if extra else _TEACHING_SHARE
            blocks = teaching.fill(len(teaching.blocks), clock.monotonic() + share * seconds)
            spent = clock.monotonic() - session.started
            left = spent + max(seconds - spent, 0) / _SLOWER_WITH_TEACHER
        made = session.make_plan(catalog, name, left, steps, {})
        new = min(blocks, teaching.unlabelled)
        why = (
            f"predicts {new:,} of {count(teaching.unlabelled, 'unlabelled block')} of images and {blocks - new:,} of "
            f"{len(teaching.blocks) - teaching.unlabelled:,} labelled ones, as far as time and memory allow."
        )
        reasons = made.reasons | {"model": f"{name}, a small convolutional model.", "teacher": why}
        made = made.replace(teacher=Teacher(model=str(folder), blocks=blocks), seconds=seconds, reasons=reasons)
        return made.override({"augment.mirror": False} if not card.mirror else {}).override(
            {"seed": seed} if seed else {}
        )

    with handling(stop_now), Claim(Run(Path(out))) as claim, join_process_group(device) as found:
        resuming = kit.on_first(lambda: claim.is_unfinished(overwrite=overwrite, score=score))
        session = Session(found, started, how)
        job = Job(session, claim, None, score)
        catalog = job.read(read)
        record = DataRecord.of(catalog, request).replace(unlabelled=extra)
        if resuming:
            return job.go_on(catalog, record)
        return job.start(catalog, record, job.plan(catalog, lambda: plan(catalog)))


def _teacher(run: Path, out: Path) -> tuple[Path, DataRecord, Card]:
    """After a refit the model from before it teaches, so that the validation images stay held out."""
    from maskwright.models.segmenter import find_model

    folder = Path(os.path.abspath(find_model(run)))
    source, card = find_record(folder), Card.in_folder(folder)
    if source is None:
        raise FileError(run, "is a model without its run, so its labels are unknown. Pass the run's folder.")
    if card.model.head == "custom":
        raise MaskwrightError("`distill` cannot load a module of your own as the teacher.")
    if out.resolve() == folder.parent.resolve():
        raise FileError(out, "is the teacher's own run. Choose another --out.")
    before = Run(folder.parent).held_out_model
    return before if before.exists() else folder, source, card
