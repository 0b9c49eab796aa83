"""Whether a written spec reads as its folder does."""

from maskwright import check
from maskwright.api.flags import data_options
from maskwright.data.reading import read_catalog
from maskwright.schema.catalog import DataOptions


def reading_of(catalog):
    """All that training and scoring take from a catalog."""
    samples = [
        (
            one.name,
            one.sources.files,
            one.split,
            one.digest,
            one.pixels.tolist(),
            one.group,
            one.membership,
            one.cut and one.cut.model_dump(),
            one.scan,
            one.sources.has_objects,
        )
        for one in catalog.samples
    ]
    classes = catalog.classes.model_dump(exclude={"drawn", "table"} if catalog.classes.drawn else None)
    moments = {name: values.tobytes() for name, values in catalog.moments.items()}
    return (
        samples,
        classes,
        catalog.bands,
        moments,
        catalog.objects,
        catalog.own_validation,
        catalog.spec.ct_bands,
        catalog.thickness,
    )


def assert_spec_reads_as_folder(folder, spec, **flags):
    check(folder, write_spec=spec, **flags)
    from_spec = read_catalog(spec, DataOptions())
    assert not [problem for problem in from_spec.problems if problem.severity == "error" or problem.kind == "spec"]
    assert reading_of(from_spec) == reading_of(read_catalog(folder, data_options(folder, flags)))
