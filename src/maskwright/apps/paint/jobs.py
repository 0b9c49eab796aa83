"""Training the full model from the page, and writing its masks and its ONNX file. Each is a command of its own."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from maskwright.apps.paint.gallery import Gallery
from maskwright.apps.paint.store import Store
from maskwright.data.formats.painting import PaintFolder
from maskwright.errors import MaskwrightError
from maskwright.schema.run_folder import Run

Task = Literal["train", "masks", "onnx"]
_PATIENCE = 20
"""Seconds for a command to stop by itself."""
_LOG_TAIL = 2000


class Result:
    """The files of one training run that was started from the page."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.painting = PaintFolder(folder / "painting")
        self.run = Run(folder / "run")
        self.masks = folder / "masks"
        self.onnx = folder / "model.onnx"
        self.log = folder / "log.txt"
        self._masks_are_whole = folder / ".masks-are-whole"

    def has_all_masks(self) -> bool:
        return self._masks_are_whole.is_file()

    def note_all_masks(self) -> None:
        self._masks_are_whole.touch()


class Jobs:
    """Runs `train`, `predict` or `export` as a subprocess, one at a time."""

    def __init__(self, store: Store, gallery: Gallery, device: str, init: Path | None) -> None:
        self._store, self._gallery, self._device, self._init = store, gallery, device, init
        self._process: subprocess.Popen[bytes] | None = None
        self._job: dict[str, Any] = {}
        self._log = Path()
        self._started = 0.0

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self._store.folder.runs.glob("*") if path.name.isdecimal())

    def _result(self, number: int) -> Result:
        return Result(self._store.folder.runs / str(number))

    def latest(self) -> Result | None:
        """The newest result that has finished training."""
        return next((one for one in map(self._result, reversed(self._numbers())) if one.run.report.is_file()), None)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, task: Task, seconds: float) -> None:
        if self.is_running:
            raise MaskwrightError("Something is running already. Wait for it, or cancel it.")
        result = self._result(max(self._numbers(), default=0) + 1) if task == "train" else self.latest()
        if result is None:
            raise MaskwrightError("Train a model first.")
        if task == "train":
            self._store.copy_to(result.painting)
        self._job, self._log, self._started = {"task": task, "seconds": seconds}, result.log, time.monotonic()
        command = [sys.executable, "-P", "-m", "maskwright", *map(str, self._arguments(task, result, seconds))]
        with result.log.open("wb") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _arguments(self, task: Task, result: Result, seconds: float) -> Iterator[object]:
        if task == "onnx":
            yield from ("export", result.run.folder, "--out", result.onnx, "--overwrite")
            return
        if task == "masks":
            yield from ("predict", result.run.folder, *self._gallery.inputs(), "--out", result.masks, "--overlays")
        else:
            yield from ("train", result.painting.folder, "--out", result.run.folder, "--time", f"{seconds}s")
            yield from ("--init", self._init) if self._init else ()
        yield from ("--device", self._device)

    def cancel(self) -> None:
        if self._process and self.is_running:
            self._job["cancelled"] = True
            self._process.terminate()
            try:
                self._process.wait(_PATIENCE)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def state(self) -> dict[str, Any]:
        latest = self.latest()
        if latest and self._process and self._job["task"] == "masks" and self._process.poll() == 0:
            latest.note_all_masks()
        found: dict[str, Any] = {"result": latest and _offers(latest), "job": None}
        if self._process:
            lines = self._log.read_text("utf-8", "replace")[-_LOG_TAIL:].strip().splitlines() or ["Starting."]
            code = self._process.poll()
            first = next((at for at, line in enumerate(lines) if line.startswith("maskwright: ")), -1)
            status = "running" if code is None else "done" if code == 0 else "failed"
            found["job"] = self._job | {
                "status": "cancelled" if code and self._job.get("cancelled") else status,
                "elapsed": time.monotonic() - self._started,
                "said": " ".join(lines[first:]).removeprefix("maskwright: "),
            }
        return found


def _offers(result: Result) -> dict[str, Any]:
    return {"folder": str(result.folder), "masks": result.has_all_masks(), "onnx": result.onnx.is_file()}
