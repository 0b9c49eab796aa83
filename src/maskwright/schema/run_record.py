"""`data.json`: a run's data and request, and which images its model has seen."""

import ast
import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, TypeAdapter

from maskwright.errors import FileError, some
from maskwright.schema.catalog import Catalog, DataOptions, Problem
from maskwright.schema.plan import Plan
from maskwright.schema.record import Record
from maskwright.schema.request import FLAGS, Request
from maskwright.schema.run_folder import Run, is_saved
from maskwright.schema.sample import Digest, Sample
from maskwright.schema.spec import is_spec
from maskwright.schema.splits import ImageFingerprint, PackedGrid, SpatialSplit
from maskwright.support.files import PathLike


def migrated_request(stored: Any) -> Any:
    """Formats 1 and 2 hold text under the names of flags, always with `--model`, and then the changes to the plan."""
    if not isinstance(stored, dict) or "--model" not in stored:
        return stored
    flags = TypeAdapter(dict[str, str]).validate_python(stored)
    fields = {flag: field for field, flag in FLAGS.items()}
    if next(iter(flags), None) != "teacher":  # `distill` wrote it first. Further down, it is from `--set teacher=...`.
        del fields["teacher"]
    request: dict[str, Any] = {field: flags[flag] for flag, field in fields.items() if flag in flags}
    request |= {field: field in request for field in ("custom_loss", "custom_augment")}
    return request | {"changes": {key: _value(text) for key, text in flags.items() if key not in fields}}


def _value(text: str) -> Any:
    """A value that was passed from Python was stored as it prints, such as `(8, 16)`."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text


class DataRecord(Record):
    """`data.json`: where the data was, how it was read, and each image's split and content."""

    FORMAT: ClassVar[int] = 3

    root: str
    options: DataOptions
    splits: dict[str, str]
    digests: dict[str, str]
    reading: str
    """A hash of the classes and bands."""
    request: Annotated[Request, BeforeValidator(migrated_request)]
    """The other flags that shaped the run, so that only the same command continues it."""
    assumptions: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    unlabelled: str | None = None
    """The folder of further images that `distill` was given."""
    inherited: tuple[str, ...] = ()
    """Hashes of the images that an earlier run, which this one learned from, was trained on."""
    inherited_traces: tuple[ImageFingerprint, ...] = ()
    """Of the same images."""
    cuts: dict[str, SpatialSplit] = {}
    """Of the images that are scenes in parts."""
    traces: dict[str, ImageFingerprint] = {}

    def migrated(self, stored_format: int) -> Self:
        """Runs of format 1 took all values for classes, and left out every image without a label file."""
        if stored_format > 1:
            return self
        return self.replace(options=self.options.replace(objects=False, missing_labels="skip"))

    def trained_on(self, *, refitted: bool) -> list[str]:
        splits = Catalog.REFITTED if refitted else ("train",)
        return [name for name, split in self.splits.items() if split in splits]

    def seen_earlier(self) -> list[ImageFingerprint]:
        """The images of the runs that this one learned from."""
        traced = {trace.digest for trace in self.inherited_traces}
        return [*self.inherited_traces, *(ImageFingerprint(digest=one) for one in self.inherited if one not in traced)]

    def seen(self, *, refitted: bool) -> list[ImageFingerprint]:
        """All images whose labels shaped the model, each as far as they did."""
        found = self.seen_earlier()
        for name in self.trained_on(refitted=refitted):
            trace = self.traces.get(name, ImageFingerprint()).replace(digest=Digest.parse(self.digests[name]).image)
            cut = self.cuts.get(name)
            if cut and trace.labelled and not refitted:
                kept = trace.labelled.unpacked() * cut.apart_from(cut.held_out).cells
                trace = trace.replace(labelled=PackedGrid.of(kept))
            found.append(trace)
        return found

    def inheriting(self, traces: Sequence[ImageFingerprint]) -> Self:
        return self.replace(inherited=tuple(sorted({one.digest for one in traces})), inherited_traces=tuple(traces))

    def as_split(self, sample: Sample) -> Sample:
        """In the split that it had in the run, and cut as it was."""
        cut = self.cuts.get(sample.name)
        if cut and not cut.fits(sample.window):
            raise FileError(sample.image, "has another size than the run trained on. Put the earlier file back.")
        return replace(sample, split=self.splits.get(sample.name, sample.split), cut=cut)

    def with_held_out(self, catalog: Catalog) -> Catalog:
        """With the images and parts held out that this run held out. Another release may choose others."""

        def is_our_choice(sample: Sample) -> bool:
            return {sample.split, self.splits.get(sample.name)} <= set(Catalog.REFITTED)

        if catalog.own_validation:
            return catalog
        return replace(catalog, samples=tuple(self.as_split(s) if is_our_choice(s) else s for s in catalog.samples))

    def differences(self, now: "DataRecord") -> list[str]:
        """In words, all that makes `now` another run than this one. The data may have moved."""
        found = self.request.differences(now.request)
        if self.options.spacing != now.options.spacing:
            found.append("--spacing differs")
        if self.options.group != now.options.group:
            found.append("--group differs")
        if bool(self.options.objects) != bool(now.options.objects):  # Any other change of it shows in the classes.
            found.append("--objects differs")
        if self.reading != now.reading:
            found.append("the classes, ignored values or bands differ")
        changed = [
            name
            for name in sorted(self.digests | now.digests)
            if self.digests.get(name) != now.digests.get(name) or self.splits.get(name) != now.splits.get(name)
        ]
        if changed:
            found.append(f"these images or their labels changed: {some(changed)}")
        return found

    @classmethod
    def of(cls, catalog: Catalog, request: Request, unlabelled: str | None = None) -> "DataRecord":
        # Without defaults, so that a field added later leaves stored hashes valid.
        parts = catalog.classes, catalog.bands.without_scaling()
        reading = "".join(part.model_dump_json(exclude_defaults=True) for part in parts)
        return cls(
            root=str(catalog.root),
            options=catalog.options,
            splits={sample.name: sample.split for sample in catalog.samples},
            digests={sample.name: sample.digest for sample in catalog.samples},
            reading=hashlib.sha256(reading.encode()).hexdigest()[:32],
            request=request,
            assumptions=catalog.assumptions,
            problems=catalog.problems,
            unlabelled=unlabelled,
            cuts=catalog.cuts,
        )


