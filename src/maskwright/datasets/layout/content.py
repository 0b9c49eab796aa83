"""A few of many files, for a rule that need not look at all."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def spread_over(items: Sequence[T], most: int) -> Sequence[T]:
    """A few items from all over the sequence."""
    return items[:: max(1, len(items) // most)][:most]
