"""The base of every record that is stored as JSON."""

from operator import not_
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from maskwright.errors import FileError, some
from maskwright.support.files import read_json, write_json

OMITTED: Any = Field(default=None, exclude_if=not_)
"""The default of a field that is stored only if it is set."""


def explain(error: ValidationError) -> str:
    """Each fault as `field: cause`."""
    return some(
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}".removeprefix(": ")
        for fault in error.errors()
    )


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    FORMAT: ClassVar[int] = 1

    def save(self, path: Path) -> None:
        # pydantic's JSON mode garbles keys that are not Unicode, as file names can be.
        write_json(path, self.model_dump(), version=self.FORMAT)

    @classmethod
    def load(cls, path: Path) -> Self:
        content = read_json(path, version=cls.FORMAT)
        stored_format = content.pop("format")
        try:
            return cls.model_validate(content).migrated(stored_format)
        except ValidationError as error:
            raise FileError(path, f"is not valid. Fix these fields: {explain(error)}") from None

    def migrated(self, stored_format: int) -> Self:
        """With the meaning that it had in an earlier format, where the defaults of later fields do not give that."""
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like the original."""
        return type(self)(**{**dict(self), **changes})
