"""Libraries that only one kind of user needs."""

import importlib
from typing import Any

from maskwright.errors import MaskwrightError


def import_from_extra(name: str, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        package, _, _ = name.partition(".")
        raise MaskwrightError(
            f'{needed_for} need {package}. In this environment, run: pip install "maskwright[{extra}]"'
        ) from None
