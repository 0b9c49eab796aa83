"""`load` gives a model, and `predict` writes its masks."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright.datasets.layout.listing import list_images
from maskwright.distributed.launcher import in_processes
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.prediction.ledger import Ledger, Origin
from maskwright.schema.catalog import DataError, Problem
from maskwright.schema.classes import Classes
from maskwright.schema.plan import Precision
from maskwright.schema.record import Record
from maskwright.support.console import progress, say
from maskwright.support.files import DERIVED, PathLike, write_csv
from maskwright.support.signals import handling, stop_now

if TYPE_CHECKING:
    from torch import nn

    from maskwright.prediction.model import Model
    from maskwright.prediction.outputs import Item


_WORLD_FILES = {".jpg": (".jgw", ".wld"), ".png": (".pgw", ".wld")}


class PredictResult(Record):
    masks: tuple[Path, ...]
    """In the order of the inputs."""
    skipped: int
    """How many of them an earlier call had already written, from the same model and image."""


def load(
    run: PathLike,
    *,
    device: str = "auto",
    precision: Precision = "fp32",
    tta: bool = False,
    module: "nn.Module | None" = None,
) -> "Model":
    """The model of a run, a model folder or an ONNX file. `module` is a fresh copy of your own, if the run trained one."""
    from maskwright import kit
    from maskwright.prediction.loading import open_model
    from maskwright.prediction.model import Model

    with kit.process_group(device) as found:
        return Model(*open_model(Path(run), found, precision, module, tta=tta))


@in_processes
def predict(
    run: PathLike,
    *inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    confidence: bool = False,
    overlays: bool = False,
    polygons: bool = False,
    areas: bool = False,
    tta: bool = False,
    device: str = "auto",
    processes: int = 1,
    precision: Precision = "fp32",
    overwrite: bool = False,
    module: "nn.Module | None" = None,
) -> PredictResult:
    """Write a mask for each image file, and for each image under each folder, in the training labels' own encoding.

    A mask has its input's size, relative path and stem. A bad file is named in an error after the rest are done.
    `confidence`, `overlays` and `polygons` each fill a subfolder of that name, and `areas` writes `areas.csv`.
    """
    from maskwright import kit
    from maskwright.distributed.process_group import join_process_group
    from maskwright.prediction.loading import model_digest, open_model
    from maskwright.prediction.outputs import Item, Outputs

    out = Path(out)
    sources = [Path(p) for item in inputs for p in ([item] if isinstance(item, str | os.PathLike) else item)]
    asked = {"confidence": confidence, "overlays": overlays, "polygons": polygons}
    extras = tuple(kind for kind, wanted in asked.items() if wanted)
    with handling(stop_now), join_process_group(device) as found:
        ledger = Ledger(out, kit.rank())
        jobs = kit.on_first(lambda: _jobs(sources, out))
        _check_folders(out, extras, jobs)
        table = out / "areas.csv"
        if areas and not overwrite:
            ledger.is_current(table, Origin())
        predictor = open_model(Path(run), found, precision, module, tta=tta)[0]
        identity = model_digest(Path(run)) + precision + "tta" * tta
        taken = {path.resolve() for path, _ in jobs}
        outputs = Outputs(predictor, identity, out, extras, areas, ledger, taken, overwrite)
        own = [Item(*job) for job in kit.shard(jobs)]
        with progress("Predicting", len(own)) as advance:
            outputs.write(own, advance)
        shares = kit.gather(own)
        items = [shares[at % len(shares)][at // len(shares)] for at in range(len(jobs))]
        if areas and kit.rank() == 0:
            with ledger.writing(table, Origin()) as path:
                write_csv(path, _area_rows(items, predictor.card.classes))
        written = [item for item in items if not item.error]
        skipped = sum("mask" not in item.stale for item in written)
        say(f"{count(len(written), 'mask')} in {out}" + (f", {skipped:,} of them there already." if skipped else "."))
    if failed := [item for item in items if item.error]:
        causes = (
            Problem("error", "unpredicted", (str(i.path),), i.error.replace(f"{i.path}: ", "This file ", 1))
            for i in failed
        )
        raise DataError(f"{count(len(failed), 'file')} could not be predicted:", tuple(causes))
    return PredictResult(masks=tuple(item.mask for item in written), skipped=skipped)


def _check_folders(out: Path, extras: tuple[str, ...], jobs: list[tuple[Path, Path]]) -> None:
    """A folder of extras is hidden from later reading, so it must hold nothing else."""
    for kind in extras:
        in_use = (out / kind).is_dir() and not (out / kind / DERIVED).exists() and any((out / kind).iterdir())
        if in_use or any(relative.parts[0] == kind for _, relative in jobs if len(relative.parts) > 1):
            raise FileError(out / kind, f"is needed for --{kind}, but also for other files. Choose another --out.")


def _jobs(sources: list[Path], out: Path) -> list[tuple[Path, Path]]:
    """Each image with its mask's path under `out`."""
    if out.exists() and not out.is_dir():
        raise FileError(out, "is a file. Give --out a folder.")
    jobs: dict[Path, tuple[Path, Path]] = {}
    ledger_of, masks = cache(Ledger), 0
    for source in sources:
        for path, relative in list_images(source):
            if any(ledger_of(folder).lists(path) for folder in (out, *path.parents[: len(relative.parts)])):
                masks += 1
            else:
                jobs.setdefault(path.absolute(), (path, relative))
    if masks:
        say(f"Left out {count(masks, 'file')} that `predict` itself wrote.")
    if placed := [
        path
        for path, _ in jobs.values()
        if any(path.with_suffix(s).exists() for s in _WORLD_FILES.get(path.suffix.lower(), ()))
    ]:
        say(
            f"  warning: world files are not read, so these masks get no place on the map: {some(placed)}. Use GeoTIFF."
        )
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


def _area_rows(items: "list[Item]", classes: Classes) -> Iterator[Sequence[object]]:
    yield "image", "class", "value", "pixels", "square_metres"
    for item in items:
        if item.areas:
            pixels, metres = item.areas
            for at, own in enumerate(classes.items):
                yield (
                    item.relative.as_posix(),
                    own.name,
                    own.value,
                    pixels[at],
                    "" if metres is None else round(metres[at], 6),
                )
