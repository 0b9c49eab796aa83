"""What a saved model says about itself."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from maskwright.schema.bands import Bands
from maskwright.schema.classes import Classes
from maskwright.schema.plan import ModelSpec
from maskwright.schema.record import Record

CARD_FILE = "model.json"


class Card(Record):
    """`model.json`: with the weights, all that prediction needs."""

    FORMAT: ClassVar[int] = 2

    model: ModelSpec
    classes: Classes
    bands: Bands
    mean: tuple[float, ...]
    std: tuple[float, ...]
    value_range: tuple[float, float] | None = None
    """Where the chosen bands' values lay in the training images, but for outliers."""
    mirror: bool = True
    """Whether it trained on mirrored images."""
    turn: bool = False
    """Whether it trained on turned images."""

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        return cls.load(folder / CARD_FILE)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not len(self.mean) == len(self.std) == len(self.bands.chosen) or min(self.std) <= 0:
            raise ValueError("mean and std need one number for each chosen band, and std must be above 0")
        return self
