"""Training the full model from the page, and writing its masks and its ONNX file. Each is a command of its own."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from maskwright.apps.paint.export import LEFT_OUT, copy_predictions
from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.store import Store
from maskwright.data.formats.painting import PaintFolder
from maskwright.data.listing import is_image_file, list_files
from maskwright.errors import MaskwrightError, count, some
from maskwright.io.ledger import Ledger
from maskwright.models.hub import find_model
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.plan import Plan
from maskwright.schema.record import Record
from maskwright.schema.run_folder import Run, is_saved
from maskwright.support.cache import cache_key
from maskwright.support.console import PROGRESS_SECONDS, last_progress

Task = Literal["train", "masks", "onnx"]
_PATIENCE = 20
"""Seconds for a command to stop by itself."""
_LOG_TAIL = 4000
_DONE = {"train": "The model is trained.", "masks": "The masks are written.", "onnx": "The ONNX file is written."}
_FOR_A_TERMINAL = re.compile(r"(?<!\S)--[a-z]|`|\bmaskwright \w")
_ADVICE = {"classes": "Paint a stroke of another class, and train again."}
"""By the kind of problem, in place of the advice on flags."""
_TIME_BETWEEN_LISTINGS = 20
"""Times what a listing of the images takes."""


class WrittenMasks(Record):
    """What the last `predict` that ran to its end was given."""

    images: str
    """A hash of the names, sizes and times of the folder's images."""
    skipped: dict[str, str]
    """Why an image has no mask, by its path."""


