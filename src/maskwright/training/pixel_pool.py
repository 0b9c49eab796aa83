"""The pixel pool: the decoded images or volumes on the device, which crops are cut from."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from maskwright.support.arrays import to_device
from maskwright.support.threads import in_threads, raising
from maskwright.training.balance import by_class
from maskwright.training.loader import in_workers
from maskwright.training.resampling import Layout
from maskwright.training.stream import Box, Loaded, Stream, Summary

_WEIGHT_OF_AIMED_BOX = 1e-3
"""For a crop that is not aimed. Or else the background would be seen too seldom."""
_Arrival = tuple[Summary, dict[str, Tensor]]


class PixelPool:
    """Pieces of a stream's sources, in slots. Its arrays have a row for each slot. Close it, since it may have workers."""

    def __init__(self, stream: Stream, axes: int, device: torch.device, workers: int) -> None:
        self._stream, self._device, self._workers = stream, device, workers
        slots = stream.arrivals * stream.boxes
        length = stream.areas.sum() if stream.keeps_all else slots * stream.piece_area
        self.flats = {
            name: torch.empty(channels, int(length), dtype=dtype, device=device)
            for name, (channels, dtype) in stream.layers.items()
        }
        """[channels, pixels]."""
        self.source, self.start = np.zeros((2, slots), np.int64)
        self.whole, self.corner, self.extent, self.strides = np.zeros((4, slots, axes), np.int64)
        """The shape of each piece's source, its box in that, and its strides in the flat tensors."""
        self.weights = np.zeros((slots, 1 + len(stream.balance.classes)))
        self.points: list[dict[int, np.ndarray]] = [{}] * slots
        """Some places in each piece, by class."""
        self._starts = stream.areas.cumsum() - stream.areas
        self._kept: dict[int, Summary] = {}
        """The sources that lie whole on the device, from those starts on."""
        self._asked: set[int] = set()
        self._refreshed: Generator[_Arrival, None, None] | None = None
        self._next = 0
        """The first arrival that has not been in the pool."""

    def close(self) -> None:
        if self._refreshed:
            self._refreshed.close()

    def layout(self, slots: np.ndarray) -> Layout:
        return Layout(self.extent[slots], self.start[slots], self.strides[slots])

    def advance(self, position: int) -> bool:
        """Hold what the crop at this position is drawn from. Positions must rise. Gives whether anything has changed."""
        first = int(position * self._stream.arrivals_per_crop)
        arrivals = range(self._next if self._refreshed else first, first + self._stream.arrivals)
        if self._refreshed:
            self._take(arrivals, self._refreshed)
        else:
            filled = self._fill(arrivals)
            self._take(arrivals, filled)
            next(filled, None)  # This ends its threads and its progress bar.
            self._refreshed = self._refresh(arrivals.stop)
        self._next = arrivals.stop
        return bool(arrivals)

    def _take(self, arrivals: range, loaded: Iterator[_Arrival]) -> None:
        """`loaded` has those that are not on the device yet."""
        for arrival in arrivals:
            source = self._stream.source_of(arrival)
            self._place(arrival, source, *((self._kept[source], {}) if source in self._kept else next(loaded)))

    def _fill(self, arrivals: range) -> Iterator[_Arrival]:
        jobs = list(self._stream.jobs(arrivals, self._asked))
        for loaded in raising(in_threads("Loading", self._stream.load, jobs, most=self._stream.threads)):
            yield from self._one_by_one(loaded)

    def _refresh(self, first: int) -> Generator[_Arrival, None, None]:
        """Workers load during the steps."""
        stream = self._stream
        jobs = stream.jobs(range(first, sys.maxsize), self._asked)
        with closing(in_workers(stream.load, jobs, self._workers, stream.job_bytes, self._device)) as refreshed:
            for loaded in refreshed:
                yield from self._one_by_one(loaded)

    def _one_by_one(self, loaded: Loaded) -> Iterator[_Arrival]:
        parts = {name: to_device(flat, self._device).split(loaded.lengths, 1) for name, flat in loaded.flats.items()}
        for place, summary in enumerate(loaded.summaries):
            yield summary, {name: own[place] for name, own in parts.items()}

    def _place(self, arrival: int, source: int, summary: Summary, flats: dict[str, Tensor]) -> None:
        stream = self._stream
        first_slot = arrival % stream.arrivals * stream.boxes
        start = int(self._starts[source]) if stream.keeps_all else first_slot * stream.piece_area
        for name, values in flats.items():
            if values.is_floating_point() and not self.flats[name].is_floating_point():
                self.flats[name] = self.flats[name].half()  # For NaN, where an 8-bit image has no data.
            self.flats[name][:, start : start + values.shape[1]] = values
        if stream.keeps_all:
            self._kept[source] = summary
        for number, box in enumerate(stream.boxes_of(arrival, summary)):
            slot = first_slot + number
            self.strides[slot] = strides_of(summary.extent if stream.keeps_all else box.extent)
            offset = box.corner @ self.strides[slot] if stream.keeps_all else number * box.extent.prod()
            self.source[slot], self.start[slot] = source, start + offset
            self.whole[slot], self.corner[slot], self.extent[slot] = summary.extent, box.corner, box.extent
            self._weigh(slot, summary, box)

    def _weigh(self, slot: int, summary: Summary, box: Box) -> None:
        """A source without labels has a teacher's counts, and no points."""
        classes, places = summary.points[:, 0], summary.points[:, 1:] - box.corner.astype(np.int32)
        is_inside = ((places >= 0) & (places < box.extent)).all(1)
        self.points[slot] = by_class(classes[is_inside], places[is_inside])
        weights = self._stream.balance.weights(summary.counts) * self._stream.factors[self.source[slot]]
        if len(classes):
            weights[1:] *= np.bincount(classes[is_inside], minlength=len(summary.counts)) > 0
        weights[0] *= _WEIGHT_OF_AIMED_BOX if box.is_aimed else 1
        self.weights[slot] = weights


def strides_of(extent: np.ndarray) -> np.ndarray:
    """Of an array of this shape that is laid out row by row. Several shapes are rows."""
    return extent[..., ::-1].cumprod(-1)[..., ::-1] // extent
