"""Agreeing that some process has had a signal, without making all wait for each other at every step."""

from time import monotonic

from maskwright import kit
from maskwright.support.signals import StopRequest

_SECONDS_BETWEEN_VOTES = 0.5
_MOST_GROWTH = 2
"""Of the steps between votes, from one vote to the next."""


class StopVote:
    """Every process must call each method at the same steps."""

    def __init__(self, request: StopRequest) -> None:
        self._request = request
        self._interval = 1
        self._waited = 0
        self._last_vote = monotonic()

    def after_step(self) -> int:
        """The number of the signal that any process has had, or 0 if there is none or no vote is due."""
        self._waited += 1
        if self._waited < self._interval and kit.world_size() > 1:
            return 0
        return self.now()

    def now(self) -> int:
        step_seconds = (monotonic() - self._last_vote) / max(self._waited, 1)
        signals, speeds = zip(*kit.gather((self._request.number, step_seconds)), strict=True)
        fitting = int(_SECONDS_BETWEEN_VOTES / max(*speeds, 1e-6))
        self._interval = min(fitting, _MOST_GROWTH * max(self._interval, 1))
        self._waited, self._last_vote = 0, monotonic()
        return max(signals)
