"""Reading the data of a run, and making sure that it can be trained on."""

from dataclasses import dataclass

from maskwright import kit
from maskwright.datasets.reading import read_data, with_unlabelled
from maskwright.datasets.splits.folds import for_folds, most_folds
from maskwright.errors import FileError, MaskwrightError, count, some
from maskwright.schema.card import Card
from maskwright.schema.catalog import Catalog, DataOptions
from maskwright.schema.check import split_counts
from maskwright.support.cache import cache_key
from maskwright.support.console import say
from maskwright.support.files import PathLike


@dataclass(frozen=True)
class DataSource:
    root: PathLike
    options: DataOptions
    unlabelled: str | None = None
    """A folder of further images, for a teacher to predict."""
    teacher: Card | None = None
    """The data must still have its classes and bands."""

    def read(self) -> Catalog:
        catalog = read_data(self.root, self.options)
        teacher = self.teacher
        bands = catalog.bands.without_scaling() if teacher and teacher.bands.scaling is None else catalog.bands
        if teacher and (catalog.classes.names != teacher.classes.names or bands != teacher.bands):
            raise FileError(self.root, "has other classes or bands now than the run trained on. Train the run again.")
        return with_unlabelled(catalog, self.unlabelled)


def read_for_training(source: DataSource, folds: int | None) -> Catalog:
    """Every process must call."""
    catalog = source.read()
    if folds:  # They give the held-out score, so the model can have every image.
        catalog = for_folds(catalog, folds)
        if not catalog.own_validation:
            say("  With --folds, the folds take turns at being held out instead.")
    _check_trainable(catalog, folds)
    say(f"{split_counts(catalog.splits)}; {count(len(catalog.classes), 'class')}: {some(catalog.classes.names, 20)}.")
    content = cache_key([(sample.digest, sample.split) for sample in catalog.samples])
    if len(set(kit.gather(content))) > 1:
        raise FileError(catalog.root, "differs between the hosts. Give all of them the same data.")
    return catalog


def _check_trainable(catalog: Catalog, folds: int | None) -> None:
    training = catalog.split("train")
    if not any(sample.pixels.any() for sample in training):
        raise MaskwrightError(f"{catalog.root} has no labelled training image. Check --ignore and the split folders.")
    if folds and most_folds(training) < folds:
        there_are = f"there are {most_folds(training)}"
        raise MaskwrightError(
            f"--folds {folds} needs as many distinct training images, groups or parts, and {there_are}."
        )
