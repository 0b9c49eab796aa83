"""Logs that only the first process writes, and run folders."""

import json
import math
import os
import platform
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self, TextIO

import torch

from maskwright.kit.arguments import require_function, require_members
from maskwright.support.console import say
from maskwright.support.files import atomic, reachable
from maskwright.support.processes import on_first, rank

Sink = Callable[[int, dict[str, float]], None]


def make_run_folder(parent: str | os.PathLike[str], name: str | None = None) -> Path:
    """A new folder `name`, or `name-2` and so on if that is taken. The default name is the date and time.

    Every process must call, and all get the same path. Separate jobs never get the same one.
    """

    def make() -> Path:
        stem = name or time.strftime("%Y%m%d-%H%M%S")
        for number in count(1):
            folder = Path(parent) / (stem if number == 1 else f"{stem}-{number}")
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                folder.mkdir()
                break
            except FileExistsError:
                continue
        return folder

    return on_first(make)


class Logger:
    """Writes `log.txt`, `metrics.jsonl` and `tensorboard/` in `folder`, and the console. Other processes are silent.

    The log opens with the command line, the versions and `settings`. `resume_from` drops what an earlier
    process logged after that step, so no step appears twice. Each sink is called with the step and its values.
    `settings` is a dict, an `argparse.Namespace` or a dataclass. `log` writes at every `every`-th step.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        every: int = 1,
        settings: object = None,
        console: bool = True,
        tensorboard: bool = True,
        resume_from: int | None = None,
        sinks: Iterable[Sink] = (),
    ) -> None:
        if every < 1:
            raise ValueError(f"every is {every}; it must be at least 1")
        self.every = every
        self._first = rank() == 0
        self._console = console
        self._sinks = [sinks] if callable(sinks) else list(sinks)
        for sink in self._sinks:
            require_function("a sink", sink, "a function of the step and a dict of numbers")
        self._text: TextIO | None = None
        self._lines: TextIO | None = None
        self._board: Any = None
        if self._first and folder is not None:
            self._open(Path(folder), tensorboard, resume_from)
            self._write(f"Command: {shlex.join(sys.argv)}")
            self._write(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.platform()}")
        if settings:
            self.info("Settings: " + json.dumps(_by_name(settings), default=str, ensure_ascii=False))

    def _open(self, folder: Path, tensorboard: bool, resume_from: int | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        metrics = folder / "metrics.jsonl"
        if resume_from is not None and metrics.exists():
            lines = metrics.read_text("utf-8", "replace").splitlines(keepends=True)
            with atomic(metrics) as temporary:
                temporary.write_text("".join(line for line in lines if _step_of(line) <= resume_from), "utf-8")
        self._text = (folder / "log.txt").open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        self._lines = metrics.open("a", encoding="utf-8", buffering=1)
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            purge = None if resume_from is None else resume_from + 1
            self._board = SummaryWriter(str(reachable(folder / "tensorboard")), purge_step=purge)

    def _write(self, text: str) -> None:
        if self._text:
            self._text.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def info(self, text: str) -> None:
        self._write(text)
        if self._first and self._console:
            say(str(text))

    def due(self, step: int) -> bool:
        """Whether `log` writes at this step. The answer is the same on every process."""
        return step % self.every == 0

    def log(self, step: int, values: Mapping[str, Any], *, force: bool = False) -> None:
        """Write scalars if the step is due, or with `force`. Otherwise tensors are not read, so nothing waits."""
        require_members("values", values, ["items"], "the step and then a dict, such as {'loss': loss}")
        if not self._first or not (force or self.due(step)):
            return
        numbers = {
            name: math.nan if value is None else float(value.detach() if isinstance(value, torch.Tensor) else value)
            for name, value in values.items()
        }
        if self._console:
            self.info(f"step {step}  " + "  ".join(f"{name} {value:.4g}" for name, value in numbers.items()))
        if self._lines:
            finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
            self._lines.write(json.dumps({**finite, "step": int(step)}) + "\n")
        if self._board:
            for name, value in numbers.items():
                self._board.add_scalar(name, value, step)
        for sink in self._sinks:
            sink(step, numbers)

    def close(self) -> None:
        for stream in (self._text, self._lines, self._board):
            if stream:
                stream.close()
        self._text = self._lines = self._board = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _by_name(settings: Any) -> dict[str, Any]:
    if hasattr(settings, "keys"):
        return dict(settings)
    if hasattr(settings, "_asdict"):
        return settings._asdict()
    if is_dataclass(settings):
        return {field.name: getattr(settings, field.name) for field in fields(settings)}
    require_members("settings", settings, ["__dict__"], "a dict, an argparse.Namespace or a dataclass")
    return vars(settings)


def _step_of(line: str) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):  # A line that a kill cut short.
        return math.inf