def find_record(model_folder: Path) -> DataRecord | None:
    """The record of the run that a model folder lies in, if it still lies in one."""
    path = Run(model_folder.parent).data
    return DataRecord.load(path) if path.is_file() else None


def seen_by(source: Path) -> list[ImageFingerprint]:
    """The images that shaped a run, its model folder or one of its files, if the run is still around it."""
    for folder in (source, *source.parents[:2]):
        run = Run(folder)
        if run.data.is_file() and run.plan.is_file():
            refitted = is_saved(run.held_out_model) and not source.is_relative_to(run.held_out_model)
            return DataRecord.load(run.data).seen(refitted=refitted)
    return []


def inherited_by(plan: Plan) -> list[ImageFingerprint]:
    """The images that shaped the plan's starting weights or its teacher."""
    sources = plan.init, plan.teacher and plan.teacher.model
    return [trace for source in sources if source for trace in seen_by(Path(source))]


def run_data(record: DataRecord, moved_to: PathLike | None) -> tuple[PathLike, DataOptions]:
    """The run's own data and the flags to read it with. A class file inside the data moves with it."""
    if moved_to is None:
        if not Path(record.root).exists():
            raise FileError(
                record.root,
                "held the run's data, but is gone. Tell the run where it is now: maskwright resume RUN DATA",
            )
        return record.root, record.options
    if is_spec(Path(moved_to)):
        return moved_to, DataOptions(skip_bad=record.options.skip_bad)
    classes = record.options.classes
    if classes and Path(classes).is_relative_to(record.root):
        classes = os.path.abspath(Path(moved_to) / Path(classes).relative_to(record.root))
    return moved_to, record.options.replace(classes=classes)


def model_to_score(folder: Path, samples: Sequence[Sample]) -> Path:
    """After a refit, the validation split is scored with the model from before it."""
    run = Run(folder.parent)
    refitted = folder == run.model and is_saved(run.held_out_model)
    on_validation = {sample.split for sample in samples} == {"val"}
    return run.held_out_model if refitted and on_validation else folder
