"""How the time of a plan on a frozen encoder is shared out.

Each part takes its share of the time or the seconds that it can use, whichever is less. What it can use depends on the
data alone. So neither more time nor a faster part leaves any part with less work done.
"""

from typing import NamedTuple

ENCODING_SHARE = 0.48
"""With reading the tokens back."""
_HEAD_SHARE = 0.18
_SHARES_WITH_OBJECTS = (0.33, 0.08)
"""Of both. Only the detail network learns to tell objects apart."""
_TUNING_SHARE_OF_SURPLUS = 0.75


class Demands(NamedTuple):
    """The seconds beyond which a part gains little."""

    encoding: float
    head: float
    detail: float


class Shares(NamedTuple):
    """In seconds."""

    encoding: float
    head: float
    detail: float
    tuning: float


def most_shares(*, objects: bool) -> tuple[float, float]:
    """Of encoding, and of the head."""
    return _SHARES_WITH_OBJECTS if objects else (ENCODING_SHARE, _HEAD_SHARE)


def share_out(seconds: float, demands: Demands, *, objects: bool) -> Shares:
    """The encoder is fine-tuned only in time that the other parts have no need of."""
    encoding_share, head_share = most_shares(objects=objects)
    encoding = min(encoding_share * seconds, demands.encoding)
    head = min(head_share * seconds, demands.head)
    rest = seconds - encoding - head
    tuning = _TUNING_SHARE_OF_SURPLUS * max(rest - demands.detail, 0)
    return Shares(encoding, head, rest - tuning, tuning)
