"""`predict`: find the images, share them among the processes, write their outputs, and name those that failed."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from maskwright import kit
from maskwright.datasets.layout.new_images import list_new_images
from maskwright.distributed.process_group import join_process_group
from maskwright.errors import FileError, MaskwrightError, count
from maskwright.prediction.jobs import Job, plan_jobs, spacing_for
from maskwright.prediction.loading import ModelOptions, open_model, prediction_identity, say_device
from maskwright.prediction.output_folder import OutputFolder
from maskwright.prediction.outputs import FORMATS
from maskwright.prediction.outputs.base import FeatureOutput, Output
from maskwright.prediction.outputs.of_masks import MaskOutput
from maskwright.prediction.outputs.of_objects import CountTable, ObjectOverlayOutput, ObjectPolygonOutput
from maskwright.prediction.pipeline import run_jobs
from maskwright.prediction.tables import earlier_jobs
from maskwright.runs.ledger import OF_OBJECTS
from maskwright.runs.lock import locked
from maskwright.schema.card import Card, refuse_volumes
from maskwright.schema.catalog import DataError, Problem
from maskwright.schema.classes import IGNORE, is_background
from maskwright.schema.results import PredictResult
from maskwright.support.console import progress, say
from maskwright.support.signals import handling, stop_now


def predict_images(
    run: Path,
    sources: Sequence[Path],
    *,
    out: Path,
    outputs: Sequence[type[Output]],
    model_options: ModelOptions,
    device: str,
    overwrite: bool,
    spacing: tuple[float, ...] = (),
) -> PredictResult:
    with handling(stop_now), ExitStack() as locks, join_process_group(device) as local_device:
        predictor = open_model(run, local_device, model_options).predictor
        if any(issubclass(output, FeatureOutput) for output in outputs):
            refuse_volumes(predictor.card, "--polygons")
        formats = [output.name for output in outputs if output.name in FORMATS]
        if formats:
            refuse_volumes(predictor.card, "--format")
        if spacing and not predictor.card.model.volume and CountTable not in outputs:
            raise MaskwrightError(
                "--spacing is for volumes and for --objects, and this model trained on single pictures."
            )
        jobs = kit.on_first(lambda: _find_jobs(sources, out, predictor.card, spacing))
        kit.on_first(lambda: locks.enter_context(locked(out)))
        folder = OutputFolder(out, outputs, jobs, rank=kit.rank(), overwrite=overwrite)
        folder.check_free()
        kit.on_first(folder.remove_leftovers)
        identity = prediction_identity(run, predictor.card, model_options)
        if ObjectPolygonOutput in outputs or ObjectOverlayOutput in outputs:  # They have the plain ones' names.
            identity += f"{OF_OBJECTS}{spacing}"
        voxel = jobs[0].sources.spacing
        earlier = kit.on_first(lambda: earlier_jobs(folder.tables, folder.ledger, jobs, identity, voxel))

        say_device(predictor, local_device)
        share = list(kit.shard(earlier + jobs))
        with progress("Predicting", len(share)) as advance:
            run_jobs(share, predictor, identity, folder, advance)
        predictor.warn_of_scales()
        every_job = _gather_in_order(share)
        if kit.rank() == 0:
            folder.write_tables(every_job, predictor.card)
        jobs = every_job[len(earlier) :]

        done = [job for job in jobs if not job.error]
        skipped = sum(MaskOutput not in job.stale for job in done)
        ending = f", {skipped:,} of them there already." if skipped else "."
        say(f"{count(len(done), 'mask')} in {out}{ending}")
        for name in formats:
            say(f"The predictions to import and correct are in {out / name}.")
        if CountTable in outputs:
            _say_objects(done, predictor.card, out)
    _raise_failures(jobs)
    return PredictResult(masks=tuple(job.mask for job in done), skipped=skipped)


def _find_jobs(sources: Sequence[Path], out: Path, card: Card, spacing: tuple[float, ...]) -> list[Job]:
    voxel, pixel = spacing_for(card, spacing)
    if out.exists() and not out.is_dir():
        raise FileError(out, "is a file. Give --out a folder.")
    images = list_new_images(sources, card.bands.names, volumes=card.model.volume is not None)
    found = [Job(replace(image, spacing=voxel), relative, pixel) for image, relative in images]
    return plan_jobs(found, sources, out)


def _say_objects(jobs: Sequence[Job], card: Card, out: Path) -> None:
    counted = [counts for job in jobs if None not in (counts := job.measurements[CountTable]["count"])]
    if counted:
        found = f"{count(sum(map(sum, counted)), 'object')} in {count(len(counted), 'image')}"
        say(f"{found}, counted in {out / 'counts.csv'} and measured in {out / 'objects.csv'}.")
    if len(counted) < len(jobs):
        say(f"  warning: no count for {count(len(jobs) - len(counted), 'image')} with no data.")
    classes = card.classes
    if classes.background != IGNORE and not is_background(classes.names[classes.background]):
        say(f"  The class '{classes.names[classes.background]}' is taken as the background, since its value is 0.")
    if not card.model.objects:
        say("  Objects that touch count as one. To tell them apart, train on labels that do: see `train --objects`.")


def _gather_in_order(share: list[Job]) -> list[Job]:
    """The jobs of all processes. `kit.shard` dealt them out in turn, so they are taken back in turn."""
    turns = zip_longest(*kit.gather(share))
    return [job for turn in turns for job in turn if job is not None]


def _raise_failures(jobs: Sequence[Job]) -> None:
    problems = tuple(
        Problem("error", "unpredicted", (str(job.path),), job.error.replace(f"{job.path}: ", "This file ", 1))
        for job in jobs
        if job.error
    )
    if problems:
        raise DataError(f"{count(len(problems), 'file')} could not be predicted:", problems)
