"""`data.json`: a run's data and request, and which images its model has seen."""

import ast
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, TypeAdapter

from maskwright.errors import FileError, some
from maskwright.schema.catalog import Catalog, DataOptions, Problem
from maskwright.schema.record import Record
from maskwright.schema.request import FLAGS, Request
from maskwright.schema.run_folder import Run, before_refit
from maskwright.schema.sample import Sample
from maskwright.schema.spec import is_spec
from maskwright.schema.splits import ImageFingerprint, SeenImages, SpatialSplit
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
    """The folder of further images that `train` or `distill` was given."""
    inherited: tuple[str, ...] = ()
    """Hashes of the images that an earlier run, which this one learned from, was trained on."""
    inherited_traces: tuple[ImageFingerprint, ...] = ()
    """The fingerprints of the same images."""
    inherits_unknown: bool = False
    """Whether it learned from a model whose training images are not all known."""
    cuts: dict[str, SpatialSplit] = {}
    """Of the images that are scenes in parts."""
    traces: dict[str, ImageFingerprint] = {}
    """The fingerprints of the images that it may train on."""
    has_objects: bool | None = None
    groups: str | None = None
    """A hash of each image's group. Both are None before format 3."""

    def migrated(self, stored_format: int) -> Self:
        """Runs of format 1 took all values for classes, and left out every image without a label file."""
        if stored_format > 1:
            # In format 2, --objects only gave a warning for masks of one value.
            was_unused = stored_format == 2 and self.options.objects and any(p.kind == "objects" for p in self.problems)
            return self.replace(options=self.options.replace(objects=False)) if was_unused else self
        return self.replace(options=self.options.replace(objects=False, missing_labels="skip"))

    def trained_on(self, *, refitted: bool) -> list[str]:
        splits = Catalog.REFITTED if refitted else ("train",)
        return [name for name, split in self.splits.items() if split in splits]

    def validation_digests(self) -> set[str]:
        return {self.digests[name] for name, split in self.splits.items() if split == "val"}

    def seen_earlier(self) -> SeenImages:
        """The images of the models that this one learned from. Before format 3, unknown ones were stored as none."""
        known = {one.digest for one in self.inherited_traces}
        by_digest = (ImageFingerprint(digest=one) for one in self.inherited if one not in known)
        is_unknown = self.inherits_unknown or (self.request.changes.get("init") and not self.inherited)
        return SeenImages(images=(*self.inherited_traces, *by_digest), is_complete=not is_unknown)

    def inheriting(self, sources: Sequence[SeenImages]) -> Self:
        seen = tuple(one for source in sources for one in source.images)
        return self.replace(
            inherited=tuple(sorted({one.digest for one in seen})),
            inherited_traces=seen,
            inherits_unknown=not all(source.is_complete for source in sources),
        )

    def differences(self, now: "DataRecord") -> list[str]:
        """In words, all that makes `now` another run than this one. The data may have moved."""
        found = self.request.differences(now.request)
        if self.options.spacing != now.options.spacing:
            found.append("--spacing differs")
        found += self._other_groups_or_objects(now)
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

    def _other_groups_or_objects(self, now: "DataRecord") -> list[str]:
        """Between folders the flags count, since another release may infer otherwise. A spec has only their results."""
        if is_spec(Path(self.root)) or is_spec(Path(now.root)):
            had_objects = self.options.objects if self.has_objects is None else self.has_objects
            differ = {
                "the groups differ": self.groups not in (None, now.groups),
                "the labels are objects in only one of the two": had_objects not in (None, now.has_objects),
            }
        else:
            differ = {
                "--group differs": self.options.group != now.options.group,
                # Any other change of it shows in the classes.
                "--objects differs": bool(self.options.objects) != bool(now.options.objects),
            }
        return [text for text, differs in differ.items() if differs]

    @classmethod
    def of(cls, catalog: Catalog, request: Request, unlabelled: str | None = None) -> "DataRecord":
        # Without defaults, so that a field added later leaves stored hashes valid.
        parts = catalog.classes, catalog.bands.without_scaling()
        reading = "".join(part.model_dump_json(exclude_defaults=True) for part in parts)
        return cls(
            root=str(catalog.root),
            options=catalog.options.replace(overlapping=catalog.classes.overlap or None),
            splits={sample.name: sample.split for sample in catalog.samples},
            digests={sample.name: sample.digest for sample in catalog.samples},
            reading=hashlib.sha256(reading.encode()).hexdigest()[:32],
            request=request,
            assumptions=catalog.assumptions,
            problems=catalog.problems,
            unlabelled=unlabelled,
            cuts=catalog.cuts,
            has_objects=catalog.objects is not None,
            groups=hashlib.sha256(ascii([sample.group for sample in catalog.samples]).encode()).hexdigest()[:32],
        )


def find_record(model_folder: Path) -> DataRecord | None:
    """The record of the run that a model folder lies in, if it still lies in one."""
    path = Run(model_folder.parent).data
    return DataRecord.load(path) if path.is_file() else None


def run_data(record: DataRecord, moved_to: PathLike | None) -> tuple[PathLike, DataOptions]:
    """The run's own data and the flags to read it with. A class file inside the data moves with it."""
    options = record.options.replace(overlapping=bool(record.options.overlapping))  # It is not asked again.
    if moved_to is None:
        if not Path(record.root).exists():
            raise FileError(
                record.root,
                "held the run's data, but is gone. Tell the run where it is now: maskwright resume RUN DATA",
            )
        return record.root, options
    if is_spec(Path(moved_to)):
        return moved_to, DataOptions(
            skip_bad=options.skip_bad, anomaly=options.anomaly, overlapping=options.overlapping
        )
    classes = record.options.classes
    if classes and Path(classes).is_relative_to(record.root):
        classes = os.path.abspath(Path(moved_to) / Path(classes).relative_to(record.root))
    return moved_to, options.replace(classes=classes)


def model_to_score(folder: Path, samples: Sequence[Sample]) -> Path:
    """After a refit, the validation split is scored with the model from before it."""
    return before_refit(folder) if {sample.split for sample in samples} == {"val"} else folder
