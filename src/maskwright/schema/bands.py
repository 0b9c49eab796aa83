"""Which bands of an image file the model sees."""

from typing import Self

from pydantic import model_validator

from maskwright.schema.record import Record

_COLOR_NAMES = (("red", "green", "blue"), ("r", "g", "b"), ("b4", "b3", "b2"), ("b04", "b03", "b02"))


def color_positions(names: tuple[str, ...]) -> list[int]:
    """Where the bands named red, green and blue are, or nothing."""
    lower = [name.lower() for name in names]
    return next(([lower.index(color) for color in colors] for colors in _COLOR_NAMES if set(colors) <= set(lower)), [])


def shown_bands(names: tuple[str, ...], count: int) -> list[int]:
    """Those that a picture shows as red, green and blue."""
    return color_positions(names) or ([0, 1, 2] if count >= 3 else [0, 0, 0])


class Bands(Record):
    """What the training files held, and the bands chosen from them."""

    count: int
    dtype: str
    names: tuple[str, ...] = ()
    """The description of every band in the files, if they have them."""
    chosen: tuple[int, ...]
    """Positions among the files' bands, from 0."""
    scaling: tuple[tuple[float, float], ...] | None = None
    """The scale and offset of every band in the files, or nothing if all are 1 and 0. None if they are not known."""

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.scaling and len(self.scaling) != self.count:
            raise ValueError("scaling needs a scale and an offset for each band")
        return self

    def without_scaling(self) -> Self:
        """As the stored hashes of how data was read have them."""
        return self.replace(scaling=None)

    @property
    def is_photo(self) -> bool:
        """Whether these are 8-bit grey or colour pictures, such as pretrained encoders know."""
        return self.dtype == "uint8" and len(self.chosen) in (1, 3)

    @property
    def chosen_names(self) -> tuple[str, ...]:
        return tuple(self.names[band] for band in self.chosen) if self.names else ()

    def __str__(self) -> str:
        return f"{', '.join(self.chosen_names) or len(self.chosen)} as bands of {self.dtype}"
