"""What a command asked for. Only the same request goes on with an unfinished run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from maskwright.schema.plan import CUSTOM, parse_value

AUTO = "auto"
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True)
class Request:
    """The flags that shape a run, besides those that say how to read its data."""

    model: str = AUTO
    """As `--model` names it, or `CUSTOM` for a user's module."""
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
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the plan by dotted key, from `--set` and from flags such as `--seed`. Loaded values are text."""

    @property
    def custom_model(self) -> bool:
        return self.model == CUSTOM

    def changes_under(self, prefix: str) -> dict[str, Any]:
        """The values of the keys that start so, by the rest of each key."""
        asked = {key: value for key, value in self.changes.items() if key.startswith(prefix)}
        return {key.removeprefix(prefix): parse_value(value) for key, value in asked.items()}

    def to_flags(self) -> dict[str, str]:
        """As format 1 of `data.json` spells it, and as messages name it."""
        flags = {
            "teacher": self.teacher,
            "--time": self.seconds,
            "--steps": self.steps,
            "--fps": self.fps,
            "--model": self.model,
            "--folds": self.folds,
            "--plan": self.plan_digest,
            "loss=": "your own" if self.custom_loss else None,
            "augment=": "your own" if self.custom_augment else None,
        }
        given = {flag: value for flag, value in flags.items() if value is not None}
        changes = {key: value for key, value in self.changes.items() if value is not None}
        return {key: str(value) for key, value in (given | changes).items()}

    @classmethod
    def from_flags(cls, flags: Mapping[str, str]) -> Self:
        rest = dict(flags)

        def take_number(flag: str) -> Any:
            return json.loads(rest.pop(flag)) if flag in rest else None

        # `distill` writes its teacher first. Further down, the same key is from `--set teacher=...`.
        distilled = next(iter(rest), None) == "teacher"
        return cls(
            teacher=rest.pop("teacher") if distilled else None,
            seconds=take_number("--time"),
            steps=take_number("--steps"),
            fps=take_number("--fps"),
            model=rest.pop("--model", AUTO),
            folds=take_number("--folds"),
            plan_digest=rest.pop("--plan", None),
            custom_loss=rest.pop("loss=", None) is not None,
            custom_augment=rest.pop("augment=", None) is not None,
            changes=rest,
        )

    def differences(self, now: "Request") -> list[str]:
        """Each flag that `now` gives otherwise, as in `--steps was 8 and is 9`."""
        before, after = self.to_flags(), now.to_flags()
        changed = [flag for flag in sorted(before | after) if before.get(flag) != after.get(flag)]
        return [f"{flag} was {_shown(before, flag)} and is {_shown(after, flag)}" for flag in changed]


def _shown(flags: Mapping[str, str], flag: str) -> str:
    return flags.get(flag, "not given")[:_SHOWN_CHARACTERS]


def _loaded(value: object) -> Request:
    if isinstance(value, Request):
        return value
    return Request.from_flags(TypeAdapter(dict[str, str]).validate_python(value))


StoredRequest = Annotated[Request, PlainValidator(_loaded), PlainSerializer(Request.to_flags)]
"""A Request as the field of a record."""
