"""The request in a `data.json` of an earlier format, rewritten as today's when it is loaded."""

import ast
from typing import Any

from pydantic import TypeAdapter

from maskwright.schema.request import FLAGS


def migrated_request(stored: Any) -> Any:
    """Formats 1 and 2 hold text under the names of flags, always with `--model`, and then the changes to the plan."""
    if not isinstance(stored, dict) or "--model" not in stored:
        return stored
    flags = TypeAdapter(dict[str, str]).validate_python(stored)
    fields = {flag: field for field, flag in FLAGS.items()}
    if next(iter(flags), None) != "teacher":  # `distill` wrote it first. Further down, it is from `--set teacher=...`.
        del fields["teacher"]
    request: dict[str, Any] = {field: flags[flag] for flag, field in fields.items() if flag in flags}
    request |= {field: field in request for field in ("custom_loss", "custom_augment")}
    return request | {"changes": {key: _value(text) for key, text in flags.items() if key not in fields}}


def _value(text: str) -> Any:
    """A value that was passed from Python was stored as it prints, such as `(8, 16)`."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text
