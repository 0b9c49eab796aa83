"""`load` gives a model, and `predict` writes its masks."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.api.reading import PathLike
from maskwright.console import progress, say
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.files import digest
from maskwright.rasters.raster import open_raster
from maskwright.rasters.writing import mask_suffix, write_mask
from maskwright.readers import list_images
from maskwright.schema.plan import Precision
from maskwright.schema.record import Record

if TYPE_CHECKING:
    from torch import nn

    from maskwright.inference.model import Model, Predictor

_LEDGER = ".maskwright-masks.jsonl"


class PredictResult(Record):
    masks: tuple[Path, ...]
    """In the order of the inputs."""
    skipped: int
    """How many of them an earlier call had already written, from the same model and image."""


def _predictor(run: PathLike, device: str, precision: Precision, module: "nn.Module | None") -> "Predictor":
    from maskwright import kit
    from maskwright.inference.model import Predictor
    from maskwright.models.segmenter import load_segmenter

    with kit.process_group(device) as found:
        return Predictor(load_segmenter(Path(run), module), found, precision)


def load(
    run: PathLike, *, device: str = "auto", precision: Precision = "fp32", module: "nn.Module | None" = None
) -> "Model":
    """The model of a run or of a model folder. `module` is a fresh copy of your own module, if the run trained one."""
    from maskwright.inference.model import Model

    return Model(_predictor(run, device, precision, module))


def predict(
    run: PathLike,
    *inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    device: str = "auto",
    precision: Precision = "fp32",
    overwrite: bool = False,
    module: "nn.Module | None" = None,
) -> PredictResult:
    """Write a mask for each image file, and for each image under each folder, in the training labels' own encoding.

    A mask has its input's size, relative path and stem. A bad file is named in an error after the rest are done.
    """
    from maskwright.models.segmenter import find_model

    out = Path(out)
    sources = [Path(p) for item in inputs for p in ([item] if isinstance(item, str | os.PathLike) else item)]
    ledger = _Ledger(out)
    jobs = _jobs(sources, out, ledger)
    predictor = _predictor(run, device, precision, module)
    model = digest(*sorted(find_model(Path(run)).glob("model.*"))) + precision
    taken = {path.resolve() for path, _ in jobs}
    written, failed, skipped = [], [], 0
    with progress("Predicting", len(jobs)) as advance:
        for path, relative in jobs:
            try:
                with open_raster(path) as image:
                    target = out / relative.with_suffix(mask_suffix(image, predictor.card.classes))
                    if target.resolve() in taken:
                        raise FileError(target, "is an input, and would be replaced by its mask. Choose another --out.")
                    origin = model + digest(path)
                    if overwrite or not ledger.is_current(target, origin):
                        write_mask(target, predictor.strips(image), image, predictor.card.classes)
                        ledger.record(target, origin)
                    else:
                        skipped += 1
                written.append(target)
            except FileError as error:
                failed.append(str(error))
            advance()
    say(f"{count(len(written), 'mask')} in {out}" + (f", {skipped:,} of them there already." if skipped else "."))
    if failed:
        raise MaskwrightError("\n  ".join([f"{count(len(failed), 'file')} could not be predicted:", *failed]))
    return PredictResult(masks=tuple(written), skipped=skipped)


def _jobs(sources: list[Path], out: Path, ledger: "_Ledger") -> list[tuple[Path, Path]]:
    """Each image with its mask's path under `out`."""
    if out.exists() and not out.is_dir():
        raise FileError(out, "is a file. Give --out a folder.")
    jobs: dict[Path, tuple[Path, Path]] = {}
    for source in sources:
        for path, relative in list_images(source):
            if not ledger.lists(path):
                jobs.setdefault(path.absolute(), (path, relative))
    if not jobs:
        raise MaskwrightError(
            f"There is no image in {some(sources) or 'the inputs'}. Name image files or folders of them."
        )
    found = list(jobs.values())
    if _clashes(found) and len(sources) > 1:  # `a/1.png` and `b/1.png` keep their folders.
        common = Path(os.path.commonpath([os.path.abspath(path.parent) for path, _ in found]))
        found = [(path, Path(os.path.abspath(path)).relative_to(common)) for path, _ in found]
    if clashes := _clashes(found):
        raise MaskwrightError(
            f"These images would get the same mask: {some(clashes)}. Rename them, or predict them apart."
        )
    return found


def _clashes(jobs: list[tuple[Path, Path]]) -> list[Path]:
    by_name = defaultdict(list)
    for path, relative in jobs:
        by_name[str(relative.with_suffix("")).casefold()].append(path)
    return [path for paths in by_name.values() if len(paths) > 1 for path in paths]


class _Ledger:
    """Which files in a folder are our own masks, unchanged. Anything else there may be someone's labels."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._entries: dict[Path, tuple[str, str]] = {}
        path = folder / _LEDGER
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            try:
                name, origin, content = json.loads(line)
                self._entries[self._folder / name] = origin, content
            except (ValueError, TypeError):  # A line that a kill cut short.
                continue

    def lists(self, path: Path) -> bool:
        return bool(self._entries) and path.resolve() in self._entries

    def is_current(self, target: Path, origin: str) -> bool:
        """Whether `target` is the mask from this model and image. Raises if it is a file that must not be replaced."""
        if not target.exists():
            return False
        made_from, content = self._entries.get(target.resolve(), ("", ""))
        if content != digest(target):
            cause = "was changed after `predict` wrote it" if content else "exists and is not from `predict`"
            raise FileError(target, f"{cause}. Choose another --out, or pass --overwrite.")
        return made_from == origin

    def record(self, target: Path, origin: str) -> None:
        name = Path(os.path.relpath(target.resolve(), self._folder)).as_posix()
        with (self._folder / _LEDGER).open("a", encoding="utf-8") as stream:
            stream.write("\n" + json.dumps([name, origin, digest(target)]))
