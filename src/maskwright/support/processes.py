"""Who this process is, and exact exchanges between processes. A process that is alone needs no torch for them."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def _distributed() -> Any:
    """None if nothing has imported it, and so there is no process group."""
    return sys.modules.get("torch.distributed")


def has_joined() -> bool:
    """Whether it is in a process group."""
    dist = _distributed()
    return dist is not None and dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's number; 0 when it runs alone."""
    return _distributed().get_rank() if has_joined() else 0


def world_size() -> int:
    """How many processes work together; 1 when this one runs alone."""
    return _distributed().get_world_size() if has_joined() else 1


def shard(items: Sequence[T]) -> Sequence[T]:
    """This process's share of `items`. Nothing is padded or dropped, so a share can be empty."""
    return items[rank() :: world_size()]


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks. Every process must call."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    _distributed().all_gather_object(values, value)
    return values


def on_first(action: Callable[[], T]) -> T:
    """Run `action` on the first process, and give all its result or its error. Every process must call."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = error
    _distributed().broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
