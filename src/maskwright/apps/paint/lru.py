"""For what `functools.lru_cache` cannot do: values that are listed, closed, or made in another thread."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class LruCache(OrderedDict[_Key, _Value]):
    def __init__(self, size: int, on_drop: Callable[[_Value], None] = lambda _: None) -> None:
        self.size, self._on_drop = size, on_drop

    def __getitem__(self, key: _Key) -> _Value:
        self.move_to_end(key)
        return super().__getitem__(key)

    def __setitem__(self, key: _Key, value: _Value) -> None:
        super().__setitem__(key, value)
        while len(self) > self.size:
            self._on_drop(self.popitem(last=False)[1])
