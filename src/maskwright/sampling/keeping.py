"""Arrays that are made from a sample's files once."""

from collections.abc import Callable, Sequence

import numpy as np

from maskwright.sampling.stamps import Stamps
from maskwright.schema.sample import Sample
from maskwright.support.cache import ArrayCache

Arrays = tuple[np.ndarray, ...]


class InMemory:
    """Holds what comes first, until `room` bytes are taken."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._held: dict[object, Arrays] = {}

    def get(self, name: object, make: Callable[[], Arrays]) -> Arrays:
        if name in self._held:
            return self._held[name]
        arrays = make()
        size = sum(array.nbytes for array in arrays)
        if size <= self._room:
            self._room -= size
            self._held[name] = tuple(map(np.array, arrays))
        return arrays


class OnDisk:
    """Nothing is stored from a file that has changed since its digest was taken."""

    def __init__(self, cache: ArrayCache, samples: Sequence[Sample]) -> None:
        self._cache, self._stamps = cache, Stamps(samples)

    def get(self, keys: Sequence[str], sample: Sample, make: Callable[[], Arrays]) -> Arrays:
        cached = tuple(array for array in map(self._cache.get, keys) if array is not None)
        if len(cached) == len(keys):
            return cached
        arrays = make()
        self._stamps.check(sample)
        for key, array in zip(keys, arrays, strict=True):
            self._cache.put(key, array)
        return arrays
