"""What a run has on record about its data and its request."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator

from maskwright.errors import FileError, some
from maskwright.runs.migrations import migrated_request
from maskwright.schema.catalog import Catalog, DataOptions, Problem
from maskwright.schema.cut import Cut, PackedGrid
from maskwright.schema.record import Record
from maskwright.schema.request import Request
from maskwright.schema.sample import Digest, Sample
from maskwright.schema.traces import Trace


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
    inherited_traces: tuple[Trace, ...] = ()
    """Of the same images."""
    cuts: dict[str, Cut] = {}
    """Of the images that are scenes in parts."""
    traces: dict[str, Trace] = {}

    def migrated(self, stored_format: int) -> Self:
        """Runs of format 1 took all values for classes, and left out every image without a label file."""
        if stored_format > 1:
            return self
        return self.replace(options=self.options.replace(objects=False, missing_labels="skip"))

    def trained_on(self, *, refitted: bool) -> list[str]:
        splits = Catalog.REFITTED if refitted else ("train",)
        return [name for name, split in self.splits.items() if split in splits]

    def seen_earlier(self) -> list[Trace]:
        """The images of the runs that this one learned from."""
        traced = {trace.digest for trace in self.inherited_traces}
        return [*self.inherited_traces, *(Trace(digest=one) for one in self.inherited if one not in traced)]

    def seen(self, *, refitted: bool) -> list[Trace]:
        """All images whose labels shaped the model, each as far as they did."""
        found = self.seen_earlier()
        for name in self.trained_on(refitted=refitted):
            trace = self.traces.get(name, Trace()).replace(digest=Digest.parse(self.digests[name]).image)
            cut = self.cuts.get(name)
            if cut and trace.labelled and not refitted:
                kept = trace.labelled.unpacked() * cut.apart_from(cut.held_out).cells
                trace = trace.replace(labelled=PackedGrid.of(kept))
            found.append(trace)
        return found

    def inheriting(self, traces: Sequence[Trace]) -> Self:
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
