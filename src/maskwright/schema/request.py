"""What a command asked for. Only the same request goes on with an unfinished run."""

import json
from functools import partial
from typing import Any

from pydantic import field_validator
from pydantic_core import to_jsonable_python

from maskwright.schema.plan import CUSTOM, parse_value
from maskwright.schema.record import Record

AUTO = "auto"
FLAGS = {
    "model": "--model",
    "encoder": "--encoder",
    "seconds": "--time",
    "steps": "--steps",
    "fps": "--fps",
    "folds": "--folds",
    "plan_digest": "--plan",
    "custom_loss": "loss=",
    "custom_augment": "augment=",
    "teacher": "teacher",
}
"""What messages call each field."""
_SHOWN_CHARACTERS = 40


class Request(Record):
    """The options that shape a run, besides those that say how to read its data."""

    model: str = AUTO
    """As `--model` names it, or `CUSTOM` for a user's module."""
    encoder: str | None = None
    seconds: float | None = None
    steps: int | None = None
    fps: float | None = None
    folds: int | None = None
    plan_digest: str | None = None
    """A hash of the plan that `--plan` named."""
    custom_loss: bool = False
    custom_augment: bool = False
    teacher: str | None = None
    """The model folder that `distill` learns from."""
    changes: dict[str, Any] = {}
    """Fields of the plan by dotted key, from `--set` and from flags such as `--seed`. The values are JSON's."""

    @field_validator("changes")
    @classmethod
    def _as_json(cls, changes: dict[str, Any]) -> dict[str, Any]:
        """So that the text `[8, 16]` and the tuple (8, 16) are one request, before and after it is stored."""
        plain = json.loads(json.dumps(changes, default=partial(to_jsonable_python, fallback=str)))
        return {key: parse_value(value) for key, value in plain.items()}

    @property
    def custom_model(self) -> bool:
        return self.model == CUSTOM

    def changes_under(self, prefix: str) -> dict[str, Any]:
        """The values of the keys that start so, by the rest of each key."""
        return {key.removeprefix(prefix): value for key, value in self.changes.items() if key.startswith(prefix)}

    def differences(self, now: "Request") -> list[str]:
        """Each option that `now` gives otherwise, as in `--steps was 8 and is 9`."""
        pairs = [(flag, self._option(field), now._option(field)) for field, flag in FLAGS.items()]
        pairs += [(key, self.changes.get(key), now.changes.get(key)) for key in self.changes | now.changes]
        return sorted(f"{name} was {_shown(old)} and is {_shown(new)}" for name, old, new in pairs if old != new)

    def _option(self, field: str) -> object:
        value = getattr(self, field)
        return {True: "your own", False: None}[value] if isinstance(value, bool) else value


def _shown(value: object) -> str:
    return "not given" if value is None else str(value)[:_SHOWN_CHARACTERS]
