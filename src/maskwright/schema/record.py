"""The base of every record that is stored as JSON."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from maskwright.errors import FileError, some
from maskwright.support.files import read_json, write_json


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
        write_json(path, self.model_dump(mode="json"), version=self.FORMAT)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, version=cls.FORMAT))
        except ValidationError as error:
            raise FileError(path, f"is not valid. Mend these fields: {explain(error)}") from None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like the original."""
        return type(self)(**{**dict(self), **changes})