class Result:
    """The files of one training run that was started from the page."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.painting = PaintFolder(folder / "painting")
        self.run = Run(folder / "run")
        self.masks = folder / "masks"
        self.onnx = folder / "model.onnx"
        self.log = folder / "log.txt"
        self.written_masks = folder / ".masks.json"


class _Job:
    """A command that runs, and what has become of it."""

    def __init__(self, task: Task, result: Result, arguments: list[str], images: str) -> None:
        self.task, self._result, self._images = task, result, images
        self._is_cancelled = False
        self._ending: tuple[str, str] | None = None
        with result.log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "maskwright", *arguments, "--json"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {PROGRESS_SECONDS: "0.5"},
            )
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def is_running(self) -> bool:
        return self._ending is None

    def _watch(self) -> None:
        printed, outcome = self._process.communicate()[0], {}
        with suppress(ValueError):  # A command that was killed has printed nothing.
            outcome = json.loads(printed)
        try:
            self._ending = self._end(outcome)
        except OSError as error:
            self._ending = "failed", str(error)

    def _end(self, outcome: dict[str, Any]) -> tuple[str, str]:
        """The status, and the words for it. The files decide, so a model that has replaced the last is never "cancelled"."""
        result, problems = self._result, [one for one in outcome.get("problems", ()) if one["severity"] == "error"]
        if self.task == "masks":
            skipped = {
                one["files"][0]: _for_the_page(one["message"]) for one in problems if one["kind"] == "unpredicted"
            }
            is_done = self._process.returncode == 0 or bool(skipped and Ledger(result.masks).masks())
            if is_done:
                WrittenMasks(images=self._images, skipped=skipped).save(result.written_masks)
        else:
            is_done = (result.run.report if self.task == "train" else result.onnx).is_file()
        if is_done:
            return "done", _DONE[self.task]
        if self._is_cancelled:
            return "cancelled", "Cancelled. Your strokes are kept, and so is any earlier model."
        causes = [
            f"{some(Path(file).name for file in one['files'])}: " * bool(one["files"])
            + f"{_for_the_page(one['message'])} {_ADVICE.get(one['kind'], '')}".strip()
            for one in problems[:3]
        ] or [_for_the_page(outcome.get("error", "")) or "It has stopped.", f"The details are in {result.log}"]
        return "failed", " ".join(causes)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._process.terminate()
        self._watcher.join(_PATIENCE)
        self._process.kill()
        self._watcher.join()

    def state(self) -> dict[str, Any]:
        if self._ending is None:
            said, fraction = self._stage()
            return {"task": self.task, "status": "running", "said": said, "fraction": fraction}
        status, said = self._ending
        is_late = self._is_cancelled and status == "done"
        return {"task": self.task, "status": status, "said": "It was too late to cancel. " * is_late + said}

    def _stage(self) -> tuple[str, float | None]:
        """What the command is doing, and the fraction of that which is done, if it has said so."""
        with self._result.log.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
            label, fraction = last_progress(log.read().decode(errors="replace")) or ("", None)
        run = self._result.run
        if self._is_cancelled:
            return "Cancelling…", None
        if self.task != "train":
            return ("Predicting the images…", fraction) if self.task == "masks" else ("Exporting and checking…", None)
        if not run.plan.is_file():
            return "Reading the labels, and choosing a model…", None
        if is_saved(run.model):
            return "Scoring the model…", fraction if label == "Scoring" else None
        stages = [stage.name for stage in Plan.load(run.plan).stages]
        if label.lower() in stages:
            return f"Learning, stage {stages.index(label.lower()) + 1} of {len(stages)}…", fraction
        return "Looking at the images…", fraction if label == "Encoding" else None


def _for_the_page(message: str) -> str:
    """Without the sentences that advise a flag or a command."""
    return " ".join(one for one in re.split(r"(?<=\.)\s+", message) if not _FOR_A_TERMINAL.search(one))


class Jobs:
    """Runs `train`, `predict` or `export` as a subprocess, one at a time."""

    def __init__(self, store: Store, gallery: Gallery, device: str, init: Path | None) -> None:
        self._store, self._gallery, self._device, self._init = store, gallery, device, init
        self._job: _Job | None = None
        self._images, self._next_listing = "", 0.0

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self._store.folder.runs.glob("*") if path.name.isdecimal())

    def _result(self, number: int) -> Result:
        return Result(self._store.folder.runs / str(number))

    def latest(self) -> Result | None:
        """The newest result that has finished training."""
        return next((one for one in map(self._result, reversed(self._numbers())) if one.run.report.is_file()), None)

    def start(self, task: Task, seconds: float) -> None:
        if self._job and self._job.is_running:
            raise MaskwrightError("Something is running already. Wait for it, or cancel it.")
        result = self._result(max(self._numbers(), default=0) + 1) if task == "train" else self.latest()
        if result is None:
            raise MaskwrightError("Train a model first.")
        if task == "train":
            self._store.copy_to(result.painting)
        if task == "masks":
            self._list_images()
            self._gallery.look_again()
        self._job = _Job(task, result, list(map(str, self._arguments(task, result, seconds))), self._images)

    def _arguments(self, task: Task, result: Result, seconds: float) -> Iterator[object]:
        if task == "onnx":
            yield from ("export", result.run.folder, "--out", result.onnx, "--overwrite")
            return
        if task == "masks":
            yield from ("predict", result.run.folder, *self._gallery.inputs(), "--out", result.masks, "--overlays")
            yield from ["--objects"] * ModelConfig.in_folder(result.run.model).model.objects
        else:
            yield from ("train", result.painting.folder, "--out", result.run.folder, "--time", f"{seconds}s")
        if task == "train" and self._init:
            yield from ("--init", self._init)
            bands = ModelConfig.in_folder(find_model(self._init)).bands
            if bands.chosen != tuple(range(bands.count)):
                yield from ("--bands", ",".join(bands.chosen_names or (str(at + 1) for at in bands.chosen)))
        yield from ("--device", self._device)

    def cancel(self) -> None:
        if self._job:
            self._job.cancel()

    def state(self) -> dict[str, Any]:
        job = self._job and self._job.state()  # First, so that a job that is done has its result.
        latest = self.latest()
        return {"job": job, "result": latest and self._offers(latest)}

    def _offers(self, result: Result) -> dict[str, Any]:
        found = {"folder": str(result.folder), "onnx": result.onnx.is_file(), "masks": False, "warning": ""}
        if not result.written_masks.is_file():
            return found
        if time.monotonic() >= self._next_listing:
            self._list_images()
        written = WrittenMasks.load(result.written_masks)
        if written.images != self._images:
            return found | {"warning": "The images have changed since the masks were written. Write them again."}
        names = some(Path(path).name for path in written.skipped)
        warning = f"No mask for {count(len(written.skipped), 'image')}: {names}. {LEFT_OUT} in the download says why."
        return found | {"masks": True, "warning": warning if written.skipped else ""}

    def _list_images(self) -> None:
        started, found = time.monotonic(), []
        with suppress(MaskwrightError):
            for path in filter(is_image_file, list_files(self._gallery.folder)):
                with suppress(OSError):
                    status = path.stat()
                    found.append((str(path), status.st_size, status.st_mtime_ns))
        self._images = cache_key(found)
        self._next_listing = started + _TIME_BETWEEN_LISTINGS * (time.monotonic() - started)

    def export_masks(self, result: Result, folder: Path) -> None:
        self._next_listing = 0
        if not self._offers(result)["masks"]:
            raise MaskwrightError("These masks are not those of the images as they are now. Write them again.")
        classes = ModelConfig.in_folder(result.run.model).classes
        copy_predictions(result.masks, classes, WrittenMasks.load(result.written_masks).skipped, folder)
