"""Which bands of an image file the model sees."""

from maskwright.schema.record import Record


class Bands(Record):
    """What the training files held, and the bands chosen from them."""

    count: int
    dtype: str
    names: tuple[str, ...] = ()
    """The description of every band in the files, if they have them."""
    chosen: tuple[int, ...]
    """Positions among the files' bands, from 0."""

    @property
    def is_photo(self) -> bool:
        """Whether these are 8-bit grey or colour pictures, such as pretrained encoders know."""
        return self.dtype == "uint8" and len(self.chosen) in (1, 3)
