"""The map of each scene that a run was trained on."""

import copy
from dataclasses import replace
from pathlib import Path

from maskwright.prediction.jobs import Job
from maskwright.prediction.loading import ModelOptions, open_model, prediction_identity
from maskwright.prediction.output_folder import OutputFolder
from maskwright.prediction.outputs import outputs_named
from maskwright.prediction.pipeline import run_jobs
from maskwright.runs.folder import Run
from maskwright.runs.ledger import Ledger
from maskwright.schema.catalog import Catalog
from maskwright.schema.rate import Rate
from maskwright.schema.sample import Sample
from maskwright.support.console import duration, progress, say
from maskwright.support.files import mark_derived
from maskwright.support.shell import command_line
from maskwright.workflows.runtime import Runtime

_MOST_SECONDS = 300


def has_maps(run: Run, scenes: int, rate: Rate) -> bool:
    """All that `write_maps` would write."""
    return scenes / rate.fps > _MOST_SECONDS or len(Ledger(run.maps).masks()) >= scenes


def write_maps(run: Run, catalog: Catalog, rate: Rate, runtime: Runtime) -> None:
    """With overlays, as `predict` would write them. For the first process only."""
    if not catalog.cuts:
        return
    scenes = catalog.split(*Catalog.REFITTED)
    seconds = len(scenes) / rate.fps
    if seconds > _MOST_SECONDS:
        say(
            f"Mapping the scenes takes about {duration(seconds)}: {command_line('predict', run.folder, 'SCENE', out='maps')}"
        )
        return

    options = ModelOptions(module=copy.deepcopy(runtime.options.module))
    predictor = open_model(run.model, runtime.device, options).predictor
    jobs = [Job(replace(scene.sources, label=None), _name(scene)) for scene in scenes]
    mark_derived(run.maps)
    folder = OutputFolder(run.maps, outputs_named(mask=True, overlays=True), jobs, rank=0, overwrite=False)
    with progress("Mapping", len(jobs)) as advance:
        run_jobs(jobs, predictor, prediction_identity(run.model, predictor.card, options), folder, advance)
    for job in jobs:
        say(f"  warning: no map was written. {job.error}" if job.error else f"The map is {job.mask}.")


def _name(scene: Sample) -> Path:
    return Path(scene.image.name if Path(scene.name).is_absolute() else scene.name)
