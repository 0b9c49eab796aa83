"""The samples that `--split` names."""

from maskwright.errors import MaskwrightError, some
from maskwright.schema.catalog import Catalog
from maskwright.schema.sample import SPLITS, Sample


def samples_of(catalog: Catalog, split: str) -> tuple[Sample, ...]:
    """Those of one split, under any of its usual names. `all` is every sample that has a label."""
    split = SPLITS.get(split, split)
    samples = (
        tuple(sample for sample in catalog.samples if sample.has_label) if split == "all" else catalog.split(split)
    )
    if not samples:
        choices = [name for name in catalog.splits if name]
        raise MaskwrightError(f"{catalog.root} has no split {split!r}. Choose from {some([*choices, 'all'])}.")
    return samples


def held_out_split(catalog: Catalog) -> str:
    """The split that says most about new images."""
    return next((split for split in ("test", "val") if catalog.split(split)), "all")
