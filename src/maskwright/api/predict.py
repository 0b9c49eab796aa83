"""`predict`: find the images, share them among the processes, write their outputs, and name those that failed."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.api.devices import model_device
from maskwright.data.infer.images import list_new_images
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.inference.annotation_formats import SlicerOutput
from maskwright.inference.model import ModelOptions, open_model, prediction_identity, say_device
from maskwright.inference.output_folder import (
    FORMATS,
    Job,
    OutputFolder,
    earlier_jobs,
    outputs_named,
    plan_jobs,
    spacing_for,
)
from maskwright.inference.outputs import (
    CountTable,
    FeatureOutput,
    MaskOutput,
    ObjectOverlayOutput,
    ObjectPolygonOutput,
)
from maskwright.inference.pipeline import run_jobs
from maskwright.inference.postprocessing import PostProcessing
from maskwright.io.ledger import OF_OBJECTS
from maskwright.io.opening import is_slide
from maskwright.io.output_names import class_folders
from maskwright.io.raster import PixelSize
from maskwright.models.targets import Target
from maskwright.schema.catalog import DataError, Problem
from maskwright.schema.classes import IGNORE, Classes, is_background
from maskwright.schema.model_config import ModelConfig, refuse_volumes
from maskwright.schema.plan import PredictionPrecision
from maskwright.schema.results import PredictResult
from maskwright.schema.volume import Spacing, parse_spacing
from maskwright.support.console import as_command, progress, say
from maskwright.support.files import PathLike
from maskwright.support.lock import locked
from maskwright.support.processes import gather, on_first, rank, shard
from maskwright.support.signals import handling, stop_now
from maskwright.training.distributed.launcher import in_processes

if TYPE_CHECKING:
    from torch import nn


@in_processes
@as_command
def predict(
    run: PathLike,
    *inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    confidence: bool = False,
    overlays: bool = False,
    polygons: bool = False,
    areas: bool = False,
    objects: bool = False,
    summary: bool = False,
    format: str | Iterable[str] = (),
    spacing: str | float | Sequence[float] | None = None,
    mpp: float | None = None,
    threshold: float | None = None,
    min_size: int | None = None,
    tta: bool = False,
    device: str = "auto",
    processes: int = 1,
    precision: PredictionPrecision = "auto",
    overwrite: bool = False,
    module: "nn.Module | None" = None,
) -> PredictResult:
    """Write a mask for each image file, and for each image under each folder, in the training labels' own encoding.

    A mask has its input's size, relative path and stem. A bad file is named in an error after the rest are done.
    Classes that overlap each get a subfolder, with masks of 0 and 255.
    `confidence`, `overlays` and `polygons` each fill a subfolder of that name, and `areas` writes `areas.csv`.
    `objects` writes numbered masks to its subfolder, with `objects.csv` and `counts.csv`.
    `summary` writes `images.csv`, with each image's verdict and confidence, and their sums in `folders.csv`.
    `format` is `coco`, `labelme`, `cvat`, `label-studio`, `imagej` or `slicer`, or several: each fills a subfolder for that tool to import.
    `spacing` replaces that in the header of a volume, or is the size of an image's pixels for its objects, or of a slide's in microns.
    A slide gets a pyramid, and polygons for QuPath. `mpp` is the microns per pixel at which the model sees it.
    A pixel leaves the background only if it is at least `threshold` sure to, in a region of at least `min_size` pixels.
    Without them, a model of objects takes those that it was fitted with.
    """

    formats = [format] if isinstance(format, str) else list(format or ())
    if not set(formats) <= set(FORMATS):
        raise MaskwrightError(f"--format is one of {', '.join(FORMATS)}, and not {some(formats)}.")
    out, sources, sides = Path(out), _flatten(inputs), parse_spacing(spacing)
    flags = {"confidence": confidence, "overlays": overlays, "polygons": polygons, "areas": areas, "objects": objects}
    outputs = outputs_named(mask=True, summary=summary, **flags, **dict.fromkeys(formats, True))
    model_options = ModelOptions(precision, tta, module, PostProcessing(threshold, min_size), mpp)

    with handling(stop_now), ExitStack() as locks, model_device(Path(run), device, shares_work=True) as local_device:
        predictor = open_model(Path(run), local_device, model_options).predictor
        if any(issubclass(output, FeatureOutput) for output in outputs):
            refuse_volumes(predictor.config, "--polygons")
        for name in formats:
            if name != SlicerOutput.name:
                refuse_volumes(predictor.config, f"--format {name}")
            elif not predictor.config.model.volume:
                raise MaskwrightError(
                    "--format slicer is for volumes, and this model trained on 2-D images. Try imagej."
                )
        voxel, pixel = spacing_for(predictor.config, sides)
        jobs = on_first(lambda: _find_jobs(sources, out, predictor.config, voxel, pixel))
        if pixel and CountTable not in outputs and not any(is_slide(job.path) for job in jobs):
            raise MaskwrightError(
                "--spacing is for volumes and for --objects, or for slides, and these are 2-D images."
            )
        on_first(lambda: locks.enter_context(locked(out)))
        folder = OutputFolder(out, outputs, jobs, predictor.config.classes, rank=rank(), overwrite=overwrite)
        folder.check_free()
        on_first(folder.remove_leftovers)
        identity = prediction_identity(Path(run), predictor.config, model_options)
        if ObjectPolygonOutput in outputs or ObjectOverlayOutput in outputs:  # They have the plain ones' names.
            identity += f"{OF_OBJECTS}{sides}"
        earlier = on_first(lambda: earlier_jobs(folder.tables, folder.ledger, jobs, identity, voxel))

        say_device(predictor, local_device)
        own_jobs = list(shard(earlier + jobs))
        with progress("Predicting", len(own_jobs)) as advance:
            run_jobs(own_jobs, predictor, identity, folder, advance)
        predictor.print_warnings()
        every_job = _gather_in_order(own_jobs)
        if rank() == 0:
            folder.write_tables(every_job, predictor.config)
        jobs = every_job[len(earlier) :]

        done = [job for job in jobs if not job.error]
        masks = tuple(path for job in done for path in job.masks.paths)
        skipped = sum(len(job.masks.paths) for job in done if MaskOutput not in job.stale)
        ending = f", {skipped:,} of them there already." if skipped else "."
        say(f"{count(len(masks), 'mask')} in {out}{ending}")
        _say_class_folders(predictor.config.classes)
        if any(job.is_slide for job in done):
            say(f"The polygons for QuPath are in {out / FeatureOutput.name}.")
        elif polygons:
            say(f"The polygons are in {out / FeatureOutput.name}.")
        for name in dict.fromkeys(formats):
            say(f"The files of --format {name} are in {out / name}.")
        if CountTable in outputs:
            _say_objects(done, predictor.target, out)
        if areas:
            say(f"The size of each class is in {out / 'areas.csv'}.")
        if summary:
            say(f"A row for each image is in {out / 'images.csv'}, and totals by folder in {out / 'folders.csv'}.")
    _raise_failures(jobs)
    unfamiliar = tuple(job.path for job in done if job.is_unfamiliar)
    return PredictResult(masks=masks, skipped=skipped, unfamiliar=unfamiliar)


def _flatten(inputs: Sequence[PathLike | Iterable[PathLike]]) -> list[Path]:
    paths = []
    for item in inputs:
        if isinstance(item, str | os.PathLike):
            paths.append(Path(item))
        else:
            paths.extend(map(Path, item))
    return paths


def _find_jobs(
    sources: Sequence[Path], out: Path, config: ModelConfig, voxel: Spacing | None, pixel: PixelSize | None
) -> list[Job]:
    if out.exists() and not out.is_dir():
        raise FileError(out, "is a file. Give --out a folder.")
    images = list_new_images(sources, config.bands.names, volumes=config.model.volume is not None)
    found = [Job(replace(image, spacing=voxel), relative, pixel) for image, relative in images]
    return plan_jobs(found, sources, out)


def _say_class_folders(classes: Classes) -> None:
    if not classes.overlap:
        return
    folders = class_folders(classes)
    say(f"  Multi-label: each class has a folder of masks of 0 and 255: {some(folders)}.")
    for name, folder in zip(classes.names, folders, strict=True):
        if name != folder:
            say(f"  The class {name!r} is in {folder}, since its name is not a valid folder name.")
    if classes.nested:
        say("  Beside those folders are label maps in the training values.")


def _say_objects(jobs: Sequence[Job], target: Target, out: Path) -> None:
    counted = [counts for job in jobs if None not in (counts := job.measurements[CountTable]["count"])]
    if counted:
        found = f"{count(sum(map(sum, counted)), 'object')} in {count(len(counted), 'image')}"
        say(f"{found}, counted in {out / 'counts.csv'} and measured in {out / 'objects.csv'}.")
    if len(counted) < len(jobs):
        say(f"  warning: no count for {count(len(jobs) - len(counted), 'image')} with no data.")
    classes = target.classes
    if classes.background != IGNORE and not is_background(classes.names[classes.background]):
        say(f"  The class '{classes.names[classes.background]}' is taken as the background, since its value is 0.")
    if classes.overlap:
        say("  Each connected region of a class is one object. Each class numbers its own from 1.")
    elif not target.has_instances:
        say("  Objects that touch count as one. For instance segmentation, train on instance labels with --objects.")


def _gather_in_order(own_jobs: list[Job]) -> list[Job]:
    """The jobs of all processes. `shard` dealt them out in turn, so they are taken back in turn."""
    turns = zip_longest(*gather(own_jobs))
    return [job for turn in turns for job in turn if job is not None]


def _raise_failures(jobs: Sequence[Job]) -> None:
    problems = tuple(
        Problem("error", "unpredicted", (str(job.path),), job.error.replace(f"{job.path}: ", "This file ", 1))
        for job in jobs
        if job.error
    )
    if problems:
        raise DataError(f"{count(len(problems), 'file')} could not be predicted:", problems)
