"""How the time of a plan on a frozen encoder is shared out.

Each part takes its share of the time or the seconds that it can use, whichever is less. What it can use depends on the
data alone. So neither more time nor a faster part leaves any part with less work done.
"""

from typing import NamedTuple

ENCODING_SHARE = 0.48
"""With reading the tokens back."""
_HEAD_SHARE = 0.18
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


def share_out(seconds: float, demands: Demands) -> Shares:
    """The encoder is fine-tuned only in time that the other parts have no need of."""
    encoding = min(ENCODING_SHARE * seconds, demands.encoding)
    head = min(_HEAD_SHARE * seconds, demands.head)
    rest = seconds - encoding - head
    tuning = _TUNING_SHARE_OF_SURPLUS * max(rest - demands.detail, 0)
    return Shares(encoding, head, rest - tuning, tuning)
